import { pacer, pauseIfDue, type Pace } from '../../../support/pacing.js';

/** The readers' steps take microseconds, so they get half a millisecond a turn even if the shared slice is spent. */
export const pace: Pace = pacer(0.5, pauseIfDue);
