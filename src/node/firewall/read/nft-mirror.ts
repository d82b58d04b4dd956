// Keeps a copy of nftables: one socket follows the notifications, while another dumps what is not known yet.
// Each chain and set is dumped separately, so a commit invalidates only the dumps of what it touches. A chain
// that is created after the start needs no dump at all.
import { Channel } from '../../netlink/channel.js';
import { attribute, NETLINK_NETFILTER, type Message } from '../../netlink/message.js';
import { AttributeList, headerFor } from './attributes.js';
import { Dumper } from './dumper.js';
import { codeOfRule } from './nft-expressions.js';
import { PartialChain } from './nft-partial-chain.js';
import { Elements, NftSet } from './nft-sets.js';
import { changeOf, GET, Kind, NftState, RULE, SET, TABLE, type DumpProgress } from './nft-state.js';
import type { NftChain } from './nft-table.js';
import { pace } from './pace.js';
import type { Table } from './snapshot.js';

const NFNLGRP_NFTABLES = 7;
const GENERATION_ID = 1;
const EVERY_FAMILY = headerFor(0);
/** More than the kernel dumps ahead of a Dumper: 128 KiB, at 64 bytes or more for a rule. */
const RULES_PER_CHECKPOINT = 2048;

/**
 * The kernel builds all of a transaction's notifications before it delivers any, so a large buffer only keeps
 * that memory a little longer. Replacing 50,000 rules takes some 60 MB.
 * The kernel doubles the size given here.
 */
const BUFFER_BYTES = 96 * 2 ** 20;

export interface MirrorListener {
  /** The last snapshot is out of date. A call of onSnapshot or onEnd will follow. */
  onStale(): void;
  /** The mirror applies no further commit until the promise has settled. The tables may be the same as before. */
  onSnapshot(tables: readonly Table[]): Promise<void>;
  /** The mirror has closed. If there is no error, it lost track of the rules, and a new mirror can be started. */
  onEnd(error?: unknown): void;
}

const generationOf = (message: Message): number => AttributeList.of(message).u32(GENERATION_ID) ?? 0;

export class NftMirror {
  readonly #listener: MirrorListener;
  readonly #events: Channel;
  readonly #dumper = new Dumper();
  /** A second socket, for requests in the middle of a dump. */
  readonly #queryDumper = new Dumper();
  /** Undefined until the tables, chains and sets have been listed. */
  #state: NftState | undefined;
  #isListTouched = false;
  /** The generation of the last commit whose notifications have all been applied. */
  #generation: number | undefined;
  #onGeneration: (() => void) | undefined;
  #isInTransaction = false;
  #isDumping = false;
  #mustCheckOwners = false;
  #publishing: Promise<void> | undefined;
  #isClosed = false;

