import { pauseIfDue } from '../../../support/pacing.js';

/** About half a millisecond of work, which a reader gets in each turn however busy the others are. */
const STEPS = 64;

let steps = 0;

/** pauseIfDue, for loops whose steps take microseconds. */
export function pace(cost = 1): Promise<void> | undefined {
  steps += cost;
  if (steps < STEPS) return undefined;
  steps = 0;
  return pauseIfDue();
}
