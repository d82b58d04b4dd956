// Tries each backend of a probe until its fate is clear, and gathers what the diagnosis needs.
import { setTimeout as sleep } from 'node:timers/promises';
import { diagnose, type Setting } from './diagnose.js';
import { entryOf } from './entry.js';
import { answerIn, millisecondsTo } from './journey.js';
import type { Observer } from './observer.js';
import type { Probe, Trial } from './report.js';
import { Sender, type Attempt, type ProbedBackend } from './sender.js';
import { SizeChecker } from './sizes.js';

/** The wait after each try. The kernel gives up on a neighbour after 3 s, and only then drops what waits for it. */
const WAITS_MS = [1000, 1000, 1500];
/** For the rest of a packet's way through the node, and for a rejection that follows a drop. */
const SETTLE_MS = 30;
/** The search for a size ends this long after the process began, unless a slow start has left it too little time. */
const DEADLINE_MS = 8000;
const SHORTEST_SEARCH_MS = 3000;

async function tryBackend(
  setting: Setting,
  backend: ProbedBackend,
  index: number,
  { observer, sender, sizes }: { observer: Observer; sender: Sender; sizes: SizeChecker },
): Promise<Trial> {
  const { address, port, node, exit } = backend;
  const attempts: Attempt[] = [];
  const trialOf = (attempt: number): Trial => ({
    ...{ address, port, node, exit, attempt, observations: observer.of(attempt) },
    ...{
      tries: attempts.findIndex(({ number }) => number === attempt) + 1,
      milliseconds: undefined,
      size: undefined,
    },
  });
  const decided = (): Trial | undefined => {
    const all = attempts
      .map(({ number }) => trialOf(number))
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
  const trial = decided() ?? { ...trialOf(index), tries: attempts.length };
  for (const attempt of attempts) await attempt.end();

  const answer = answerIn(trial.observations, setting.source, setting.destination.address);
  if (!answer) {
    const hasLeft = diagnose(setting, trial).cause === 'left_unanswered';
    return hasLeft ? { ...trial, answersEcho: await sizes.answersEcho(index, backend) } : trial;
  }
  const milliseconds = millisecondsTo(answer, trial.observations);
  const size =
    answer.packet === 'reply' ? await sizes.check(index, backend, answer, milliseconds) : undefined;
  return { ...trial, milliseconds, size };
}

export async function gather(
  facts: Pick<Probe, 'node' | 'source' | 'destination'>,
  backends: readonly ProbedBackend[],
  observer: Observer,
  ticket: number,
): Promise<Trial[]> {
  const { source } = facts;
  const setting = { ...facts, addresses: observer.devices.addresses };
  const entry = source.arrival === 'node' ? undefined : await entryOf(source.address, observer.devices);
  const sender = new Sender(observer, ticket, facts, backends, entry && { ...source, entry, mtu: entry.mtu });
  const deadline = Math.max(DEADLINE_MS, performance.now() + SHORTEST_SEARCH_MS);
  const tools = { observer, sender, sizes: new SizeChecker(facts, sender, observer, deadline) };
  const trials = await Promise.all(
    backends.map((backend, index) => tryBackend(setting, backend, index, tools)),
  );
  const name = await observer.ruleNamer();
  return trials.map(({ observations, size, ...rest }) => ({
    ...rest,
    size: size && { ...size, dropped: size.dropped && name(size.dropped) },
    observations: observations.map(name),
  }));
}
