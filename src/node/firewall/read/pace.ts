import { pacer, type Pace } from '../../../support/pacing.js';

/** The readers' steps take microseconds, so together they reserve half a millisecond of each turn. */
export const pace: Pace = pacer(0.5);
