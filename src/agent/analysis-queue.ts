// Runs readings one at a time, within a share of the agent's time. Of those that wait, only the newest is run.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Ruleset } from '../node/firewall/rules.js';
import { pauseIfDue, type Pace } from '../support/pacing.js';

/** In the long run, one queue's readings take at most this share of the agent's time. */
const SHARE_OF_TIME = 0.25;
/** But they may be ahead of that share by this much, for a burst of changes. */
const CREDIT_MS = 4000;
/** So many readings in a row may be given up because the rules have changed again. */
const MOST_RESTARTS = 8;

export interface QueuedAnalysis {
  /** A reading is given up only for one of other rules. Pods come and go too often for that. */
  readonly ruleset: Ruleset;
  /** It calls `pace` often, which throws if the reading is to be given up. */
  run(pace: Pace): Promise<void>;
}

class Outdated extends Error {}

export class AnalysisQueue {
  #next: QueuedAnalysis | undefined;
  #isRunning = false;
  #restarts = 0;
  #paidUntil = 0;
  #underWay: Promise<void> | undefined;

  /**
   * This queue stands still while the `urgent` one reads. They share pauseIfDue's budget, so whichever came
   * second in a turn would get only one step.
   */
  constructor(
    private readonly onFailure: (error: unknown) => void,
    private readonly urgent?: AnalysisQueue,
  ) {}

  submit(analysis: QueuedAnalysis): void {
    this.#next = analysis;
    if (this.#isRunning) return;
    this.#isRunning = true;
    this.#runAll().catch(this.onFailure);
  }

  async #runAll(): Promise<void> {
    while (this.#next) {
      const rest = this.#paidUntil - performance.now() - CREDIT_MS;
      if (rest > 0) await sleep(rest, undefined, { ref: false });
      const analysis = this.#next;
      this.#next = undefined;
      await (this.#underWay = this.#run(analysis));
      this.#underWay = undefined;
    }
    this.#isRunning = false;
  }

  async #run(analysis: QueuedAnalysis): Promise<void> {
    const start = performance.now();
    let stoodStill = 0;
    try {
      await analysis.run(() => {
        if (this.#next && this.#next.ruleset !== analysis.ruleset && this.#restarts < MOST_RESTARTS)
          throw new Outdated();
        const urgent = this.urgent && this.urgent.#underWay;
        if (!urgent) return pauseIfDue();
        const since = performance.now();
        return urgent.finally(() => (stoodStill += performance.now() - since));
      });
      this.#restarts = 0;
    } catch (error) {
      if (!(error instanceof Outdated)) throw error;
      this.#restarts++;
    }
    const spent = performance.now() - start - stoodStill;
    this.#paidUntil = Math.max(this.#paidUntil, start) + spent / SHARE_OF_TIME;
  }
}
