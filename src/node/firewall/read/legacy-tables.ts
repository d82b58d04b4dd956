// Reads the tables of legacy iptables.
// The kernel announces no change to them, so they are polled and compared.
import { createHash } from 'node:crypto';
import { closeSync, existsSync, openSync, readSync } from 'node:fs';
import { addon } from '../../../native/addon.js';
import { FAMILIES, type Family } from '../../../support/address.js';
import { messageOf } from '../../../support/errors.js';
import type { Hook } from '../rules.js';
import { FamilyBit } from './builder.js';
import { isKubeProxyChain, SERVICE_CHAIN_PREFIXES, showsKubeProxy } from './kube-proxy.js';
import { decodeLegacyRule } from './legacy-rules.js';
import { pace } from './pace.js';
import { sameOrNew, StoredChain, summarize, type BackendSnapshot, type Table } from './snapshot.js';

/** The kernel copies a table out whole, so each read uses up to this much memory for some milliseconds. */
const MAX_TABLE_BYTES = 64 * 2 ** 20;

/**
 * How many entries isUnchanged() may copy out in all, at about a microsecond each. The kernel sums each
 * entry's counters over every CPU, so the limit is lower on a large machine.
 */
const maxCompared = (): number => Math.min(300, 9600 / addon().possibleCpus());

const TABLE_LISTS = { IPv4: '/proc/net/ip_tables_names', IPv6: '/proc/net/ip6_tables_names' };
const HOOKS = ['prerouting', 'input', 'forward', 'output', 'postrouting'] as const;
const PRIORITIES: Readonly<Record<string, number>> = { raw: -300, mangle: -150, filter: 0, security: 50 };
const HASHED_AT_ONCE = 64 * 2 ** 10;
const RECORD = { headerBytes: 5, rule: 6 };

function priorityOf(table: string, hook: Hook['name']): number {
  if (table !== 'nat') return PRIORITIES[table] ?? 0;
  return hook === 'prerouting' || hook === 'output' ? -100 : 100;
}

/** Lists the tables that exist. Asking the kernel for any other table would create it. */
class TableLists {
  /** The files stay open, since opening one costs several times as much as reading it. */
  readonly #files = new Map<Family, number>();
  readonly #buffer = Buffer.alloc(4096);
  #isClosed = false;

