// Slices long work, so that it never holds up the event loop for more than a few milliseconds.
import { setImmediate as nextTurn } from 'node:timers/promises';

/** What all long work together may take of one turn of the event loop. */
const BUDGET_MS = 5;

/** Called between the steps of long work. It gives a promise to await if the work must pause, else nothing. */
export type Pace = () => Promise<void> | undefined;

let turn: { readonly started: number } | undefined;

/**
 * Makes a Pace that pauses once the turn's shared budget is spent, so a lone event is never delayed.
 * Work that starts late in a busy turn would get only one step, so it may reserve `reservedMs` of each turn.
 */
export function pacer(reservedMs: number): Pace {
  let ownTurn: typeof turn;
  let ownStart = 0;
  return () => {
    const now = performance.now();
    if (!turn) {
      turn = { started: now };
      setImmediate(() => (turn = undefined));
    }
    if (ownTurn !== turn) [ownTurn, ownStart] = [turn, now];
    return now - turn.started < BUDGET_MS || now - ownStart < reservedMs ? undefined : nextTurn();
  };
}

export const pauseIfDue: Pace = pacer(0);
