// Sweeps the flow table periodically. No packet depends on a sweep. It keeps the Services' counters current, ends
// the flows of pods that are gone, and gives idle untracked flows the conntrack entries that their next packets
// would create.

import { setTimeout as sleep } from 'node:timers/promises';
import { readEvent } from '../dataplane/counters.js';
import type { Dataplane } from '../dataplane/dataplane.js';
import { finishWalk } from '../dataplane/flow-walk.js';
import { Event, SweepTask } from '../layout/layout.generated.js';

const INTERVAL_MS = 1000;
/** After a sweep, wait this many times its duration. This bounds the sweeps' share of a core in a large table. */
const BACK_OFF_FACTOR = 50;
/** The factor while untracked flows are waiting for their conntrack entries. */
const SHORT_BACK_OFF_FACTOR = 10;
const MAX_BACK_OFF_MS = 5000;
/** Once a flow may have waited this long for its conntrack entry, new flows go through the stack. */
const BEHIND_MS = 2000;
/** Checking that a flow's pod still exists costs a cache miss for every idle flow, so it is done less often. */
const POD_CHECK_MS = 5000;
/**
 * Sweeping stops on an idle node after this many sweeps of an empty table. By then no fragment is held, and no
 * socket's SYN is waiting.
 */
const QUIET_SWEEPS = 5;
/** The events that start it again. */
const NEW_WORK = [Event.FLOW_OPENED, Event.FRAGMENT_HELD, Event.SOCKET_CONNECTED];

export class Sweeper {
  #stored: bigint | undefined;
  #quietSweeps = 0;
  #podsCheckedAt = 0;
  /** The count of untracked flows opened, as read before the last sweep that gave all of them conntrack entries. */
  #untrackedSwept: bigint | undefined;
  /** The last time at which every flow was known to have its conntrack entry. */
  #caughtUpAt = -Infinity;
  #lastSweep = { ended: 0, took: 0 };
  #wake: (() => void) | undefined;

  constructor(private readonly dataplane: Dataplane) {}

  isBehind(): boolean {
    if (!this.#flowsAreWaiting()) this.#caughtUpAt = performance.now();
    return performance.now() - this.#caughtUpAt > BEHIND_MS;
  }

  /**
   * Call this when the rules change. Whoever changed them may be about to delete connections from conntrack,
   * which would miss the untracked flows.
   */
  hurry(): void {
    if (this.#flowsAreWaiting()) this.#wake?.();
  }

  /** Sweeps until a sweep fails, and then rejects. */
  async run(): Promise<never> {
    for (;;) {
      const { ended, took } = this.#lastSweep;
      const factor = this.#flowsAreWaiting() ? SHORT_BACK_OFF_FACTOR : BACK_OFF_FACTOR;
      if (performance.now() - ended >= Math.min(MAX_BACK_OFF_MS, took * factor)) await this.#sweep();
      await new Promise<void>((resolve) => {
        this.#wake = resolve;
        void sleep(INTERVAL_MS).then(resolve);
      });
    }
  }

  #flowsAreWaiting(): boolean {
    return readEvent(this.dataplane, Event.UNTRACKED_FLOW_OPENED) !== this.#untrackedSwept;
  }

  async #sweep(): Promise<void> {
    const { dataplane } = this;
    const stored = NEW_WORK.reduce((sum, event) => sum + readEvent(dataplane, event), 0n);
    if (stored !== this.#stored) [this.#stored, this.#quietSweeps] = [stored, 0];
    if (this.#quietSweeps >= QUIET_SWEEPS) return;
    const started = performance.now();
    const untracked = readEvent(dataplane, Event.UNTRACKED_FLOW_OPENED);
    const checksPods = started - this.#podsCheckedAt >= POD_CHECK_MS;
    if (checksPods) this.#podsCheckedAt = started;
    const tasks = SweepTask.TRACK | (checksPods ? SweepTask.CHECK_PODS : 0);
    const { open, closed, leftUntracked } = await finishWalk(dataplane.program('sweep_flows'), tasks);
    this.#quietSweeps = open + closed === 0 ? this.#quietSweeps + 1 : 0;
    if (leftUntracked === 0) [this.#untrackedSwept, this.#caughtUpAt] = [untracked, started];
    this.#lastSweep = { ended: performance.now(), took: performance.now() - started };
  }
}
