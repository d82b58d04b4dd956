// Counts the changes that the reconciler has received but not yet started on. A throttled Service's changes can
// wait through several batches, so the end of a batch does not tell health and metrics that everything is
// applied.

import type { ChangeKind, PendingChanges } from '../metrics/kube-proxy.js';

export interface Queued extends PendingChanges {
  /** Whether the Service's change that arrived at this `performance.now()` is still waiting. */
  includes(fullName: string, arrivedAt: number): boolean;
}

interface Waiting extends Record<ChangeKind, number> {
  readonly since: number;
  /** The reconciler has started on all of the Service's changes from before this time. */
  readonly takenUntil: number;
}

export class Backlog {
  readonly #waiting = new Map<string, Waiting>();
  #lastTaken = 0;

  /** Omit `kind` if the change is counted elsewhere, as it is for the former Service of an updated slice. */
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
