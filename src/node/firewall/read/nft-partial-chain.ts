// Assembles a chain from dumps while it changes. A long chain may change more often than it can be dumped,
// and the kernel resumes a dump by counting rules, so a change makes it skip or repeat some. But each message
// names the previous rule. PartialChain keeps those links, discards any that a notification puts in doubt,
// and applies the notifications to the rest.
// Dumps are repeated until the links run from the first rule to the last.
import type { Position } from './nft-rule-list.js';

/** No rule has these handles. */
const HEAD = 0;
const TAIL = -1;

class Changes {
  /** The rules that were added or deleted, or next to which a rule was added. */
  readonly handles = new Set<number>();
  hasDeletion = false;
}

export class PartialChain {
  readonly #codes = new Map<number, string>();
  readonly #next = new Map<number, number>();
  readonly #previous = new Map<number, number>();
  /** The rules that the dump has delivered since the last checkpoint. */
  #dumped: { previous: number; handle: number; code: string | undefined }[] = [];
  #lastDumped = HEAD;
  /**
   * The changes of the last two intervals between checkpoints. The kernel dumps ahead of its reader, so a
   * message may be older than the last checkpoint, but not older than the one before.
   */
  #changes = [new Changes(), new Changes()] as const;
  readonly #justDeleted = new Set<number>();

  get uncheckedCount(): number {
    return this.#dumped.length;
  }

  startDump(): void {
    this.#dumped = [];
    this.#lastDumped = HEAD;
    this.#changes = [new Changes(), new Changes()];
  }

  noteDumped(handle: number, previous: number | undefined, codeOf: () => string): void {
    this.#dumped.push({ previous: previous ?? HEAD, handle, code: this.#codes.get(handle) ?? codeOf() });
    this.#lastDumped = handle;
  }

  /** Accepts what was dumped. The caller must first apply every commit that the dump can have seen. */
  checkpoint(hasEnded: boolean): void {
    const [older, newer] = this.#changes;
    if (hasEnded && !older.hasDeletion && !newer.hasDeletion)
      this.#dumped.push({ previous: this.#lastDumped, handle: TAIL, code: undefined });
    const isInDoubt = (handle: number): boolean => older.handles.has(handle) || newer.handles.has(handle);
    for (const { previous, handle, code } of this.#dumped) {
      if (isInDoubt(handle)) continue;
      if (code !== undefined) this.#codes.set(handle, code);
      if (!isInDoubt(previous)) this.#link(previous, handle);
    }
    this.#dumped = [];
    this.#changes = [newer, new Changes()];
  }

  /** Returns false if the rule is there already. */
  add(handle: number, code: string, position: Position): boolean {
    if (this.#codes.has(handle)) return false;
    this.#codes.set(handle, code);
    const { handles } = this.#changes[1];
    handles.add(handle);
    if (typeof position !== 'number' && this.#justDeleted.has(handle)) {
      // The rule replaces the first rule or the last, and the message does not say which.
      handles.add(HEAD).add(TAIL);
      this.#link(HEAD, undefined);
      this.#link(undefined, TAIL);
      return true;
    }
    const before = position === 'last' ? this.#previous.get(TAIL) : position === 'first' ? HEAD : position;
    const after = position === 'last' ? TAIL : this.#next.get(before!);
    handles.add(position === 'last' ? TAIL : before!);
    // Other rules of the same transaction may be linked behind the new rule already.
    let last = handle;
    while (this.#next.has(last)) last = this.#next.get(last)!;
    this.#link(before, handle);
    if (last !== TAIL) this.#link(last, after);
    return true;
  }

  remove(handle: number): void {
    this.#changes[1].handles.add(handle);
    this.#changes[1].hasDeletion = true;
    this.#justDeleted.add(handle);
    this.#codes.delete(handle);
    this.#link(this.#previous.get(handle), this.#next.get(handle));
  }

  endTransaction(): void {
    this.#justDeleted.clear();
  }

  get isWhole(): boolean {
    if (this.#next.size !== this.#codes.size + 1) return false;
    let handle = this.#next.get(HEAD);
    for (let left = this.#codes.size; left > 0; left--) {
      if (handle === undefined || !this.#codes.has(handle)) return false;
      handle = this.#next.get(handle);
    }
    return handle === TAIL;
  }

  /** The rules in order. Call this only once `isWhole` is true. */
  *rules(): Generator<readonly [handle: number, code: string]> {
    for (let handle = this.#next.get(HEAD)!; handle !== TAIL; handle = this.#next.get(handle)!) {
      yield [handle, this.#codes.get(handle)!];
    }
  }

  /** Breaks the links that the two rules had to others, and links the two if both are known. */
  #link(first: number | undefined, second: number | undefined): void {
    const oldNext = first === undefined ? undefined : this.#next.get(first);
    const oldPrevious = second === undefined ? undefined : this.#previous.get(second);
    if (oldNext !== undefined && oldNext === second) return;
    if (oldNext !== undefined) this.#unlink(first!, oldNext);
    if (oldPrevious !== undefined) this.#unlink(oldPrevious, second!);
    if (first === undefined || second === undefined) return;
    this.#next.set(first, second);
    this.#previous.set(second, first);
  }

  #unlink(first: number, second: number): void {
    this.#next.delete(first);
    this.#previous.delete(second);
  }
}
