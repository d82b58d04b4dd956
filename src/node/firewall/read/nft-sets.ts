// Keeps a copy of an nftables set or map as elements are added and deleted.
import { AttributeList } from './attributes.js';

const SET = {
  flags: 3,
  keyLength: 5,
  dataType: 6,
  dataLength: 7,
  objectType: 15,
  handle: 16,
  expression: 17,
  expressions: 18,
};
const SET_FLAG = { interval: 4, timeout: 0x10, dynamic: 0x20 };
const ELEMENT = { key: 1, data: 2, flags: 3, keyEnd: 10 };
const DATA = { value: 1, verdict: 2 };
const VERDICT = { code: 1, chain: 2 };
const VERDICT_TYPE = 0xffff_ff00;

export const ElementFlag = { ENDS_INTERVAL: 1, CATCH_ALL: 2 } as const;
const MAX_ELEMENTS = 4096;

const VERDICT_NAMES = new Map([
  [0, 'drop'],
  [1, 'accept'],
  [-1, 'continue'],
  [-2, 'break'],
  [-3, 'jump'],
  [-4, 'goto'],
  [-5, 'return'],
]);

/** The verdict in an nft_data, as a word and any chain after a space. Empty if it holds a value. */
export function verdictOf(data: AttributeList): string {
  const verdict = data.nested(DATA.verdict);
  const code = verdict.u32(VERDICT.code);
  if (code === undefined) return '';
  const name = VERDICT_NAMES.get(code | 0) ?? 'queue';
  return verdict.has(VERDICT.chain) ? `${name} ${verdict.text(VERDICT.chain)}` : name;
}

/** A set at one moment. */
export interface SetContents {
  readonly keyLength: number;
  readonly dataLength: number;
  readonly hasIntervals: boolean;
  readonly objectType: number | undefined;
  /** The elements have a limit, a quota or the like, which each lookup updates. */
  readonly isStateful: boolean;
  /**
   * The identity is a latin1 string of the element's flags (one character), its key, and the key's end if it
   * has one. Undefined if the set is too large, or changes without a notification.
   */
  readonly elements: readonly (readonly [identity: string, verdict: string])[] | undefined;
  /** If the elements are not known, every verdict that the map may give. */
  readonly verdicts: readonly string[];
}

function identityOf(element: AttributeList): string {
  const text = (type: number): string => {
    const { buffer, start, end } = element.nested(type).nested(DATA.value);
    return buffer.toString('latin1', start, end);
  };
  return [String.fromCharCode(element.u32(ELEMENT.flags) ?? 0), text(ELEMENT.key), text(ELEMENT.keyEnd)].join(
    '',
  );
}

export class Elements {
  /** Each element's verdict by its identity. Undefined once there are too many. */
  known: Map<string, string> | undefined;
  readonly verdicts: string[] = [];
  #verdictSet: Set<string> | undefined;
  #count = 0;

  constructor(isKept: boolean) {
    this.known = isKept ? new Map() : undefined;
  }

  /** Returns true if this changes what is known. */
  add(element: AttributeList): boolean {
    const verdict = verdictOf(element.nested(ELEMENT.data));
    if (!this.known) return this.addVerdict(verdict);
    const identity = identityOf(element);
    if (this.known.get(identity) === verdict) return false;
    if (!this.known.has(identity)) this.#count += weightOf(identity);
    this.known.set(identity, verdict);
    if (this.#count > MAX_ELEMENTS) {
      for (const each of this.known.values()) this.addVerdict(each);
      this.known = undefined;
    }
    return true;
  }

  /** Returns true if this changes what is known. */
  remove(element: AttributeList): boolean {
    const identity = this.known && identityOf(element);
    if (identity === undefined || !this.known?.delete(identity)) return false;
    this.#count -= weightOf(identity);
    return true;
  }

  addVerdict(verdict: string): boolean {
    if (verdict === '' || this.#verdictSet?.has(verdict)) return false;
    (this.#verdictSet ??= new Set()).add(verdict);
    this.verdicts.push(verdict);
    return true;
  }
}

/** The kernel stores an interval as two elements, which count as one here. */
const weightOf = (identity: string): number => (identity.charCodeAt(0) & ElementFlag.ENDS_INTERVAL ? 0 : 1);

export const handleOfSet = (set: AttributeList): number => set.u64(SET.handle) ?? 0;

export class NftSet {
  readonly handle: number;
  readonly isVerdictMap: boolean;
  /** Packets or timeouts change the set, and the kernel does not announce that. */
  readonly isDynamic: boolean;
  elements: Elements;
  /** The set was too large to keep, and has lost elements since. */
  mayHaveShrunk = false;
  readonly #shape: Omit<SetContents, 'elements' | 'verdicts'>;
  #contents: SetContents | undefined;
  #isWritten = false;

  constructor(
    readonly name: string,
    set: AttributeList,
  ) {
    const flags = set.u32(SET.flags) ?? 0;
    const expressions = set.has(SET.expression)
      ? [set.nested(SET.expression)]
      : set.nested(SET.expressions).items();
    this.handle = handleOfSet(set);
    this.isVerdictMap = set.u32(SET.dataType) === VERDICT_TYPE;
    this.isDynamic = Boolean(flags & (SET_FLAG.timeout | SET_FLAG.dynamic));
    this.elements = new Elements(!this.isDynamic);
    this.#shape = {
      keyLength: set.u32(SET.keyLength) ?? 0,
      dataLength: set.u32(SET.dataLength) ?? 0,
      hasIntervals: Boolean(flags & SET_FLAG.interval),
      objectType: set.u32(SET.objectType),
      isStateful: expressions.some((expression) => !['counter', 'last'].includes(expression.text(1))),
    };
  }

  /** Returns the same object until the set changes. */
  get contents(): SetContents {
    const known = this.#isWritten ? undefined : this.elements.known;
    return (this.#contents ??= {
      ...this.#shape,
      elements: known && [...known],
      verdicts: known
        ? []
        : [...new Set([...this.elements.verdicts, ...(this.elements.known?.values() ?? [])])]
            .filter(Boolean)
            .sort(),
    });
  }

  /**
   * Records whether a rule adds to the set, which it may even if the set is not dynamic.
   * Returns true on a change.
   */
  setWritten(isWritten: boolean): boolean {
    if (this.isDynamic || isWritten === this.#isWritten) return false;
    this.#isWritten = isWritten;
    this.#contents = undefined;
    return true;
  }

  /** Returns true if the contents changed. */
  update(element: AttributeList, isAdded: boolean): boolean {
    if (!isAdded && !this.elements.known && !this.isDynamic) this.mayHaveShrunk = true;
    const changed = isAdded ? this.elements.add(element) : this.elements.remove(element);
    if (!changed || (this.#isWritten && !this.isVerdictMap)) return false;
    this.#contents = undefined;
    return true;
  }

  /** Takes the elements of a dump. Returns true if the contents may have changed. */
  replace(elements: Elements): boolean {
    if (!elements.known && !this.elements.known) {
      // Keep the known verdicts: those announced during the dump may be missing from it.
      if (!elements.verdicts.map((verdict) => this.elements.addVerdict(verdict)).includes(true)) return false;
    } else {
      for (const verdict of elements.known ? [] : (this.elements.known?.values() ?? []))
        elements.addVerdict(verdict);
      this.elements = elements;
    }
    this.#contents = undefined;
    return true;
  }
}
