// Limits the share of a core that one Service's writes take. Each write replaces a whole backend set, so a large
// Service would otherwise be written continuously during a rollout.

/** The elapsed time that a Service is charged for each unit of CPU time that its writes take. */
const TIME_PER_CPU_TIME = 10;
/** A Service may run this far ahead of its share, so that a few changes in a row are written without delay. */
const BURST_MS = 1000;
/** kube-proxy's default minimum sync period. Fresh endpoints matter more than keeping to the share. */
const MAX_BACK_OFF_MS = 1000;
/** After this long without an update the rollout may be over, and waiting longer would merge nothing more. */
const QUIET_MS = 25;
/**
 * A quiet period ends a back-off at most this early. The next back-off is longer by as much, so the share still
 * holds.
 */
const MAX_ADVANCE_MS = 500;

/** All times are in milliseconds. */
export interface Clock {
  now(): number;
  cpuTime(): number;
  /** Returns a function that cancels the call. */
  callAfter(delay: number, callback: () => void): () => void;
}

export const SYSTEM_CLOCK: Clock = {
  now: () => performance.now(),
  cpuTime() {
    const { user, system } = process.cpuUsage();
    return (user + system) / 1000;
  },
  callAfter(delay, callback) {
    const timer = setTimeout(callback, delay).unref();
    return () => clearTimeout(timer);
  },
};

export class Throttle {
  /** When each Service may be written again. A time up to BURST_MS in the past counts as credit. */
  readonly #backOffEnds = new Map<string, number>();
  readonly #cancelWake = new Map<string, () => void>();

  constructor(
    private readonly clock: Clock,
    private readonly wake: (fullName: string) => void,
  ) {}

  /** Call this for each update. Returns true if the update must wait, and then calls `wake` later. */
  defer(fullName: string): boolean {
    const backOffMs = (this.#backOffEnds.get(fullName) ?? -Infinity) - this.clock.now();
    if (backOffMs <= 0) return false;
    this.#stopTimer(fullName);
    const cancel = this.clock.callAfter(
      Math.min(backOffMs, Math.max(QUIET_MS, backOffMs - MAX_ADVANCE_MS)),
      () => {
        this.#cancelWake.delete(fullName);
        this.wake(fullName);
      },
    );
    this.#cancelWake.set(fullName, cancel);
    return true;
  }

  /**
   * Charges CPU time, not elapsed time, so that waiting for a core or for the kernel does not lengthen the
   * back-off.
   */
  async charge(fullName: string, write: () => Promise<void>): Promise<void> {
    const { clock } = this;
    const from = Math.max(clock.now() - BURST_MS, this.#backOffEnds.get(fullName) ?? -Infinity);
    const cpuBefore = clock.cpuTime();
    await write();
    const cost = (clock.cpuTime() - cpuBefore) * TIME_PER_CPU_TIME;
    this.#backOffEnds.set(fullName, Math.min(from + cost, clock.now() + MAX_BACK_OFF_MS));
    this.#stopTimer(fullName);
  }

  /** Forgets the Services that have their full credit again. */
  prune(): void {
    const cutoff = this.clock.now() - BURST_MS;
    for (const [fullName, end] of this.#backOffEnds) if (end <= cutoff) this.#backOffEnds.delete(fullName);
  }

  #stopTimer(fullName: string): void {
    this.#cancelWake.get(fullName)?.();
    this.#cancelWake.delete(fullName);
  }
}
