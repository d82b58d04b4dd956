// Decides what a probe tries, and refuses what it must not.
import { PinDirectory } from '../../dataplane/pins.js';
import { isInPodRange } from '../../model/decision.js';
import { isHooked } from '../../node/hooks/present.js';
import { OperatorError } from '../../support/errors.js';
import { listOf } from '../../support/words.js';
import type { EligibleBackend, Explanation } from '../explain/explain.js';
import type { Query } from '../explain/query.js';
import { DNS_PORT } from './packets.js';
import type { Entry } from './programs.js';
import { NO_ELIGIBLE_BACKEND } from './report.js';
import { sampleBackends } from './sample.js';

export interface Choice {
  readonly sample: number;
  /** Only the backends with these addresses. */
  readonly backend?: readonly string[];
}

/** Of a name's port that has both protocols, `explain` takes TCP. A DNS server can be stuck and still accept connections. */
export async function chooseProtocol(
  query: Query,
  ask: (query: Query) => Promise<Explanation>,
): Promise<{ before: Explanation; other: string[] }> {
  const first = await ask(query);
  const { destination } = first;
  if (query.destination.protocol || destination.protocol !== 'TCP') return { before: first, other: [] };
  const udp = await ask({ ...query, destination: { ...destination, protocol: 'UDP' } });
  if (!udp.frontend) return { before: first, other: [] };
  const [before, name] = destination.port === DNS_PORT ? [udp, 'TCP'] : [first, 'UDP'];
  return { before, other: [`This port has ${name} too. Add /${name.toLowerCase()} to probe that.`] };
}

export function chooseBackends({ backends, frontend }: Explanation, options: Choice): EligibleBackend[] {
  const { backend: wanted, sample } = options;
  if (!wanted) return sampleBackends(backends, sample);
  const found = backends.filter(({ address }) => wanted.includes(address));
  if (found.length > 0) return sampleBackends(found, Math.max(sample, wanted.length));
  throw new OperatorError(
    `${frontend?.service} ${NO_ELIGIBLE_BACKEND} at ${listOf(wanted)}`,
    '"veer explain" lists the eligible ones',
  );
}

export function requireProbeable({ source, destination, node = 'this node' }: Explanation): void {
  if (destination.protocol === 'SCTP')
    throw new OperatorError('a probe cannot speak SCTP', 'use "veer explain"');
  if (source.arrival === 'uplink' && source.class === 'pod') {
    throw new OperatorError(
      `${source.address} is in the pod network, but is no pod of ${node}`,
      "probe on that pod's node",
    );
  }
}

/** Only a hook can keep the replies from an outside address, and veer takes a device that has none for a new pod's. */
export function requireHookOrPod({ source }: Explanation, entry: Entry | undefined, pinDir: string): void {
  if (
    !entry ||
    isInPodRange(source.pods, source.address) ||
    isHooked(new PinDirectory(pinDir), entry.ifindex)
  )
    return;
  throw new OperatorError(
    `${source.address} is behind ${source.device}, which has no hook of veer's`,
    'see --devices, and run "veer doctor"',
  );
}
