import { setImmediate as nextTurn } from 'node:timers/promises';

const BUDGET_MS = 5;

let turnStarted: number | undefined;

/**
 * Keeps long work from holding up the event loop. All callers share one budget a turn. This gives a promise
 * to await once it is spent and nothing before, so that a lone event is never delayed.
 */
export function pauseIfDue(): Promise<void> | undefined {
  const now = performance.now();
  if (turnStarted === undefined) {
    turnStarted = now;
    setImmediate(() => (turnStarted = undefined));
  }
  return now - turnStarted < BUDGET_MS ? undefined : nextTurn();
}
