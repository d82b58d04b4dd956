// Slices long work, so that it never holds up the event loop for more than a few milliseconds.
import { setImmediate as nextTurn } from 'node:timers/promises';

const SHARED_SLICE_MS = 5;

/** Called between the steps of long work. It gives a promise to await if the work must pause, else nothing. */
export type Pace = () => Promise<void> | undefined;

/**
 * Makes a Pace whose callers together get `sliceMs` of each turn of the event loop, counted from their first call in
 * that turn, so a lone event is never delayed. After that `whenSpent` decides; by default they wait for the next turn.
 */
export function pacer(sliceMs: number, whenSpent: Pace = () => nextTurn()): Pace {
  let started: number | undefined;
  return () => {
    const now = performance.now();
    if (started === undefined) {
      started = now;
      setImmediate(() => (started = undefined));
    }
    return now - started < sliceMs ? undefined : whenSpent();
  };
}

/** The slice that most long work shares. Work that comes after it is spent gets only one step in that turn. */
export const pauseIfDue: Pace = pacer(SHARED_SLICE_MS);
