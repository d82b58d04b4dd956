// Finds the longest IP packet that reaches a peer and comes back, from the lengths of the hellos that are
// answered. It needs no ICMP, so it also works on a path that drops long packets in silence.

/** How many lengths one round of a search tries. */
const SEARCH_WIDTH = 8;
/** After this many rounds without an answer at full length, the path may have shrunk. */
const MAX_MISSES = 4;
/** How often a path that is narrower than its route is tried for more. */
const GROWTH_CHECK_MS = 30_000;

interface Search {
  /** The route's MTU. */
  readonly ceiling: number;
  /** The longest hello that was answered. */
  longest: number;
  /** The shortest hello above that which was not. */
  bound: number;
  tried: number[];
  isAnswered: boolean;
}

function spread(above: number, upTo: number): number[] {
  const count = Math.min(SEARCH_WIDTH, upTo - above);
  return Array.from({ length: count }, (_, index) => upTo - Math.floor((index * (upTo - above)) / count));
}

export class PathMtu {
  #search: Search | undefined;
  #misses = 0;
  #searchedAt = -Infinity;

  /** `value` is 0 while unknown. It changes only when a search ends, since a guess on the way may be far too low. */
  constructor(public value: number) {}

  /** Whether the next round should come soon. */
  get isInDoubt(): boolean {
    return this.#search !== undefined || this.#misses > 0 || this.value === 0;
  }

  /** The lengths of the next round's hellos. 0 stands for the shortest, which shows whether the peer is there at all. */
  nextRound(now: number, routeMtu: () => number): number[] {
    if (this.#search) return this.#narrow(this.#search);
    const isLost = this.value === 0 || this.#misses >= MAX_MISSES;
    if (isLost || now - this.#searchedAt >= GROWTH_CHECK_MS) {
      this.#searchedAt = now;
      const ceiling = routeMtu();
      if (isLost || ceiling < this.value) return this.#begin(ceiling, 0, [ceiling]);
      if (ceiling > this.value) return this.#begin(ceiling, this.value, [ceiling, this.value + 1]);
    }
    return this.#misses++ === 0 ? [this.value] : [this.value, 0];
  }

  answered(length: number): void {
    if (length >= this.value) this.#misses = 0;
    const search = this.#search;
    if (!search) return;
    search.isAnswered = true;
    search.longest = Math.max(search.longest, length);
    if (search.longest >= search.ceiling) this.settle(search.ceiling);
  }

  settle(value: number): void {
    this.value = value;
    this.#search = undefined;
    this.#misses = 0;
  }

  /** Drops a search whose peer has gone silent, since the route may be another when it returns. */
  interrupt(): void {
    this.#search = undefined;
    this.#misses = MAX_MISSES;
  }

  #begin(ceiling: number, longest: number, tried: number[]): number[] {
    if (ceiling === 0) return [0];
    this.#search = { ceiling, longest, bound: longest + 1, tried, isAnswered: false };
    return [...new Set(tried), 0];
  }

  #narrow(search: Search): number[] {
    // A round without any answer says nothing about lengths.
    if (!search.isAnswered) return [...search.tried, 0];
    const { longest, ceiling } = search;
    const bound = Math.min(ceiling, ...search.tried.filter((length) => length > longest));
    // Each round tries the bound again, so one lost hello does not lower the result.
    if (bound === longest + 1 && bound === search.bound) {
      this.settle(longest);
      return [longest];
    }
    Object.assign(search, { bound, tried: spread(longest, bound), isAnswered: false });
    return [...search.tried, 0];
  }
}
