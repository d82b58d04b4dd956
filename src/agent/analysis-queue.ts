// Runs firewall analyses one at a time, within a share of the agent's time. Of the waiting analyses, only the
// newest runs.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Ruleset } from '../node/firewall/rules.js';
import { pauseIfDue, type Pace } from '../support/pacing.js';

/** In the long run, one queue's analyses take at most this share of the agent's time. */
const SHARE_OF_TIME = 0.25;
/** The queue may run this far ahead of its share, so that a burst of changes is not delayed. */
const CREDIT_MS = 4000;
/** At most this many analyses in a row are abandoned because the rules have changed again. */
const MAX_RESTARTS = 8;

export interface QueuedAnalysis {
  /** An analysis is abandoned only when the rules change. Pods come and go too often to restart for them. */
  readonly ruleset: Ruleset;
  /** Must call `pace` often. `pace` throws if the analysis is to be abandoned. */
  run(pace: Pace): Promise<void>;
}

class Outdated extends Error {}

export class AnalysisQueue {
  #next: QueuedAnalysis | undefined;
  #isRunning = false;
  #restarts = 0;
  #chargedUntil = 0;
  #running: Promise<void> | undefined;

  /**
   * This queue pauses while the `urgent` queue runs an analysis. The two share pauseIfDue's time slice, so
   * whichever ran second in a turn of the event loop would get only one step.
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
      const backOffMs = this.#chargedUntil - performance.now() - CREDIT_MS;
      if (backOffMs > 0) await sleep(backOffMs, undefined, { ref: false });
      const analysis = this.#next;
      this.#next = undefined;
      await (this.#running = this.#run(analysis));
      this.#running = undefined;
    }
    this.#isRunning = false;
  }

  async #run(analysis: QueuedAnalysis): Promise<void> {
    const start = performance.now();
    let pausedMs = 0;
    try {
      await analysis.run(() => {
        if (this.#next && this.#next.ruleset !== analysis.ruleset && this.#restarts < MAX_RESTARTS)
          throw new Outdated();
        const urgent = this.urgent && this.urgent.#running;
        if (!urgent) return pauseIfDue();
        const since = performance.now();
        return urgent.finally(() => (pausedMs += performance.now() - since));
      });
      this.#restarts = 0;
    } catch (error) {
      if (!(error instanceof Outdated)) throw error;
      this.#restarts++;
    }
    const spent = performance.now() - start - pausedMs;
    this.#chargedUntil = Math.max(this.#chargedUntil, start) + spent / SHARE_OF_TIME;
  }
}
