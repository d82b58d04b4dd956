// Combines nftables, legacy iptables and the ipsets into one Ruleset, and reports when it changes.
import { isDeepStrictEqual } from 'node:util';
import { FAMILIES } from '../../../support/address.js';
import { codeOf, messageOf } from '../../../support/errors.js';
import type { Logger } from '../../../support/log.js';
import type { Ranges } from '../ranges.js';
import { OWN_TABLE, type Chain, type Ruleset } from '../rules.js';
import { FamilyBit } from './builder.js';
import { readAddressSets, readIpsets } from './ipset.js';
import { LegacyTables } from './legacy-tables.js';
import { NftMirror } from './nft-mirror.js';
import type { BackendSnapshot, Table } from './snapshot.js';

const POLL_MS = 500;
/** How long a start waits for rules that change faster than they can be read. */
const START_TIMEOUT_MS = 20_000;
const NOTHING: BackendSnapshot = { tables: [], failures: [] };

const labelOf = (backend: string, family: string, table: string): string => `${backend} ${family} ${table}`;

/** All that a Ruleset is made of. */
interface Contents {
  /** The tables that have chains, by label. */
  readonly tables: ReadonlyMap<string, Table>;
  readonly ipsets: ReadonlyMap<number, Ranges>;
  readonly addressSets: ReadonlySet<number>;
  readonly properties: Pick<Ruleset, 'translates' | 'hasOwnTable' | 'kubeProxyTables' | 'failures'>;
}

function contentsOf(
  snapshots: readonly BackendSnapshot[],
  ipsets: Contents['ipsets'] = new Map(),
  addressSets: Contents['addressSets'] = new Set(),
): Contents {
  const tables = snapshots.flatMap((snapshot) => snapshot.tables);
  const labelled = tables
    .map((table) => [labelOf(table.backend, table.family, table.name), table] as const)
    .sort(([a], [b]) => (a < b ? -1 : 1));
  const anyHas = (property: 'tracks' | 'natHooks', bit: number): boolean =>
    tables.some((table) => table[property] & bit);
  return {
    tables: new Map(labelled.filter(([, table]) => table.chains.size > 0)),
    ipsets,
    addressSets,
    properties: {
      translates: FAMILIES.filter(
        (family) => anyHas('tracks', FamilyBit[family]) && anyHas('natHooks', FamilyBit[family]),
      ),
      hasOwnTable: tables.some(({ family, name }) => family === 'inet' && name === OWN_TABLE),
      kubeProxyTables: labelled.filter(([, table]) => table.hasKubeProxy).map(([label]) => label),
      failures: snapshots.flatMap((snapshot) => snapshot.failures),
    },
  };
}

function haveSameChains(a: Table, b: Table | undefined): boolean {
  return (
    a === b ||
    (a.chains.size === b?.chains.size &&
      [...a.chains.values()].every((chain) => b.chains.get(chain.name) === chain))
  );
}

function haveSameRanges(a: Ranges, b: Ranges | undefined): boolean {
  return (
    a.length === b?.length &&
    a.every(([first, last], index) => first === b[index]![0] && last === b[index]![1])
  );
}

function areAlike(a: Contents, b: Contents): boolean {
  return (
    isDeepStrictEqual(a.properties, b.properties) &&
    a.tables.size === b.tables.size &&
    a.ipsets.size === b.ipsets.size &&
    [...a.tables].every(([label, table]) => haveSameChains(table, b.tables.get(label))) &&
    [...a.ipsets].every(([index, members]) => haveSameRanges(members, b.ipsets.get(index)))
  );
}

function rulesetOf({ tables, ipsets, addressSets, properties }: Contents): Ruleset {
  const baseChains: Chain[] = [];
  for (const { chains } of tables.values())
    for (const chain of chains.values()) if (chain.hook) baseChains.push(chain);
  return {
    ...properties,
    baseChains,
    find: ({ backend, family, table }, name) => tables.get(labelOf(backend, family, table))?.chains.get(name),
    ipset: (index) => ipsets.get(index),
    isAddressSet: (index) => addressSets.has(index),
  };
}

function ipsetsOfNatTables(snapshots: readonly BackendSnapshot[]): Set<number> {
  const tables = snapshots.flatMap((snapshot) => snapshot.tables).filter((table) => table.natHooks);
  return new Set(tables.flatMap((table) => [...table.chains.values()].flatMap((chain) => chain.ipsets)));
}

function usesIpsets({ tables }: BackendSnapshot): boolean {
  return tables.some(({ chains }) => [...chains.values()].some(({ ipsets }) => ipsets.length > 0));
}

export interface WatcherOptions {
  readonly log: Pick<Logger, 'debug' | 'warn'>;
  /** The rules have changed, and `current` is out of date until the next onChange. */
  onStale(): void;
  onChange(): void;
}

export class RuleWatcher {
  readonly #options: WatcherOptions;
  readonly #legacyTables = new LegacyTables();
  #mirror: NftMirror | undefined;
  /** Each is undefined while it is known to be out of date. */
  #nftables: BackendSnapshot | undefined;
  #legacy: BackendSnapshot | undefined;
  #contents = contentsOf([]);
  #current = rulesetOf(this.#contents);
  #isCurrent = false;
  #joining: Promise<void> = Promise.resolve();
  /** Undefined during a poll. */
  #timer: NodeJS.Timeout | undefined;
  #isPollDue = false;
  #onFirstRuleset: (() => void) | undefined;
  #isStarted = false;
  #isClosed = false;

  private constructor(options: WatcherOptions) {
    this.#options = options;
  }

