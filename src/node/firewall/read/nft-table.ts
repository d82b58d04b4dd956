// The mutable copy of one nftables table and its chains, and the making of immutable snapshots from it.
import { OWN_TABLE, type Chain, type Hook } from '../rules.js';
import type { AttributeList } from './attributes.js';
import { FAMILY_BITS } from './builder.js';
import { isKubeProxyChain, showsKubeProxy } from './kube-proxy.js';
import { decodeNftRule, type RuleScope } from './nft-expressions.js';
import { RuleList, type ListedRule, type SetUse } from './nft-rule-list.js';
import type { NftSet, SetContents } from './nft-sets.js';
import { pace } from './pace.js';
import { sameOrNew, StoredChain, summarize, type Table } from './snapshot.js';

const CHAIN = { hook: 4, policy: 5, type: 7, flags: 10 };
const HOOK = { number: 1, priority: 2 };
const CHAIN_BINDING = 4;
const POLICY_DROP = 0;

const IP_HOOKS = ['prerouting', 'input', 'forward', 'output', 'postrouting', 'ingress'] as const;
const HOOK_NAMES: Readonly<Record<Chain['family'], readonly Hook['name'][]>> = {
  ip: IP_HOOKS,
  ip6: IP_HOOKS,
  inet: IP_HOOKS,
  netdev: ['ingress', 'egress'],
  bridge: ['ingress', 'ingress', 'egress', 'egress', 'egress'],
};

export function hookOf(family: Chain['family'], chain: AttributeList): Hook | undefined {
  const hook = chain.nested(CHAIN.hook);
  const number = hook.u32(HOOK.number);
  if (number === undefined) return undefined;
  return {
    name: HOOK_NAMES[family][number] ?? 'ingress',
    priority: (hook.u32(HOOK.priority) ?? 0) | 0,
    isNat: chain.text(CHAIN.type) === 'nat',
    policy: chain.u32(CHAIN.policy) === POLICY_DROP ? 'drop' : 'accept',
  };
}

export class NftChain {
  hook: Hook | undefined;
  rules = new RuleList();
  /** Undefined once the chain has changed. */
  snapshot: StoredChain | undefined;
  /** The sets that the snapshot was made with. */
  sets: readonly SetUse[] = [];
  /**
   * Only for a chain of kube-proxy's, whose rules are not stored. For each rule that keeps conntrack on, this
   * maps the handle to the families in which it does.
   */
  readonly tracking: Map<number, number> | undefined;
  /** The chain has no name of its own, and is deleted with the rule that jumps to it. */
  readonly isAnonymous: boolean;

  constructor(
    readonly table: NftTable,
    readonly name: string,
    readonly handle: number,
    chain: AttributeList,
  ) {
    this.hook = hookOf(table.family, chain);
    this.isAnonymous = Boolean((chain.u32(CHAIN.flags) ?? 0) & CHAIN_BINDING);
    this.tracking = isKubeProxyChain(table.name, name) ? new Map() : undefined;
  }

  /** Takes the rules of a dump. Nothing may change the chain until the promise has settled. */
  async install(rules: Iterable<readonly [handle: number, code: string]>): Promise<void> {
    this.rules = new RuleList();
    this.tracking?.clear();
    this.snapshot = undefined;
    this.table.isDirty = true;
    for (const [handle, code] of rules) {
      if (this.tracking) this.track(handle, code);
      else this.rules.add(handle, code, 'last');
      const pause = pace();
      if (pause) await pause;
    }
  }

  /** Records a rule of kube-proxy's in `tracking`, if it keeps conntrack on. */
  track(handle: number, code: string): void {
    const { tracks } = decodeNftRule(code, {
      family: this.table.family,
      isBelowIp: false,
      set: () => undefined,
    });
    if (tracks === 0) return;
    this.tracking?.set(handle, tracks);
    this.table.isDirty = true;
  }
}

export class NftTable {
  isDormant = false;
  /** The table belongs to a process, and is deleted without a notification when that process exits. */
  isOwned = false;
  /** Something has changed since the last snapshot. */
  isDirty = true;
  lastChainHandle = 0;
  readonly chains = new Map<string, NftChain>();
  readonly chainHandles = new Set<number>();
  readonly sets = new Map<string, NftSet>();
  /** The sets on whose elements the last snapshot depends. */
  setsInUse = new Set<string>();
  #snapshot: Table | undefined;

  constructor(
    readonly familyNumber: number,
    readonly family: Chain['family'],
    readonly name: string,
    readonly handle: number,
  ) {}

  get isOwn(): boolean {
    return this.family === 'inet' && this.name === OWN_TABLE;
  }

