// The rules of one nftables chain in order, kept up to date from notifications.
import type { SetContents } from './nft-sets.js';
import type { Summary } from './snapshot.js';

export interface SetUse {
  readonly name: string;
  readonly use: 'read' | 'write';
  readonly contents: SetContents | undefined;
}

/** The handle of the previous rule, or an end of the chain. */
export type Position = number | 'first' | 'last';

export class ListedRule {
  /** `summary` and `sets` are computed when a snapshot first needs them. */
  summary: Summary | undefined = undefined;
  sets: readonly SetUse[] | undefined = undefined;
  previous: ListedRule = this;
  next: ListedRule = this;

  constructor(
    readonly handle: number,
    /** Undefined for a rule that has been named as a position, and is still to be announced. */
    public code: string | undefined,
  ) {}
}

/**
 * A circular linked list. The kernel announces a transaction's rules in the order in which they were given,
 * but with their final positions. So a rule may follow one that is not known yet. It is then linked to a
 * placeholder, and both join the list when the missing rule is announced.
 */
export class RuleList {
  readonly #head = new ListedRule(0, '');
  readonly #byHandle = new Map<number, ListedRule>();
  #awaited = 0;
  #lastRemovedFirst = 0;

  /** Whether every placeholder has been announced. */
  get isWhole(): boolean {
    return this.#awaited === 0;
  }

  get(handle: number): ListedRule | undefined {
    const rule = this.#byHandle.get(handle);
    return rule?.code === undefined ? undefined : rule;
  }

  /** Returns false if the rule is there already. */
  add(handle: number, code: string, position: Position): boolean {
    let rule = this.#byHandle.get(handle);
    if (rule?.code !== undefined) return false;
    if (rule) this.#awaited--;
    else this.#byHandle.set(handle, (rule = new ListedRule(handle, code)));
    rule.code = code;
    // A replacement has the handle of the rule that it replaces, and is announced as appended even if it is first.
    if (position === 'last' && handle === this.#lastRemovedFirst) position = 'first';

    const before =
      position === 'first'
        ? this.#head
        : position === 'last'
          ? this.#head.previous
          : this.#findOrAwait(position);
    const [last, after] = [rule.previous, before.next];
    before.next = rule;
    rule.previous = before;
    last.next = after;
    after.previous = last;
    return true;
  }

  remove(rule: ListedRule): void {
    this.#byHandle.delete(rule.handle);
    if (rule.previous === this.#head) this.#lastRemovedFirst = rule.handle;
    rule.previous.next = rule.next;
    rule.next.previous = rule.previous;
  }

  *[Symbol.iterator](): Generator<ListedRule> {
    for (let rule = this.#head.next; rule !== this.#head; rule = rule.next) yield rule;
  }

  #findOrAwait(handle: number): ListedRule {
    let rule = this.#byHandle.get(handle);
    if (!rule) {
      this.#byHandle.set(handle, (rule = new ListedRule(handle, undefined)));
      this.#awaited++;
    }
    return rule;
  }
}
