// Runs one probe on this node: asks `explain` for the backends, tries each, and diagnoses what it saw.
import { openPinned } from '../../dataplane/dataplane.js';
import { OperatorError } from '../../support/errors.js';
import { listOf } from '../../support/words.js';
import { explain, type EligibleBackend, type Explanation } from '../explain/explain.js';
import { LiveSource } from '../explain/live.js';
import type { Query } from '../explain/query.js';
import { HEADINGS, verdictOf } from '../explain/verdict.js';
import { conclude } from './diagnose.js';
import { gather } from './gather.js';
import { Observer } from './observer.js';
import type { Probe } from './report.js';
import { sampleBackends } from './sample.js';
import { takeTurn } from './turn.js';

export interface ProbeOptions {
  readonly pinDir: string;
  readonly ticket: number;
  readonly sample: number;
  /** Only the backends with these addresses. */
  readonly backend?: readonly string[];
}

function chooseBackends({ backends, frontend }: Explanation, options: ProbeOptions): EligibleBackend[] {
  const { backend: wanted, sample } = options;
  if (!wanted) return sampleBackends(backends, sample);
  const found = backends.filter(({ address }) => wanted.includes(address));
  if (found.length > 0) return sampleBackends(found, Math.max(sample, wanted.length));
  throw new OperatorError(
    `${frontend?.service} has no eligible backend at ${listOf(wanted)}`,
    '"veer explain" lists the eligible ones',
  );
}

function requireProbeable({ source, destination, node = 'this node' }: Explanation): void {
  if (destination.protocol === 'SCTP')
    throw new OperatorError('a probe cannot speak SCTP', 'use "veer explain"');
  if (source.arrival === 'uplink' && source.class === 'pod') {
    throw new OperatorError(
      `${source.address} is in the pod network, but is no pod of ${node}`,
      'probe on that pod\'s node, or use "kubectl veer probe", which finds it',
    );
  }
}

/**
 * Where a netfilter rule takes the flow before veer does, as for a DNS cache on the node, the frontend itself is tried.
 * Not from outside, because only a flow of veer's can keep the replies from the address's real owner.
 */
function isLeftToNetfilter({ way, source }: Explanation): boolean {
  return way?.by === 'netfilter' && source.arrival !== 'uplink';
}

async function probeOnce(explanation: Explanation, options: ProbeOptions): Promise<Probe> {
  const { pinDir, ticket } = options;
  const { node, destination, frontend, backendCount, outcome, reason, notes } = explanation;
  const source = { address: explanation.source.address, arrival: explanation.source.arrival };
  const facts = { node, source, destination, service: frontend?.service, backendCount, notes };
  const verdict = `${HEADINGS[outcome]}: ${verdictOf(explanation)}`;
  requireProbeable(explanation);
  const isLeft = isLeftToNetfilter(explanation);
  if (!isLeft && (explanation.backends.length === 0 || (outcome !== 'translate' && reason !== 'no_route')))
    return { ...facts, ok: false, summary: verdict, fix: '', addresses: [], backends: [], explanation };

  const steered = isLeft ? [] : chooseBackends(explanation, options);
  const backends = isLeft
    ? [{ ...destination, node, exit: { to: 'host' }, way: undefined } as const]
    : steered;
  const dataplane = openPinned(pinDir);
  const turn = await takeTurn(pinDir, dataplane, ticket, facts, steered);
  let observer: Observer | undefined;
  try {
    observer = await Observer.start(dataplane, ticket);
    const trials = await gather(facts, backends, observer, ticket);
    const asLeft = isLeft && {
      backendCount: 1,
      notes: [`${verdict} So the probe went to the frontend itself.`, ...notes],
    };
    return conclude({ ...facts, ...asLeft, addresses: observer.devices.addresses }, trials);
  } finally {
    observer?.close();
    turn.close();
  }
}

/** A backend that a rollout takes away during the probe has not failed. */
export async function probe(query: Query, options: ProbeOptions): Promise<Probe> {
  const ask = async (): Promise<Explanation> => explain(query, await LiveSource.open(options.pinDir));
  const before = await ask();
  const report = await probeOnce(before, options);
  if (report.explanation || isLeftToNetfilter(before)) return report;
  const { backends: eligible, backendCount } = report.ok ? before : await ask().catch(() => before);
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