  removeChain(chain: NftChain): void {
    this.chains.delete(chain.name);
    this.chainHandles.delete(chain.handle);
  }

  /** Nothing may change the table until the promise has settled. */
  async snapshot(): Promise<Table> {
    if (this.#snapshot && !this.isDirty) return this.#snapshot;
    do await this.#snapshotChains();
    while (this.#dropOrphans() || this.#noteSetUses());

    const chains = new Map<string, StoredChain>();
    let [tracks, natHooks, hasKubeProxy] = [0, 0, false];
    for (const { name, hook, snapshot, tracking } of this.chains.values()) {
      if (snapshot && !this.isDormant) chains.set(name, snapshot);
      // The rules of a dormant table still hold conntrack, but its chains are on no hook.
      tracks |= snapshot?.tracks ?? 0;
      for (const families of tracking?.values() ?? []) tracks |= families;
      if (hook?.isNat && !this.isDormant) natHooks |= FAMILY_BITS[this.family];
      hasKubeProxy ||= !this.isDormant && showsKubeProxy(this.name, name);
    }
    this.isDirty = false;
    const { family, name } = this;
    this.#snapshot = sameOrNew(this.#snapshot, {
      backend: 'nftables',
      family,
      name,
      chains,
      tracks,
      natHooks,
      hasKubeProxy,
    });
    return this.#snapshot;
  }

  #isOutdated = ({ name, use, contents }: SetUse): boolean =>
    use === 'read' && this.sets.get(name)?.contents !== contents;

  async #snapshotChains(): Promise<void> {
    for (const chain of this.chains.values()) {
      if (chain.tracking || (chain.snapshot && !chain.sets.some(this.#isOutdated))) continue;
      await this.#snapshotChain(chain);
    }
  }

  async #snapshotChain(chain: NftChain): Promise<void> {
    const { family } = this;
    const { name, hook } = chain;
    const isBelowIp = family === 'bridge' || family === 'netdev' || hook?.name === 'ingress';
    const uses = new Map<string, SetUse>();
    const snapshot = new StoredChain(
      { backend: 'nftables', family, table: this.name, name, hook },
      decoderFor(family, isBelowIp, uses),
    );
    for (const rule of chain.rules) {
      if (!rule.summary || rule.sets?.some(this.#isOutdated)) this.#summarize(rule, isBelowIp);
      snapshot.add(rule.handle, rule.code!, rule.summary!);
      if (rule.sets) for (const each of rule.sets) uses.set(`${each.use} ${each.name}`, each);
      const pause = pace();
      if (pause) await pause;
    }
    chain.snapshot = snapshot;
    chain.sets = [...uses.values()];
  }

  #summarize(rule: ListedRule, isBelowIp: boolean): void {
    const sets: SetUse[] = [];
    const set: RuleScope['set'] = (name, use) => {
      const contents = this.sets.get(name)?.contents;
      sets.push({ name, use, contents });
      return contents;
    };
    rule.summary = summarize(decodeNftRule(rule.code!, { family: this.family, isBelowIp, set }));
    rule.sets = sets.length > 0 ? sets.slice() : undefined;
  }

  /** The kernel does not always announce that an anonymous chain is gone. Returns true if any chain was removed. */
  #dropOrphans(): boolean {
    const orphans = new Map<string, NftChain>();
    for (const chain of this.chains.values()) if (chain.isAnonymous) orphans.set(chain.name, chain);
    if (orphans.size === 0) return false;
    for (const { snapshot } of this.chains.values())
      for (const target of snapshot?.targets ?? []) orphans.delete(target);
    for (const chain of orphans.values()) this.removeChain(chain);
    return orphans.size > 0;
  }

  /** Records which sets the rules read and write. Returns true if that changed what is known of a set. */
  #noteSetUses(): boolean {
    const names = { read: new Set<string>(), write: new Set<string>() };
    for (const chain of this.chains.values()) for (const { name, use } of chain.sets) names[use].add(name);
    this.setsInUse = names.read;
    let changed = false;
    for (const set of this.sets.values()) changed = set.setWritten(names.write.has(set.name)) || changed;
    return changed;
  }
}

/** This is outside NftTable so that the closure keeps alive only the sets that the snapshot was made with. */
function decoderFor(family: Chain['family'], isBelowIp: boolean, uses: ReadonlyMap<string, SetUse>) {
  const set = (name: string, use: SetUse['use']): SetContents | undefined =>
    uses.get(`${use} ${name}`)?.contents;
  return (code: string) => decodeNftRule(code, { family, isBelowIp, set });
}