  constructor(listener: MirrorListener) {
    this.#listener = listener;
    this.#events = new Channel(NETLINK_NETFILTER, {
      groups: [NFNLGRP_NFTABLES],
      bufferBytes: BUFFER_BYTES,
      onMessage: (message) => this.#receive(message),
      onLoss: () => this.#end(),
    });
    this.#advance();
  }

  /** Whether there may be a commit that the listener has not been told of. */
  get isBehind(): boolean {
    return this.#isInTransaction || this.#events.isBehind;
  }

  /** Checks for the changes that the kernel does not announce. */
  poll(): void {
    const state = this.#state;
    if (!state || this.#publishing) return;
    for (const table of state.tables.values()) {
      this.#mustCheckOwners ||= table.isOwned;
      for (const set of table.sets.values()) if (set.mayHaveShrunk) state.markUnread(table, set);
    }
    if (this.#mustCheckOwners || state.unread.size > 0) this.#advance();
  }

  close(): void {
    this.#isClosed = true;
    this.#events.close();
    this.#dumper.close();
    this.#queryDumper.close();
    this.#onGeneration?.();
  }

  #end(error?: unknown): void {
    if (this.#isClosed) return;
    this.close();
    this.#listener.onEnd(error);
  }

  #receive(message: Message): void {
    const kind = changeOf(message)?.kind;
    if (kind !== undefined) {
      this.#isInTransaction = true;
      this.#isListTouched ||= kind !== Kind.RULE && kind !== Kind.ELEMENTS;
      this.#state?.apply(message);
    } else if (message.type === Kind.GENERATION) {
      this.#isInTransaction = false;
      this.#state?.endTransaction();
      this.#generation = generationOf(message);
      this.#onGeneration?.();
      this.#advance();
    }
    this.#events.holdUntil(pace());
  }

  /** Dumps what is unread, or else makes a snapshot. */
  #advance(): void {
    if (this.#isClosed || this.#isDumping || this.#publishing) return;
    const fail = (error: unknown): void => this.#end(error);
    if (!this.#state || this.#state.unread.size > 0 || this.#mustCheckOwners) {
      this.#isDumping = true;
      this.#dumpUnread().then(() => {
        this.#isDumping = false;
        this.#advance();
      }, fail);
    } else if (!this.#isInTransaction) {
      this.#publishing = this.#publish(this.#state)
        .catch(fail)
        .finally(() => (this.#publishing = undefined));
      this.#events.holdUntil(this.#publishing);
    }
  }

  async #publish(state: NftState): Promise<void> {
    const tables: Table[] = [];
    for (const table of state.tables.values()) tables.push(await table.snapshot());
    if (!this.#isClosed) await this.#listener.onSnapshot(tables);
  }

  async #dumpUnread(): Promise<void> {
    const state = this.#state;
    if (!state) return this.#list();
    if (this.#mustCheckOwners) await this.#checkOwners(state);
    for (const [part, progress] of [...state.unread]) {
      if (!state.unread.has(part)) continue;
      if (part instanceof NftSet) await this.#dumpSet(part, progress);
      else await this.#dumpChain(part, progress);
    }
  }

  /** Waits for the notifications of every commit that an earlier dump can have seen. */
  async #catchUp(): Promise<void> {
    const latest = generationOf(await this.#queryDumper.get(Kind.GENERATION + GET, EVERY_FAMILY));
    this.#generation ??= latest;
    while ((((latest - this.#generation) | 0) > 0 || this.#isInTransaction) && !this.#isClosed) {
      await new Promise<void>((resolve) => (this.#onGeneration = resolve));
    }
  }

  async #list(): Promise<void> {
    await this.#catchUp();
    let [isLive, isSound] = [false, true];
    const state = new NftState({
      onStale: () => isLive && this.#listener.onStale(),
      onLost: () => (isLive ? this.#end() : (isSound = false)),
    });
    this.#isListTouched = false;
    for (const kind of [Kind.TABLE, Kind.CHAIN, Kind.SET]) {
      await this.#dumper.dump(kind + GET, [EVERY_FAMILY], (message) => {
        state.load(message);
        return !this.#isListTouched;
      });
    }
    await this.#catchUp();
    if (this.#isListTouched || !isSound) return;
    isLive = true;
    this.#state = state;
  }

  async #dumpChain(chain: NftChain, progress: DumpProgress): Promise<void> {
    const { table } = chain;
    const partial = (progress.partial ??= new PartialChain());
    const request = [
      headerFor(table.familyNumber),
      attribute(TABLE.name, table.name),
      attribute(RULE.chain, chain.name),
    ];
    /** True if there is more to dump. */
    const checkpoint = async (hasEnded: boolean): Promise<boolean> => {
      await this.#catchUp();
      if (this.#state?.unread.get(chain)?.partial !== partial) return false;
      partial.checkpoint(hasEnded);
      if (!partial.isWhole) return true;
      this.#state.unread.delete(chain);
      const installing = chain.install(partial.rules());
      this.#events.holdUntil(installing);
      await installing;
      return false;
    };
    partial.startDump();
    await this.#dumper.dump(Kind.RULE + GET, request, (message) => {
      const rule = AttributeList.of(message);
      partial.noteDumped(rule.u64(RULE.handle) ?? 0, rule.u64(RULE.position), () => codeOfRule(rule));
      return partial.uncheckedCount < RULES_PER_CHECKPOINT || checkpoint(false);
    });
    await checkpoint(true);
  }

  async #dumpSet(set: NftSet, progress: DumpProgress): Promise<void> {
    const { table } = progress;
    progress.isTouched = false;
    const elements = new Elements(!set.isDynamic);
    const request = [
      headerFor(table.familyNumber),
      attribute(TABLE.name, table.name),
      attribute(SET.name, set.name),
    ];
    set.mayHaveShrunk = false;
    await this.#dumper.dump(Kind.ELEMENTS + GET, request, (message) => {
      for (const element of AttributeList.of(message).nested(SET.elements).items()) elements.add(element);
      return elements.known !== undefined || set.isVerdictMap;
    });
    await this.#catchUp();
    // It is always safe to treat a set as too large to keep, whatever has happened to it since the dump.
    if (progress.isTouched && (elements.known || set.isVerdictMap)) return;
    if (set.replace(elements)) table.isDirty = true;
    if (progress.isTouched) set.mayHaveShrunk = true;
    this.#state?.unread.delete(set);
  }

  async #checkOwners(state: NftState): Promise<void> {
    this.#mustCheckOwners = false;
    const missing = new Map(
      [...state.tables.values()].filter((table) => table.isOwned).map((table) => [table.handle, table]),
    );
    await this.#dumper.dump(
      Kind.TABLE + GET,
      [EVERY_FAMILY],
      (message) => void missing.delete(AttributeList.of(message).u64(TABLE.handle) ?? 0),
    );
    await this.#catchUp();
    const tables = [...state.tables.values()];
    if ([...missing.values()].some((table) => tables.includes(table))) this.#end();
  }
}
