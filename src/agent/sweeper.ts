// Sweeps the flow table. No packet depends on this: it keeps the Services' counters current, ends the flows of
// pods that are gone, and gives idle untracked flows the conntrack entries that their next packets would.

import { setTimeout as sleep } from 'node:timers/promises';
import { readEvent } from '../dataplane/counters.js';
import type { Dataplane } from '../dataplane/dataplane.js';
import { finishWalk } from '../dataplane/flow-walk.js';
import { Event, SweepTask } from '../layout/layout.generated.js';

const INTERVAL_MS = 1000;
/** After a sweep the next waits so many times as long, which bounds their share of a core in a large table. */
const REST_FACTOR = 50;
/** The same while flows wait for their entries. */
const SHORT_REST_FACTOR = 10;
const LONGEST_REST_MS = 5000;
/** Once a flow may have waited this long for its entry, new ones go through the stack. */
const BEHIND_MS = 2000;
/** Looking for its pod costs a cache miss for every idle flow, so it is done less often. */
const POD_CHECK_MS = 5000;
/** After so many sweeps of an empty table no fragment is held either, and an idle node is left alone. */
const QUIET_SWEEPS = 5;

export class Sweeper {
  #stored: bigint | undefined;
  #quietSweeps = 0;
  #podsCheckedAt = 0;
  /** How many untracked flows had been opened before the last sweep that left none without an entry. */
  #untrackedSwept: bigint | undefined;
  /** When it last held that every flow so far had its entry. */
  #caughtUpAt = -Infinity;
  #lastSweep = { ended: 0, took: 0 };
  #wake: (() => void) | undefined;

  constructor(private readonly dataplane: Dataplane) {}

  isBehind(): boolean {
    if (!this.#flowsAreWaiting()) this.#caughtUpAt = performance.now();
    return performance.now() - this.#caughtUpAt > BEHIND_MS;
  }

  /** For a change of the rules. Whoever made it may be about to delete connections from conntrack. */
  hurry(): void {
    if (this.#flowsAreWaiting()) this.#wake?.();
  }

  /** Only ever rejects. */
  async run(): Promise<never> {
    for (;;) {
      const { ended, took } = this.#lastSweep;
      const factor = this.#flowsAreWaiting() ? SHORT_REST_FACTOR : REST_FACTOR;
      if (performance.now() - ended >= Math.min(LONGEST_REST_MS, took * factor)) await this.#sweep();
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
    const stored = readEvent(dataplane, Event.FLOW_OPENED) + readEvent(dataplane, Event.FRAGMENT_HELD);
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
