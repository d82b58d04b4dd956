// Runs one probe on this node: asks `explain` for the backends, tries each, and diagnoses what it saw.
import { setTimeout as sleep } from 'node:timers/promises';
import { openPinned } from '../../dataplane/dataplane.js';
import { OperatorError } from '../../support/errors.js';
import { listOf } from '../../support/words.js';
import { explain, type EligibleBackend, type Explanation } from '../explain/explain.js';
import { LiveSource } from '../explain/live.js';
import type { Query } from '../explain/query.js';
import { HEADINGS, verdictOf } from '../explain/verdict.js';
import { conclude, diagnose, type Setting } from './diagnose.js';
import { entryOf } from './entry.js';
import { answerIn, millisecondsTo } from './journey.js';
import { Observer } from './observer.js';
import type { BackendProbe, Diagnosis, Probe } from './report.js';
import { sampleBackends } from './sample.js';
import { Sender, type Attempt, type ProbedBackend } from './sender.js';
import { SizeChecker } from './sizes.js';
import { takeTurn } from './turn.js';

/** The wait after each try. The kernel gives up on a neighbour after 3 s, and only then drops what waits for it. */
const WAITS_MS = [1000, 1000, 1500];
/** For the rest of a packet's way through the node, and for a rejection that follows a drop. */
const SETTLE_MS = 30;
/** The search for a size ends this long after the process began, unless a slow start has left it too little time. */
const DEADLINE_MS = 8000;
const SHORTEST_SEARCH_MS = 3000;

export interface ProbeOptions {
  readonly pinDir: string;
  readonly ticket: number;
  readonly sample: number;
  /** Only the backends with these addresses. */
  readonly backend?: readonly string[];
}

type Evidence = Omit<BackendProbe, keyof Diagnosis>;

function chooseBackends({ backends, frontend }: Explanation, options: ProbeOptions): EligibleBackend[] {
  const { backend: wanted, sample } = options;
  if (!wanted) return sampleBackends(backends, sample);
  const unknown = wanted.filter((address) => !backends.some((each) => each.address === address));
  if (unknown.length > 0) {
    throw new OperatorError(
      `${frontend?.service} has no eligible backend at ${listOf(unknown)}`,
      '"veer explain" lists the eligible ones',
    );
  }
  return sampleBackends(
    backends.filter(({ address }) => wanted.includes(address)),
    Math.max(sample, wanted.length),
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

async function tryBackend(
  setting: Setting,
  backend: ProbedBackend,
  index: number,
  { observer, sender, sizes }: { observer: Observer; sender: Sender; sizes: SizeChecker },
): Promise<Evidence> {
  const { address, port, node, exit } = backend;
  const attempts: Attempt[] = [];
  const evidenceOf = (attempt: number): Evidence => ({
    ...{ address, port, node, exit, attempt, observations: observer.of(attempt) },
    ...{
      tries: attempts.findIndex(({ number }) => number === attempt) + 1,
      milliseconds: undefined,
      size: undefined,
    },
  });
  const decided = (): Evidence | undefined => {
    const all = attempts
      .map(({ number }) => evidenceOf(number))
      .map((each) => ({ each, ...diagnose(setting, each) }));
    // The hooks may drop a packet while they set its flow up, and then pass the next.
    const final = all.filter(({ result, drop }) => result !== 'unanswered' && drop?.by !== 'veer');
    return (final.find(({ result }) => result === 'answered') ?? final[0])?.each;
  };
  for (const waitMs of exit.to === 'nowhere' ? [] : WAITS_MS) {
    attempts.push(await sender.request(index));
    if (await observer.until(() => decided() !== undefined, waitMs)) break;
  }
  await sleep(SETTLE_MS);
  const evidence = decided() ?? { ...evidenceOf(index), tries: attempts.length };
  for (const attempt of attempts) await attempt.end();

  const answer = answerIn(evidence.observations, setting.source, setting.destination.address);
  if (!answer) return evidence;
  const milliseconds = millisecondsTo(answer, evidence.observations);
  const size =
    answer.packet === 'reply' ? await sizes.check(index, backend, answer, milliseconds) : undefined;
  return { ...evidence, milliseconds, size };
}

/**
 * Where a netfilter rule takes the flow before veer does, as for a DNS cache on the node, the frontend itself is tried.
 * Not from outside, because only a flow of veer's can keep the replies from the address's real owner.
 */
function isLeftToNetfilter({ way, source }: Explanation): boolean {
  return way?.by === 'netfilter' && source.arrival !== 'uplink';
}

async function gather(
  facts: Pick<Probe, 'node' | 'source' | 'destination'>,
  backends: readonly ProbedBackend[],
  observer: Observer,
  ticket: number,
): Promise<Evidence[]> {
  const { source } = facts;
  const setting = { ...facts, addresses: observer.devices.addresses };
  const entry = source.arrival === 'node' ? undefined : await entryOf(source.address, observer.devices);
  const sender = new Sender(observer, ticket, facts, backends, entry && { ...source, entry, mtu: entry.mtu });
  const deadline = Math.max(DEADLINE_MS, performance.now() + SHORTEST_SEARCH_MS);
  const tools = { observer, sender, sizes: new SizeChecker(facts, sender, observer, deadline) };
  const evidence = await Promise.all(
    backends.map((backend, index) => tryBackend(setting, backend, index, tools)),
  );
  const name = await observer.ruleNamer();
  return evidence.map(({ observations, size, ...rest }) => ({
    ...rest,
    size: size && { ...size, dropped: size.dropped && name(size.dropped) },
    observations: observations.map(name),
  }));
}

export async function probe(query: Query, options: ProbeOptions): Promise<Probe> {
  const { pinDir, ticket } = options;
  const explanation = await explain(query, await LiveSource.open(pinDir));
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
    const evidence = await gather(facts, backends, observer, ticket);
    const asLeft = isLeft && {
      backendCount: 1,
      notes: [`${verdict} So the probe went to the frontend itself.`, ...notes],
    };
    return conclude({ ...facts, ...asLeft, addresses: observer.devices.addresses }, evidence);
  } finally {
    observer?.close();
    turn.close();
  }
}
