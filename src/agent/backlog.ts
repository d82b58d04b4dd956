// The changes that the reconciler has received and not yet taken up. Those of a resting Service outlast other
// Services' batches, so the end of a batch does not tell health and metrics that all is applied.

import type { ChangeKind, PendingChanges } from '../metrics/metrics.js';

export interface Queued extends PendingChanges {
  /** Whether a change that came at this `performance.now()` is among them. */
  includes(fullName: string, arrivedAt: number): boolean;
}

interface Waiting extends Record<ChangeKind, number> {
  readonly since: number;
  /** The Service's changes from before this time have been taken up. */
  readonly takenUntil: number;
}

export class Backlog {
  readonly #waiting = new Map<string, Waiting>();
  #lastTaken = 0;

  /** Without a kind, the change is counted for another Service. */
  add(fullName: string, kind?: ChangeKind): void {
    let waiting = this.#waiting.get(fullName);
    if (!waiting) {
      waiting = { service: 0, endpoint: 0, since: performance.now(), takenUntil: this.#lastTaken };
      this.#waiting.set(fullName, waiting);
    }
    if (kind) waiting[kind]++;
  }

  take(fullName: string): void {
    if (this.#waiting.delete(fullName)) this.#lastTaken = performance.now();
  }

  takeAll(): void {
    this.#waiting.clear();
    this.#lastTaken = performance.now();
  }

  get isEmpty(): boolean {
    return this.#waiting.size === 0;
  }

  has(fullName: string): boolean {
    return this.#waiting.has(fullName);
  }

  hasOnlySlices(fullName: string): boolean {
    return this.#waiting.get(fullName)?.service === 0;
  }

  summary(): Queued {
    const now = performance.now();
    const sum = { service: 0, endpoint: 0, waitedMs: 0 };
    for (const { service, endpoint, since } of this.#waiting.values()) {
      sum.service += service;
      sum.endpoint += endpoint;
      sum.waitedMs = Math.max(sum.waitedMs, now - since);
    }
    return {
      ...sum,
      includes: (fullName, arrivedAt) => arrivedAt >= (this.#waiting.get(fullName)?.takenUntil ?? Infinity),
    };
  }
}
