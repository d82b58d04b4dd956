// Limits the share of a core that one Service's writes take. Each write replaces a whole backend set, so a large
// Service that rolls would otherwise be written without pause.

/** A Service may spend one part in so many of the time on its writes. */
const TIME_PER_CPU_TIME = 10;
/** It may run so far ahead of that share, so a few changes in a row are all written at once. */
const BURST_MS = 1000;
/** kube-proxy's default minimum sync period. Fresh endpoints matter more than the share. */
const LONGEST_REST_MS = 1000;
/** After so long without an update the roll may be over, and then waiting would merge nothing more. */
const LULL_MS = 25;
/** A lull ends a rest at most so early. The next rest is longer by as much, so the share holds at any pace. */
const MAX_ADVANCE_MS = 500;

/** In milliseconds. */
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
  /** When each Service may be written again. Up to BURST_MS in the past, that counts as credit. */
  readonly #restEnds = new Map<string, number>();
  readonly #cancelWake = new Map<string, () => void>();

  constructor(
    private readonly clock: Clock,
    private readonly wake: (fullName: string) => void,
  ) {}

  /** Call it for each update. If the update must wait, `wake` follows. */
  defer(fullName: string): boolean {
    const rest = (this.#restEnds.get(fullName) ?? -Infinity) - this.clock.now();
    if (rest <= 0) return false;
    this.#stopTimer(fullName);
    const cancel = this.clock.callAfter(Math.min(rest, Math.max(LULL_MS, rest - MAX_ADVANCE_MS)), () => {
      this.#cancelWake.delete(fullName);
      this.wake(fullName);
    });
    this.#cancelWake.set(fullName, cancel);
    return true;
  }

  /** Charges CPU time and not elapsed time, so that waiting for a core or for the kernel does not lengthen a rest. */
  async charge(fullName: string, write: () => Promise<void>): Promise<void> {
    const { clock } = this;
    const from = Math.max(clock.now() - BURST_MS, this.#restEnds.get(fullName) ?? -Infinity);
    const cpuBefore = clock.cpuTime();
    await write();
    const cost = (clock.cpuTime() - cpuBefore) * TIME_PER_CPU_TIME;
    this.#restEnds.set(fullName, Math.min(from + cost, clock.now() + LONGEST_REST_MS));
    this.#stopTimer(fullName);
  }

  /** Forgets the Services that have their full credit again. */
  prune(): void {
    const cutoff = this.clock.now() - BURST_MS;
    for (const [fullName, end] of this.#restEnds) if (end <= cutoff) this.#restEnds.delete(fullName);
  }

  #stopTimer(fullName: string): void {
    this.#cancelWake.get(fullName)?.();
    this.#cancelWake.delete(fullName);
  }
}