  /**
   * Resolves once the rules have been read. If that takes over 20 s, it resolves with a failure in `current`,
   * and `isCurrent` is false.
   */
  static async start(options: WatcherOptions): Promise<RuleWatcher> {
    const watcher = new RuleWatcher(options);
    const isRead = await new Promise<boolean>((resolve) => {
      const timer = setTimeout(resolve, START_TIMEOUT_MS, false);
      watcher.#onFirstRuleset = () => {
        clearTimeout(timer);
        resolve(true);
      };
      void watcher.#poll();
    });
    if (!isRead) {
      const failures = ['the rules could not be read (they change faster than they can be listed)'];
      watcher.#current = rulesetOf(contentsOf([{ tables: [], failures }]));
    }
    watcher.#isStarted = true;
    return watcher;
  }

  get current(): Ruleset {
    return this.#current;
  }

  get isCurrent(): boolean {
    return this.#isCurrent;
  }

  /**
   * Whether `current` is complete and holds the rules as they are at this moment, as far as
   * LegacyTables.isUnchanged can tell. A change that this finds is read at once.
   */
  verify(): boolean {
    if (this.#isClosed || !this.#isCurrent || this.#current.failures.length > 0) return false;
    if (this.#legacyTables.isUnchanged()) return !this.#mirror?.isBehind;
    // Only a poll can tell whether the change matters.
    // A poll that is under way may have missed it, so another follows.
    if (this.#timer) void this.#poll();
    else this.#isPollDue = true;
    return false;
  }

  close(): void {
    this.#isClosed = true;
    clearTimeout(this.#timer);
    this.#mirror?.close();
    this.#legacyTables.close();
  }

  #markStale(): void {
    if (!this.#isCurrent) return;
    this.#isCurrent = false;
    if (this.#isStarted && !this.#isClosed) this.#options.onStale();
  }

  #openMirror(): void {
    const onStale = (): void => {
      this.#nftables = undefined;
      this.#markStale();
    };
    const onEnd = (error?: unknown): void => {
      this.#mirror = undefined;
      if (error === undefined) {
        this.#options.log.debug('lost track of the nftables rules; reading them again');
        onStale();
        if (!this.#isClosed) this.#openMirror();
        return;
      }
      // With these codes the kernel has no nftables, or no netfilter sockets at all. The next poll tries again.
      const isAbsent = ['EINVAL', 'EPROTONOSUPPORT'].includes(codeOf(error) ?? '') && !hasRead;
      const failures = [`the nftables rules could not be read (${messageOf(error)})`];
      this.#nftables = isAbsent ? NOTHING : { tables: [], failures };
      void this.#join(false);
    };
    let hasRead = false;
    const onSnapshot = (tables: readonly Table[]): Promise<void> => {
      hasRead = true;
      this.#nftables = { tables, failures: [] };
      return this.#join(false);
    };
    try {
      this.#mirror = new NftMirror({ onStale, onSnapshot, onEnd });
    } catch (error) {
      onEnd(error);
    }
  }

  async #poll(): Promise<void> {
    const started = performance.now();
    clearTimeout(this.#timer);
    this.#timer = undefined;
    if (this.#mirror) this.#mirror.poll();
    else this.#openMirror();
    this.#legacy = await this.#legacyTables.read(() => {
      this.#legacy = undefined;
      this.#markStale();
    });
    await this.#join(true);
    if (this.#isClosed) return;
    const wait = this.#isPollDue ? 0 : Math.max(POLL_MS - (performance.now() - started), POLL_MS / 5);
    this.#isPollDue = false;
    this.#timer = setTimeout(() => void this.#poll(), wait).unref();
  }

  /** Makes a new Ruleset if every backend is up to date, and something differs. */
  #join(mustReadIpsets: boolean): Promise<void> {
    return (this.#joining = this.#joining.then(async () => {
      const [nftables, legacy] = [this.#nftables, this.#legacy];
      if (!nftables || !legacy || this.#isClosed) return;
      // A new rule may use a new set under an old index.
      const ipsets =
        mustReadIpsets || !this.#isCurrent
          ? await readIpsets(ipsetsOfNatTables([nftables, legacy]))
          : this.#contents.ipsets;
      // While a rule uses a set, the set can be swapped only for one of the same kind,
      // so only a rule change needs this.
      const addressSets =
        !this.#isCurrent && [nftables, legacy].some(usesIpsets)
          ? await readAddressSets()
          : this.#contents.addressSets;
      // A backend that has changed meanwhile will cause another call.
      if (this.#nftables !== nftables || this.#legacy !== legacy) return;
      this.#show(contentsOf([nftables, legacy], ipsets, addressSets));
    }));
  }

  #show(contents: Contents): void {
    if (this.#isCurrent && areAlike(contents, this.#contents)) return;
    this.#markStale();
    for (const failure of contents.properties.failures) {
      if (!this.#contents.properties.failures.includes(failure)) this.#options.log.warn(failure);
    }
    this.#contents = contents;
    this.#current = rulesetOf(contents);
    this.#isCurrent = true;
    this.#onFirstRuleset?.();
    if (this.#isStarted && !this.#isClosed) this.#options.onChange();
  }
}

/** Reads one consistent Ruleset. Never rejects: what could not be read is in `failures`. */
export async function readRuleset(): Promise<Ruleset> {
  const ignore = (): void => {};
  const watcher = await RuleWatcher.start({
    log: { debug: ignore, warn: ignore },
    onStale: ignore,
    onChange: ignore,
  });
  watcher.close();
  return watcher.current;
}
