// Looks at the tunnel every second, and reports the problems that last.

import type { PeerStatus, TunnelProblem } from '../../control/status.js';
import { FAMILIES, familyOf } from '../../support/address.js';
import type { Demand } from './demand.js';
import * as findings from './findings.js';
import type { Session } from './session.js';

export const REVIEW_MS = 1000;
/** A new Node may reach the watch a moment after its endpoints, and an agent may be just starting. */
const GRACE_MS = 2000;
const LIST_GRACE_MS = 8000;
/** A problem that comes and goes is reported once in this time. */
const REPEAT_MS = 60_000;
/** A backend's node declines a flow if it has not heard of the backend yet, so a few fallbacks are normal. */
const FALLBACK_REVIEWS = 5;
const FALLBACK_MEMORY_MS = 60_000;

export interface ReviewOptions {
  readonly port: number;
  /** How many flows the programs have masqueraded in place of tunnelling them. */
  readonly fallbacks: () => bigint;
  readonly onProblem: (problem: TunnelProblem) => void;
  /** The message is undefined once the Service's problem has ended. */
  readonly onServiceProblem: (fullName: string, message: string | undefined) => void;
}

export type Reviewed = Pick<Session, 'compiled' | 'failures' | 'startedAt'>;

/** Remembers since when each key has been there without a break. */
class Lasting {
  #since = new Map<string, number>();

  filter<T>(items: readonly T[], keyOf: (item: T) => string, now: number): T[] {
    const before = this.#since;
    this.#since = new Map(items.map((item) => [keyOf(item), before.get(keyOf(item)) ?? now]));
    return items.filter((item) => now - this.#since.get(keyOf(item))! >= GRACE_MS);
  }
}

export class Review {
  problems: readonly TunnelProblem[] = [];
  readonly #silent = new Lasting();
  readonly #unknown = new Lasting();
  readonly #reportedAt = new Map<string, number>();
  #services = new Map<string, string>();
  #fallbacks: bigint | undefined;
  #rises = 0;
  #roseAt = -Infinity;

  constructor(private readonly options: ReviewOptions) {}

  /** `unusable` are the peers that have backends and are not usable. */
  run(demand: Demand, session: Reviewed, unusable: readonly PeerStatus[], now: number): void {
    const { compiled, failures, startedAt } = session;
    if (!compiled) {
      const isLate = now - startedAt >= LIST_GRACE_MS;
      return this.#publish(isLate ? [findings.unavailable(findings.NO_NODE_LIST, FAMILIES)] : [], now);
    }
    const own = findings.ownProblems(failures, demand);
    const working = FAMILIES.filter((family) => !failures.has(family));
    const silent = unusable.filter(
      ({ state, address }) => state === 'silent' && working.includes(familyOf(address)),
    );
    const unknown = [...findings.unknownNodes(demand, compiled, working)];
    const isExplained = own.length + unusable.length + unknown.length > 0;
    this.#publishServices(new Map(this.#unknown.filter(unknown, ([service]) => service, now)));
    this.#publish(
      [
        ...own,
        ...findings.silenceProblems(
          this.#silent.filter(silent, ({ address }) => address, now),
          this.options.port,
        ),
        ...(this.#keepsFallingBack(isExplained, now) ? [findings.UNEXPLAINED_FALLBACKS] : []),
      ],
      now,
    );
  }

  /** Ends the Services' problems. */
  stop(): void {
    this.#publishServices(new Map());
  }

  #keepsFallingBack(isExplained: boolean, now: number): boolean {
    const before = this.#fallbacks;
    const count = (this.#fallbacks = isExplained ? undefined : this.options.fallbacks());
    if (now - this.#roseAt > FALLBACK_MEMORY_MS) this.#rises = 0;
    if (before !== undefined && count !== undefined && count > before) {
      this.#rises++;
      this.#roseAt = now;
    }
    return this.#rises >= FALLBACK_REVIEWS;
  }

  #publish(problems: readonly TunnelProblem[], now: number): void {
    const known = new Set(this.problems.map(({ problem }) => problem));
    this.problems = problems;
    for (const [key, at] of this.#reportedAt) if (now - at >= REPEAT_MS) this.#reportedAt.delete(key);
    for (const each of problems) {
      if (known.has(each.problem) || this.#reportedAt.has(each.problem)) continue;
      this.#reportedAt.set(each.problem, now);
      this.options.onProblem(each);
    }
  }

  #publishServices(messages: Map<string, string>): void {
    for (const service of new Set([...this.#services.keys(), ...messages.keys()])) {
      const message = messages.get(service);
      if (message !== this.#services.get(service)) this.options.onServiceProblem(service, message);
    }
    this.#services = messages;
  }
}
