// The immutable chains and tables that the readers of nftables and legacy iptables hand to the watcher.
import { traitsOf, type Chain, type Rule } from '../rules.js';
import type { RuleBuilder } from './builder.js';

const NONE: readonly never[] = [];
const NO_TARGETS: ReadonlySet<string> = new Set();

/** What must be known of a rule without decoding it again. */
export interface Summary {
  readonly traits: number;
  readonly markBits: number;
  /** The families in which the rule keeps conntrack on. */
  readonly tracks: number;
  readonly targets: readonly string[];
  readonly ipsets: readonly number[];
}

/** Most rules name no chain or ipset, and share a few summaries. */
const plainSummaries = new Map<number, Summary>();

export function summarize(builder: RuleBuilder): Summary {
  let [traits, markBits] = [0, 0];
  const targets: string[] = [];
  for (const rule of builder.finish(0)) {
    traits |= traitsOf(rule);
    if (rule.action.kind === 'mark') markBits = (markBits | rule.action.bits) >>> 0;
    if ('chain' in rule.action) targets.push(rule.action.chain);
  }
  const { tracks, ipsets } = builder;
  // slice() makes a copy with no spare capacity, which saves memory.
  const exact = <T>(list: readonly T[]): readonly T[] => (list.length > 0 ? list.slice() : NONE);
  const summary = { traits, markBits, tracks, targets: exact(targets), ipsets: exact(ipsets) };
  if (markBits || targets.length > 0 || ipsets.length > 0) return summary;
  const key = (traits << 2) | tracks;
  if (!plainSummaries.has(key)) plainSummaries.set(key, summary);
  return plainSummaries.get(key)!;
}

export type ChainIdentity = Pick<Chain, 'backend' | 'family' | 'table' | 'name' | 'hook'>;

/** A chain that stores its rules undecoded. It is filled by add(), and never changes once it is in a Table. */
export class StoredChain implements Chain {
  readonly backend: Chain['backend'];
  readonly family: Chain['family'];
  readonly table: string;
  readonly name: string;
  readonly hook: Chain['hook'];
  traits = 0;
  markBits = 0;
  tracks = 0;
  ipsets: readonly number[] = NONE;
  #targets: Set<string> | undefined;
  /** The id, traits, code and position of each rule in turn. */
  readonly #rules: (number | string)[] = [];
  #length = 0;
  readonly #decode: (code: string) => RuleBuilder;

  constructor(identity: ChainIdentity, decode: (code: string) => RuleBuilder) {
    ({
      backend: this.backend,
      family: this.family,
      table: this.table,
      name: this.name,
      hook: this.hook,
    } = identity);
    this.#decode = decode;
  }

  get targets(): ReadonlySet<string> {
    return this.#targets ?? NO_TARGETS;
  }

  add(id: number, code: string, summary: Summary): void {
    this.tracks |= summary.tracks;
    this.#length++;
    if (summary.traits === 0) return;
    this.#rules.push(id, summary.traits, code, this.#length);
    this.traits |= summary.traits;
    this.markBits = (this.markBits | summary.markBits) >>> 0;
    for (const target of summary.targets) (this.#targets ??= new Set()).add(target);
    for (const index of summary.ipsets)
      if (!this.ipsets.includes(index)) this.ipsets = [...this.ipsets, index];
  }

  count(traits: number): number {
    let count = 0;
    for (let at = 1; at < this.#rules.length; at += 4) if ((this.#rules[at] as number) & traits) count++;
    return count;
  }

  positionOf(id: number): number {
    const at = this.#rules.findIndex((value, index) => index % 4 === 0 && value === id);
    return this.#rules[at + 3] as number;
  }

  *rules(traits: number): Iterable<Rule> {
    const stored = this.#rules;
    for (let at = 0; at < stored.length; at += 4) {
      if (!((stored[at + 1] as number) & traits)) continue;
      const rules = this.#decode(stored[at + 2] as string).finish(stored[at] as number);
      yield* rules.filter((rule) => traitsOf(rule) & traits);
    }
  }
}

export interface Table extends Pick<Chain, 'backend' | 'family'> {
  readonly name: string;
  /** Excludes kube-proxy's chains. A dormant table has none. */
  readonly chains: ReadonlyMap<string, StoredChain>;
  /** The families in which its rules keep conntrack on. */
  readonly tracks: number;
  /** The families in which its chains keep the NAT hooks on. */
  readonly natHooks: number;
  readonly hasKubeProxy: boolean;
}

/** All the tables of one netfilter backend: nftables or legacy iptables. */
export interface BackendSnapshot {
  readonly tables: readonly Table[];
  readonly failures: readonly string[];
}

/** Returns `previous` if the two are equal, so that an unchanged table stays the same object. */
export function sameOrNew(previous: Table | undefined, table: Table): Table {
  const isSame =
    previous?.tracks === table.tracks &&
    previous.natHooks === table.natHooks &&
    previous.hasKubeProxy === table.hasKubeProxy &&
    previous.chains.size === table.chains.size;
  if (!isSame) return table;
  for (const chain of table.chains.values()) if (previous.chains.get(chain.name) !== chain) return table;
  return previous;
}
