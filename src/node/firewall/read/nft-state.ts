// Holds the copy of the nftables tables, and applies the kernel's messages to it.
import type { Message } from '../../netlink/message.js';
import type { Chain } from '../rules.js';
import { AttributeList } from './attributes.js';
import { isServiceChain, KUBE_PROXY_TABLE } from './kube-proxy.js';
import { codeOfRule } from './nft-expressions.js';
import type { PartialChain } from './nft-partial-chain.js';
import type { ListedRule } from './nft-rule-list.js';
import { handleOfSet, NftSet } from './nft-sets.js';
import { hookOf, NftChain, NftTable } from './nft-table.js';

/** For each kind of object, the type of its NEW message. Adding GET or DELETE gives the other two types. */
export const Kind = {
  TABLE: 0x0a00,
  CHAIN: 0x0a03,
  RULE: 0x0a06,
  SET: 0x0a09,
  ELEMENTS: 0x0a0c,
  GENERATION: 0x0a0f,
} as const;
export const GET = 1;
const DELETE = 2;
/** `nft destroy` is announced under types of its own. */
const DESTROYED = new Map<number, number>([
  [0x0a1a, Kind.TABLE],
  [0x0a1b, Kind.CHAIN],
  [0x0a1c, Kind.RULE],
  [0x0a1d, Kind.SET],
  [0x0a1e, Kind.ELEMENTS],
]);

/** Every object's first attribute is the name of its table. */
export const TABLE = { name: 1, flags: 2, handle: 4 };
const TABLE_FLAG = { dormant: 1, owned: 2 };
const CHAIN = { handle: 2, name: 3, hook: 4 };
export const RULE = { chain: 2, handle: 3, position: 6 };
export const SET = { name: 2, elements: 3 };
const APPEND = 0x800;

const FAMILIES = new Map<number, Chain['family']>([
  [1, 'inet'],
  [2, 'ip'],
  [5, 'netdev'],
  [7, 'bridge'],
  [10, 'ip6'],
]);

/** The unit of a dump: one chain or one set. */
export type Part = NftChain | NftSet;

/** The state of a part's dump. */
export interface DumpProgress {
  readonly table: NftTable;
  /** For a set: a notification has changed it since the dump began. */
  isTouched?: boolean;
  /** For a chain whose dump has begun. */
  partial?: PartialChain | undefined;
}

export function changeOf({ type }: Message): { kind: number; isAdded: boolean } | undefined {
  const destroyed = DESTROYED.get(type);
  if (destroyed) return { kind: destroyed, isAdded: false };
  if (type < Kind.TABLE || type >= Kind.GENERATION) return undefined;
  const verb = (type - Kind.TABLE) % 3;
  return { kind: type - verb, isAdded: verb !== DELETE };
}

export interface StateListener {
  /** The last snapshot is about to be out of date. */
  onStale(): void;
  /** The messages cannot be followed, and everything must be read again. */
  onLost(): void;
}

export class NftState {
  readonly tables = new Map<string, NftTable>();
  /** The parts whose rules or elements are still to be dumped. */
  readonly unread = new Map<Part, DumpProgress>();
  readonly #listener: StateListener;
  readonly #grown = new Set<NftChain>();
  /** A deletion is put off until the next message, which may put the same rule back with its counters at zero. */
  #deletion: { readonly chain: NftChain; readonly rule: ListedRule } | undefined;

  constructor(listener: StateListener) {
    this.#listener = listener;
  }

  /** Adds a table, chain or set from a dump, and records that its rules or elements are still to be dumped. */
  load(message: Message): void {
    const part = this.apply(message);
    const table = this.#tableOf(message);
    const hasNothingToRead = part instanceof NftSet && part.isDynamic && !part.isVerdictMap;
    if (part && table && !hasNothingToRead) this.markUnread(table, part);
  }

  markUnread(table: NftTable, part: Part): void {
    if (!this.unread.has(part)) this.unread.set(part, { table });
  }

  /** Applies a notification. Returns any chain or set that it created. */
  apply(message: Message): Part | undefined {
    const change = changeOf(message);
    const family = FAMILIES.get(message.body[0]!);
    if (!change || !family) return undefined;
    const { kind, isAdded } = change;
    const attributes = AttributeList.of(message);
    if (kind !== Kind.RULE || !isAdded) this.#finishDeletion();
    if (kind === Kind.TABLE) return void this.#applyTable(message.body[0]!, family, attributes, isAdded);

    const table = this.#tableOf(message, attributes);
    if (!table) return void (isAdded && this.#listener.onLost());
    if (table.isOwn) return undefined;
    if (kind === Kind.CHAIN) return this.#applyChain(table, attributes, isAdded);
    if (kind === Kind.RULE) return void this.#applyRule(table, attributes, isAdded, message.flags);
    if (table.name === KUBE_PROXY_TABLE) return undefined;
    if (kind === Kind.SET) return this.#applySet(table, attributes, isAdded);
    return void this.#applyElements(table, attributes, isAdded);
  }

  endTransaction(): void {
    this.#finishDeletion();
    for (const chain of this.#grown) if (!chain.rules.isWhole) this.markUnread(chain.table, chain);
    this.#grown.clear();
    for (const { partial } of this.unread.values()) partial?.endTransaction();
  }

  removeTable(table: NftTable): void {
    for (const chain of table.chains.values()) this.#touch(chain);
    for (const [part, { table: its }] of this.unread) if (its === table) this.unread.delete(part);
    this.tables.delete(`${table.familyNumber} ${table.name}`);
  }

  #tableOf(message: Message, attributes = AttributeList.of(message)): NftTable | undefined {
    return this.tables.get(`${message.body[0]} ${attributes.text(TABLE.name)}`);
  }

  #touch(chain: NftChain): void {
    chain.snapshot = undefined;
    chain.table.isDirty = true;
    if (!chain.tracking && !chain.table.isDormant) this.#listener.onStale();
  }

