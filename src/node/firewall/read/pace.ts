// The time slice that all readers of the firewall's rules share.
import { pacer, type Pace } from '../../../support/pacing.js';

/**
 * The readers' steps take microseconds,
 * so together they reserve half a millisecond of each turn of the event loop.
 */
export const pace: Pace = pacer(0.5);
