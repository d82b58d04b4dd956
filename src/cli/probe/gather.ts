// Tries each backend of a probe until its fate is clear, and gathers what the diagnosis needs.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Forwarding } from '../../model/forwarding.js';
import { diagnose, type Setting } from './diagnose.js';
import { forwardingOf, isTunnelled } from './forwarding.js';
import { answerIn, millisecondsTo } from './journey.js';
import type { Observer } from './observer.js';
import type { Diagnosis, Probe, Trial } from './report.js';
import type { Attempt, ProbedBackend, Sender } from './sender.js';
import { SizeChecker } from './sizes.js';

/** The wait after each try. The kernel gives up on a neighbour after 3 s, and only then drops what waits for it. */
const WAITS_MS = [1000, 1000, 1500];
/** For the rest of a packet's way through the node, and for a rejection that follows a drop. */
const SETTLE_MS = 30;
/**
 * By when, since the process began, the search for a size and the reading of the rules end. A slow start still leaves each
 * its shortest time.
 */
const SIZES = { byMs: 8000, shortestMs: 3000 } as const;
const RULES = { byMs: 9000, shortestMs: 700 } as const;

const timeLeft = ({ byMs, shortestMs }: typeof SIZES | typeof RULES): number =>
  Math.max(shortestMs, byMs - performance.now());

/** A full queue, or the hooks while they set a flow up, may drop one packet and pass the next. Netfilter would not. */
const isFinal = ({ result, drop }: Diagnosis): boolean =>
  result !== 'unanswered' && (result !== 'dropped' || drop?.hook !== undefined);

async function tryBackend(
  setting: Setting & { readonly asked: Forwarding | undefined },
  backend: ProbedBackend,
  index: number,
  { observer, sender, sizes }: { observer: Observer; sender: Sender; sizes: SizeChecker },
): Promise<Trial> {
  const { address, port, node, exit } = backend;
  const attempts: Attempt[] = [];
  const trialOf = (attempt: number): Trial => ({
    ...{ address, port, node, exit, attempt, observations: observer.of(attempt) },
    forwarding: forwardingOf(setting.asked, backend, observer.of(attempt)),
    ...{
      tries: attempts.findIndex(({ number }) => number === attempt) + 1,
      milliseconds: undefined,
      size: undefined,
    },
  });
  const diagnosed = () =>
    attempts.map(({ number }) => trialOf(number)).map((each) => ({ each, ...diagnose(setting, each) }));
  let trial: Trial;
  try {
    for (const waitMs of exit.to === 'nowhere' ? [] : WAITS_MS) {
      attempts.push(await sender.request(index));
      if (await observer.until(() => diagnosed().some(isFinal), waitMs)) break;
    }
    await sleep(SETTLE_MS);
    const all = diagnosed();
    const best =
      all.find(({ result }) => result === 'answered') ??
      all.find(isFinal) ??
      all.findLast(({ drop }) => drop?.reason !== 'probe_request');
    trial = best?.each ?? trialOf(index);
  } finally {
    for (const attempt of attempts) await attempt.end();
  }

  const answer = answerIn(trial.observations, setting.source, setting.destination.address);
  if (!answer) {
    // An echo would not take veer's tunnel, so it would say nothing about it.
    const hasLeft = !isTunnelled(trial) && diagnose(setting, trial).cause === 'left_unanswered';
    return hasLeft ? { ...trial, answersEcho: await sizes.answersEcho(index, backend) } : trial;
  }
  const milliseconds = millisecondsTo(answer, trial.observations);
  if (answer.packet !== 'reply') return { ...trial, milliseconds };
  const size = isTunnelled(trial)
    ? await sizes.checkTunnel(index, answer, milliseconds)
    : await sizes.check(index, backend, answer, milliseconds);
  return { ...trial, milliseconds, size };
}

export async function gather(
  facts: Pick<Probe, 'node' | 'source' | 'destination'>,
  backends: readonly ProbedBackend[],
  observer: Observer,
  sender: Sender,
  asked: Forwarding | undefined,
): Promise<Trial[]> {
  const setting = { ...facts, asked, addresses: observer.devices.addresses };
  const deadline = performance.now() + timeLeft(SIZES);
  const tools = { observer, sender, sizes: new SizeChecker(facts, sender, observer, deadline) };
  const trials = await Promise.all(
    backends.map((backend, index) => tryBackend(setting, backend, index, tools)),
  );
  const name = await observer.ruleNamer(timeLeft(RULES));
  return trials.map(({ observations, size, ...rest }) => ({
    ...rest,
    size: size && { ...size, dropped: size.dropped && name(size.dropped) },
    observations: observations.map(name),
  }));
}