  names(family: Family): string[] {
    if (!this.#files.has(family)) {
      // The file exists only once the kernel's module is loaded.
      if (this.#isClosed || !existsSync(TABLE_LISTS[family])) return [];
      this.#files.set(family, openSync(TABLE_LISTS[family], 'r'));
    }
    try {
      const length = readSync(this.#files.get(family)!, this.#buffer, 0, this.#buffer.length, 0);
      return this.#buffer.toString('utf8', 0, length).split('\n').filter(Boolean).sort();
    } catch (error) {
      // The module may have been unloaded.
      this.#forget(family);
      throw error;
    }
  }

  close(): void {
    this.#isClosed = true;
    for (const family of this.#files.keys()) this.#forget(family);
  }

  #forget(family: Family): void {
    closeSync(this.#files.get(family)!);
    this.#files.delete(family);
  }
}

const endOfRecord = (records: Buffer, at: number): number =>
  at + RECORD.headerBytes + records.readUInt32LE(at + 1);

interface ChainRecords {
  readonly name: string;
  readonly hook: Hook['name'] | undefined;
  /** The records of its rules. The last is the policy, or the return that ends any other chain. */
  readonly rules: Buffer;
}

function* chainsIn(records: Buffer): Generator<ChainRecords> {
  for (let at = 0; at < records.length;) {
    const [hook, first] = [HOOKS[records.readUInt8(at)], endOfRecord(records, at)];
    const name = hook?.toUpperCase() ?? records.toString('utf8', at + RECORD.headerBytes, first);
    for (at = first; records[at] === RECORD.rule;) at = endOfRecord(records, at);
    yield { name, hook, rules: records.subarray(first, at) };
  }
}

async function digestOf(bytes: Buffer): Promise<string> {
  const hash = createHash('sha256');
  for (let at = 0; at < bytes.length; at += HASHED_AT_ONCE) {
    hash.update(bytes.subarray(at, at + HASHED_AT_ONCE));
    await pace();
  }
  return hash.digest('base64');
}

class LegacyTable {
  snapshot: Table | undefined;
  entries = 0;
  #digest = '';
  #outline = '';
  #chains = new Map<
    string,
    { readonly digest: string; readonly chain: StoredChain | undefined; readonly tracks: number }
  >();
  readonly #decode = (code: string) => decodeLegacyRule(code, this.family);
  readonly #backendAndFamily;

  constructor(
    readonly family: Family,
    readonly name: string,
  ) {
    this.#backendAndFamily = {
      backend: 'iptables-legacy',
      family: family === 'IPv4' ? 'ip' : 'ip6',
    } as const;
  }

  isUnchanged(isExact: boolean): boolean {
    const { family, name: table } = this;
    const digest = isExact ? this.#digest : '';
    return addon().isIptablesUnchanged({ family, table, outline: this.#outline, digest });
  }

  async read(onStale: () => void): Promise<Table> {
    const { family, name: table } = this;
    const request = {
      family,
      table,
      omit: SERVICE_CHAIN_PREFIXES,
      maxBytes: MAX_TABLE_BYTES,
      digest: this.#digest,
    };
    const { digest, outline, entries, records } = await addon().readIptables(request);
    if (!records) return this.snapshot!;

    const known = this.#chains;
    const chains: typeof known = new Map();
    const visible = new Map<string, StoredChain>();
    let [tracks, hasKubeProxy] = [0, false];
    for (const found of chainsIn(records)) {
      const digest = await digestOf(found.rules);
      let entry = known.get(found.name);
      if (entry?.digest !== digest) {
        const isHidden = isKubeProxyChain(table, found.name);
        if (!isHidden) onStale();
        const chain = await this.#build(found);
        entry = { digest, chain: isHidden ? undefined : chain, tracks: chain.tracks };
      }
      chains.set(found.name, entry);
      if (entry.chain) visible.set(found.name, entry.chain);
      tracks |= entry.tracks;
      hasKubeProxy ||= showsKubeProxy(table, found.name);
      await pace();
    }
    const natHooks = table === 'nat' ? FamilyBit[family] : 0;
    [this.#digest, this.#outline, this.entries, this.#chains] = [digest, outline, entries, chains];
    this.snapshot = sameOrNew(this.snapshot, {
      ...this.#backendAndFamily,
      name: table,
      chains: visible,
      tracks,
      natHooks,
      hasKubeProxy,
    });
    return this.snapshot;
  }

  async #build({ name, hook: hookName, rules }: ChainRecords): Promise<StoredChain> {
    const codeAt = (at: number): string =>
      rules.toString('latin1', at + RECORD.headerBytes, endOfRecord(rules, at));
    let last = 0;
    while (endOfRecord(rules, last) < rules.length) last = endOfRecord(rules, last);
    const hook: Hook | undefined = hookName && {
      name: hookName,
      priority: priorityOf(this.name, hookName),
      isNat: this.name === 'nat',
      policy: this.#decode(codeAt(last)).finish(0)[0]?.action.kind === 'accept' ? 'accept' : 'drop',
    };
    const chain = new StoredChain({ ...this.#backendAndFamily, table: this.name, name, hook }, this.#decode);
    for (let at = 0, id = 1; at < last; at = endOfRecord(rules, at), id++) {
      const code = codeAt(at);
      chain.add(id, code, summarize(this.#decode(code)));
      const pause = pace();
      if (pause) await pause;
    }
    return chain;
  }
}

export class LegacyTables {
  readonly #tables = new Map<string, LegacyTable>();
  readonly #lists = new TableLists();
  #maxCompared: number | undefined;

  /**
   * Whether the tables are as they were last read. The smallest are compared in full. In the others, this
   * misses a change that keeps the size, the number of entries, and the start and end of each built-in chain.
   */
  isUnchanged(): boolean {
    try {
      const tables = FAMILIES.flatMap((family) =>
        this.#lists.names(family).map((name) => this.#tables.get(`${family} ${name}`)),
      );
      if (tables.length !== this.#tables.size || !tables.every((table) => table !== undefined)) return false;
      let entriesLeft = (this.#maxCompared ??= maxCompared());
      return tables
        .sort((a, b) => a.entries - b.entries)
        .every((table) => table.isUnchanged((entriesLeft -= table.entries) >= 0));
    } catch {
      // The next read() reports the error.
      return false;
    }
  }

  close(): void {
    this.#lists.close();
  }

  /** Calls `onStale` as soon as it finds a chain that has changed. Never rejects. */
  async read(onStale: () => void): Promise<BackendSnapshot> {
    const tables: Table[] = [];
    const failures = new Set<string>();
    const fail = (error: unknown): void => {
      failures.add(`the iptables-legacy rules could not be read (${messageOf(error)})`);
    };
    for (const family of FAMILIES) {
      try {
        const names = this.#lists.names(family);
        for (const [key, table] of this.#tables) {
          if (table.family !== family || names.includes(table.name)) continue;
          onStale();
          this.#tables.delete(key);
        }
        for (const name of names) {
          const key = `${family} ${name}`;
          if (!this.#tables.has(key)) this.#tables.set(key, new LegacyTable(family, name));
          await this.#tables
            .get(key)!
            .read(onStale)
            .then((table) => tables.push(table), fail);
        }
      } catch (error) {
        fail(error);
      }
    }
    return { tables, failures: [...failures] };
  }
}