  #applyTable(number: number, family: Chain['family'], attributes: AttributeList, isAdded: boolean): void {
    const name = attributes.text(TABLE.name);
    let table = this.tables.get(`${number} ${name}`);
    if (!isAdded) return table && this.removeTable(table);
    const handle = attributes.u64(TABLE.handle) ?? 0;
    if (table && table.handle !== handle) this.removeTable(table);
    if (table?.handle !== handle)
      this.tables.set(`${number} ${name}`, (table = new NftTable(number, family, name, handle)));

    const flags = attributes.u32(TABLE.flags) ?? 0;
    table.isOwned = Boolean(flags & TABLE_FLAG.owned);
    if (table.isDormant === Boolean(flags & TABLE_FLAG.dormant)) return;
    table.isDormant = !table.isDormant;
    table.isDirty = true;
    if ([...table.chains.values()].some((chain) => !chain.tracking)) this.#listener.onStale();
  }

  #applyChain(table: NftTable, attributes: AttributeList, isAdded: boolean): NftChain | undefined {
    const [name, handle] = [attributes.text(CHAIN.name), attributes.u64(CHAIN.handle) ?? 0];
    const known = table.chains.get(name);
    if (!isAdded) {
      // A message with a hook may remove only some of a netdev chain's devices. Only a dump can tell.
      if (known && table.family === 'netdev' && attributes.has(CHAIN.hook))
        return void this.#listener.onLost();
      if (!known) return undefined;
      this.#touch(known);
      this.unread.delete(known);
      return void table.removeChain(known);
    }
    if (known?.handle === handle) {
      const policy = hookOf(table.family, attributes)?.policy;
      if (!known.hook || !policy || policy === known.hook.policy) return undefined;
      known.hook = { ...known.hook, policy };
      return void this.#touch(known);
    }
    // Handles only grow, so an old handle under a new name means that a chain was renamed. The stored rules
    // that jump to it still hold the old name, so everything must be read again.
    const isIgnored = isServiceChain(table.name, name);
    if (known || (isIgnored ? table.chainHandles.has(handle) : handle <= table.lastChainHandle))
      return void this.#listener.onLost();
    table.lastChainHandle = Math.max(table.lastChainHandle, handle);
    if (isIgnored) return undefined;
    const chain = new NftChain(table, name, handle, attributes);
    table.chains.set(name, chain);
    table.chainHandles.add(handle);
    this.#touch(chain);
    return chain;
  }

  #applyRule(table: NftTable, attributes: AttributeList, isAdded: boolean, flags: number): void {
    const [name, handle] = [attributes.text(RULE.chain), attributes.u64(RULE.handle) ?? 0];
    const chain = table.chains.get(name);
    if (this.#deletion?.chain === chain && this.#deletion?.rule.handle === handle)
      return this.#replace(codeOfRule(attributes));
    this.#finishDeletion();
    if (!chain) return void (isAdded && !isServiceChain(table.name, name) && this.#listener.onLost());

    // The kernel gives no position for a chain's first rule or its last.
    const position = attributes.u64(RULE.position) ?? (flags & APPEND ? 'last' : 'first');
    const unread = this.unread.get(chain);
    if (unread) {
      if (!isAdded) unread.partial?.remove(handle);
      else if (unread.partial?.add(handle, codeOfRule(attributes), position) === false)
        unread.partial = undefined;
    } else if (chain.tracking) {
      if (isAdded) chain.track(handle, codeOfRule(attributes));
      else if (chain.tracking.delete(handle)) table.isDirty = true;
    } else if (isAdded) {
      this.#touch(chain);
      if (!chain.rules.add(handle, codeOfRule(attributes), position)) this.markUnread(table, chain);
      if (!chain.rules.isWhole) this.#grown.add(chain);
    } else {
      const rule = chain.rules.get(handle);
      if (rule) this.#deletion = { chain, rule };
      else {
        this.#touch(chain);
        this.markUnread(table, chain);
      }
    }
  }

  #replace(code: string): void {
    const { chain, rule } = this.#deletion!;
    this.#deletion = undefined;
    // This is how iptables-nft zeroes a counter.
    if (rule.code === code) return;
    rule.code = code;
    rule.summary = undefined;
    this.#touch(chain);
  }

  #finishDeletion(): void {
    if (!this.#deletion) return;
    const { chain, rule } = this.#deletion;
    this.#deletion = undefined;
    chain.rules.remove(rule);
    this.#touch(chain);
  }

  #applySet(table: NftTable, attributes: AttributeList, isAdded: boolean): NftSet | undefined {
    const name = attributes.text(SET.name);
    const known = table.sets.get(name);
    if (isAdded && known?.handle === handleOfSet(attributes)) return undefined;
    if (known) this.unread.delete(known);
    this.#touchSet(table, name);
    if (!isAdded) return void table.sets.delete(name);
    const set = new NftSet(name, attributes);
    table.sets.set(name, set);
    return set;
  }

  #applyElements(table: NftTable, attributes: AttributeList, isAdded: boolean): void {
    const set = table.sets.get(attributes.text(SET.name));
    if (!set) return void (isAdded && this.#listener.onLost());
    const unread = this.unread.get(set);
    if (unread) unread.isTouched = true;
    for (const element of attributes.nested(SET.elements).items()) {
      if (set.update(element, isAdded)) this.#touchSet(table, set.name);
    }
  }

  #touchSet(table: NftTable, name: string): void {
    if (!table.setsInUse.has(name)) return;
    table.isDirty = true;
    if (!table.isDormant) this.#listener.onStale();
  }
}
