// Runs one probe on this node: asks `explain` for the backends, tries each, and diagnoses what it saw.
import { openPinned } from '../../dataplane/dataplane.js';
import { isInPodRange } from '../../model/decision.js';
import { formatPorts } from '../../model/port-ranges.js';
import { routeTo } from '../../node/netlink/routes.js';
import { familyOf } from '../../support/address.js';
import { listOf } from '../../support/words.js';
import { explain, type Explanation } from '../explain/explain.js';
import { LiveSource } from '../explain/live.js';
import type { Query } from '../explain/query.js';
import { HEADINGS, verdictOf } from '../explain/verdict.js';
import { defaultRoute, isSameNextHop } from '../state/default-route.js';
import { caveatsOn } from './caveats.js';
import { chooseBackends, chooseProtocol, requireHookOrPod, requireProbeable, type Choice } from './choice.js';
import type { Devices } from './devices.js';
import { conclude } from './diagnose.js';
import { entryOf } from './entry.js';
import { isTunnelled } from './forwarding.js';
import { gather } from './gather.js';
import { Observer } from './observer.js';
import type { Probe, Trial } from './report.js';
import { Sender } from './sender.js';
import { takeTurn, type Turn } from './turn.js';

/** For what veer itself decides, where the verdict has no advice of its own. */
const FIXES: Partial<Record<Explanation['reason'], string>> = {
  no_backend: "see why the Service's pods are not ready, and check its selector and targetPort",
  no_local_backend: 'send clients only to nodes that have an endpoint, or set the policy to Cluster',
};

const fixFor = ({ way, reason, barredBy }: Explanation): string =>
  way?.by === 'netfilter'
    ? 'if that rule drops this client and should not, exempt the client from it'
    : barredBy
      ? `add the client to ${barredBy}`
      : (FIXES[reason] ?? '');

export interface ProbeOptions extends Choice {
  readonly pinDir: string;
  readonly ticket: number;
}

/**
 * Where a netfilter rule takes the flow before veer does, as for a DNS cache on the node, the frontend itself is tried.
 * Not from outside, because only a flow of veer's can keep the replies from the address's real owner.
 */
function isLeftToNetfilter({ way, source }: Explanation): boolean {
  return way?.by === 'netfilter' && source.arrival !== 'uplink';
}

async function withDefaultRoute(trial: Trial, { source }: Explanation, { byIndex }: Devices): Promise<Trial> {
  const { address, observations } = trial;
  const isHeard = observations.some((each) => each.source.address === address);
  if (isHeard || isTunnelled(trial) || !isInPodRange(source.pods, address)) return trial;
  if (!isSameNextHop(await routeTo(address), await defaultRoute(familyOf(address)))) return trial;
  const overlay = [...byIndex.values()].find(({ up, tunnel }) => up && tunnel && tunnel.kind !== 'wireguard');
  return { ...trial, byDefaultRoute: { overlay: overlay?.name } };
}

async function probeOnce(explanation: Explanation, options: ProbeOptions): Promise<Probe> {
  const { pinDir, ticket } = options;
  const { node, destination, frontend, backendCount, outcome, reason, notes, ping } = explanation;
  const source = { address: explanation.source.address, arrival: explanation.source.arrival };
  const portRange = frontend?.lastPort === undefined ? undefined : formatPorts(frontend);
  const facts = {
    node,
    source,
    destination,
    service: frontend?.service,
    portRange,
    backendCount,
    notes,
    ping,
  };
  const verdict = `${HEADINGS[outcome]}: ${verdictOf(explanation)}`;
  requireProbeable(explanation);
  const isLeft = isLeftToNetfilter(explanation);
  if (!isLeft && (explanation.backends.length === 0 || (outcome !== 'translate' && reason !== 'no_route')))
    return {
      ...facts,
      ok: false,
      summary: verdict,
      fix: fixFor(explanation),
      addresses: [],
      backends: [],
      explanation,
    };

  const steered = isLeft ? [] : chooseBackends(explanation, options);
  const backends = isLeft
    ? [{ ...destination, node, exit: { to: 'host' }, way: undefined } as const]
    : steered;
  const dataplane = openPinned(pinDir);
  const observer = await Observer.start(dataplane, ticket);
  let turn: Turn | undefined;
  try {
    const entry = source.arrival === 'node' ? undefined : await entryOf(source.address, observer.devices);
    requireHookOrPod(explanation, entry, pinDir);
    turn = await takeTurn(pinDir, dataplane, ticket, facts, steered);
    const client = entry && { address: source.address, entry, mtu: entry.mtu };
    const trials = await gather(
      facts,
      backends,
      observer,
      new Sender(observer, turn, facts, backends, client),
      frontend?.forwarding,
    );
    const routed = await Promise.all(
      trials.map((trial) => withDefaultRoute(trial, explanation, observer.devices)),
    );
    const caveats = [
      ...(isLeft ? [`${verdict} So the probe went to the frontend itself.`] : []),
      ...caveatsOn(explanation, trials, observer.devices),
    ];
    const { addresses } = observer.devices;
    return conclude(
      { ...facts, addresses, backendCount: isLeft ? 1 : backendCount, notes: [...caveats, ...notes] },
      routed,
    );
  } finally {
    observer.close();
    turn?.close();
  }
}

/** A backend that a rollout takes away during the probe has not failed. */
export async function probe(query: Query, options: ProbeOptions): Promise<Probe> {
  const ask = async (asked = query): Promise<Explanation> =>
    explain(asked, await LiveSource.open(options.pinDir));
  const { before, other } = await chooseProtocol(query, ask);
  const report = await probeOnce({ ...before, notes: [...other, ...before.notes] }, options);
  if (report.explanation || isLeftToNetfilter(before)) return report;
  const { backends: eligible, backendCount } = report.ok
    ? before
    : await ask({ ...query, destination: before.destination }).catch(() => before);
  const isEligible = (wanted: string): boolean => eligible.some(({ address }) => address === wanted);
  // The list of a very large Service is cut off, and proves nothing.
  const kept = report.backends.filter(
    ({ address, cause }) => cause === 'none' || isEligible(address) || eligible.length < backendCount,
  );
  const missed = [
    ...(options.backend ?? []).filter((wanted) => !report.backends.some(({ address }) => address === wanted)),
    ...report.backends.filter((each) => !kept.includes(each)).map(({ address }) => address),
  ];
  if (missed.length === 0) return report;
  const notes = [`Not an eligible backend, or no longer one: ${listOf(missed)}.`, ...report.notes];
  return kept.length > 0 ? conclude({ ...report, backendCount, notes }, kept) : { ...report, notes };
}
