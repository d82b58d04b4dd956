// Writes a Service's changes to the maps, in an order in which no packet sees a half-written state.

import { FrontendClaims, isMarker, type Owner, type OwnedEntries } from '../compile/frontend-claims.js';
import { listKeysOf } from '../compile/port-lists.js';
import { byTable, idAt, NO_ENTRIES, TABLE_NAMES, TABLES, type Entries, type Table } from '../compile/rows.js';
import { outsideLimitOf } from '../compile/source-ranges.js';
import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { diffRows, diffSets, type Diff } from './diff.js';
import { dumpTables } from './dump.js';
import { frontend } from '../layout/layout.generated.js';
import { isResizable, RESIZABLE_NAMES, type Resizable } from './resizable-maps.js';
import type { MapResizer } from './resizer.js';
import { RowMap } from './row-map.js';

/**
 * A change writes new entries before it frees the old ones. Services may not grow into this share of a table,
 * which stays free for that.
 */
export const RESERVED_SHARE = 1 / 8;

const SUPPORTING_TABLES = TABLE_NAMES.filter((table) => table !== 'frontends');
const SERVICE_ID_AT = frontend.offsets.serviceId;

export const NOTHING: OwnedEntries = {
  owner: { service: { namespace: '', name: '', createdAt: 0 }, entries: () => NO_ENTRIES },
  entries: NO_ENTRIES,
};

export interface Shortage {
  readonly table: Table;
  /** How many entries must be free. */
  readonly needed: number;
}

export type WriteResult =
  | { readonly kind: 'applied' }
  | { readonly kind: 'full'; readonly shortage: Shortage }
  | { readonly kind: 'failed'; readonly error: unknown };

type Resizer = Pick<MapResizer, 'limit' | 'capacity' | 'grow' | 'shrink'>;

/** What an earlier agent wrote for a Service. */
class Adopted implements Owner {
  constructor(
    readonly service: Owner['service'],
    private readonly rows: Pick<Owner, 'entries'>,
  ) {}

  entries(): Entries {
    return this.rows.entries();
  }
}

function hasAffinity({ frontends }: Entries): boolean {
  return frontends.some((row) => !row.startsWith('\0\0\0\0', frontend.offsets.affinitySeconds));
}

export class ServiceTables {
  /** The limit of each table. A map stays smaller until it needs to grow. */
  readonly sizes: Readonly<Record<Table, number>>;
  /** The entries in use. A claim that lost its frontend counts too, so that it always fits when it takes over. */
  readonly used = byTable(() => 0);
  readonly claims = new FrontendClaims();
  readonly #tables: Record<Table, RowMap>;
  readonly #resizer: Resizer | undefined;
  readonly #announcePortRanges: (exist: boolean) => void;
  #servicesWithAffinity = 0;
  #flowsMustRecheck = true;

  /** Without a resizer, the maps keep their sizes. `announcePortRanges` tells the programs whether any exist. */
  constructor(
    mapOf: (table: Table) => BpfMap,
    resizer?: Resizer,
    announcePortRanges: (exist: boolean) => void = () => {},
  ) {
    this.#announcePortRanges = announcePortRanges;
    this.#tables = byTable((table) => new RowMap(table, () => mapOf(table)));
    this.#resizer = resizer;
    this.sizes = byTable((table) =>
      resizer && isResizable(table) ? resizer.limit(table) : mapOf(table).info().maxEntries,
    );
  }

  /** Takes over the maps' entries, and removes those that nothing refers to. Call it once, before any `replace`. */
  async adopt(
    identify: (fullName: string) => Owner['service'],
    take: (fullName: string, adopted: OwnedEntries) => void,
  ): Promise<void> {
    const { owned, orphans, portLists } = await dumpTables(this.#tables);
    for (const table of TABLE_NAMES.toReversed()) await this.#tables[table].remove(orphans[table]);
    for (const [name, rows] of owned) {
      const adopted = { owner: new Adopted(identify(name), rows), entries: rows.entries() };
      take(name, adopted);
      this.claims.replace(NOTHING, adopted);
      this.#count(adopted.entries, 1);
      await pauseIfDue();
    }
    // The last agent may have died between writing a port range and listing it.
    const lists = diffRows(portLists, this.claims.portLists.rows(), TABLES.frontends.keySize);
    await this.#tables.frontends.remove(lists.removed);
    await this.reserve({ ...this.used, frontends: this.used.frontends + this.claims.portLists.size }, false);
    await this.#put('frontends', lists);
    this.used.frontends += this.claims.portLists.size;
    this.#announcePortRanges(this.claims.portLists.size > 0);
  }

  rowMap(table: Table): Pick<RowMap, 'compare' | 'count'> {
    return this.#tables[table];
  }

  hasCapacity({ table, needed }: Shortage): boolean {
    return needed <= this.sizes[table] - this.used[table];
  }

  /**
   * Replaces a Service's entries. Make only one call at a time. Unless the result is "applied", `from` is still
   * in force. Throws only if the maps' contents are no longer known; a restart then reads them back.
   */
  async replace(from: OwnedEntries, to: OwnedEntries): Promise<WriteResult> {
    const diffs = byTable((table) => {
      const diff = table === 'backends' ? diffSets : diffRows;
      return diff(from.entries[table], to.entries[table], TABLES[table].keySize);
    });
    const newLists = [...listKeysOf(to.entries.frontends)].filter((key) => !this.claims.portLists.has(key));
    const added = byTable(
      (table) => diffs[table].added.length + (table === 'frontends' ? newLists.length : 0),
    );
    const shortage = this.#shortageOf(added, diffs);
    if (shortage) return { kind: 'full', shortage };

    try {
      await this.reserve(
        byTable((table) => this.used[table] + added[table]),
        hasAffinity(to.entries),
      );
    } catch (error) {
      return { kind: 'failed', error };
    }

    let reachedFrontends = false;
    try {
      for (const table of SUPPORTING_TABLES) await this.#put(table, diffs[table]);
      reachedFrontends = true;
      await this.#switchFrontends(from, to);
    } catch (error) {
      if (reachedFrontends) await this.#switchFrontends(to, from);
      await this.#undo(diffs);
      return { kind: 'failed', error };
    }
    // A program that finds a slot of the old set missing reads its frontend again, so the set can be removed at once.
    for (const table of SUPPORTING_TABLES.toReversed())
      await this.#tables[table].remove(diffs[table].removed);

    this.#count(from.entries, -1);
    this.#count(to.entries, 1);
    if (diffs.members.removed.length + diffs.members.changed.length > 0) this.#flowsMustRecheck = true;
    return { kind: 'applied' };
  }

  /** Grows the maps to hold this many entries in total. Do not call it during a `replace`. */
  async reserve(entries: Readonly<Record<Table, number>>, withAffinity: boolean): Promise<void> {
    const resizer = this.#resizer;
    if (!resizer) return;
    const needOf = (name: Resizable) => this.#needOf(name, entries, withAffinity);
    const tooSmall = RESIZABLE_NAMES.filter((name) => needOf(name) > resizer.capacity(name));
    if (tooSmall.length === 0) return;
    // Grow the maps concurrently, so that they share one wait for the kernel. All must finish before anything
    // else is written.
    const results = await Promise.allSettled(tooSmall.map((name) => resizer.grow(name, needOf(name))));
    for (const result of results) if (result.status === 'rejected') throw result.reason;
  }

  /** Shrinks the maps that are far larger than their contents. Do not call it during a `replace`. */
  async trim(): Promise<void> {
    const resizer = this.#resizer;
    if (!resizer) return;
    // Ignore failures: a map that was not shrunk still works.
    await Promise.allSettled(
      RESIZABLE_NAMES.map((name) => resizer.shrink(name, this.#needOf(name, this.used, false))),
    );
  }

  /** Whether a flow may have lost its backend or frontend since the last call. True at first. */
  takeRecheck(): boolean {
    const due = this.#flowsMustRecheck;
    this.#flowsMustRecheck = false;
    return due;
  }

  /**
   * The programs add affinities even while no agent runs, so that map gets its full size as soon as any Service
   * uses it.
   */
  #needOf(name: Resizable, entries: Readonly<Record<Table, number>>, withAffinity: boolean): number {
    const limit = this.#resizer!.limit(name);
    if (name === 'affinities') return withAffinity || this.#servicesWithAffinity > 0 ? limit : 0;
    return Math.min(entries[name], limit);
  }

  #count(entries: Entries, sign: 1 | -1): void {
    for (const table of TABLE_NAMES) this.used[table] += sign * entries[table].length;
    if (hasAffinity(entries)) this.#servicesWithAffinity += sign;
  }

  #shortageOf(added: Record<Table, number>, diffs: Record<Table, Diff>): Shortage | undefined {
    for (const table of TABLE_NAMES) {
      const growth = added[table] - diffs[table].removed.length;
      const reserve = Math.floor(this.sizes[table] * RESERVED_SHARE);
      const shortage = { table, needed: Math.max(added[table], growth > 0 ? growth + reserve : 0) };
      if (!this.hasCapacity(shortage)) return shortage;
    }
    return undefined;
  }

  #put(table: Table, { changed, added }: Diff): Promise<void> {
    return this.#tables[table].put(changed.length === 0 ? added : [...changed, ...added]);
  }

  async #switchFrontends(from: OwnedEntries, to: OwnedEntries): Promise<void> {
    const { before, after, lists } = this.claims.replace(from, to);
    const diff = diffRows(before, after, TABLES.frontends.keySize);
    const changesOwner = diff.changed.some(
      (row, index) => idAt(row, SERVICE_ID_AT) !== idAt(diff.replaced[index]!, SERVICE_ID_AT),
    );
    // veer.io/source-ranges also ends the UDP flows of the clients that it now bars.
    const changesLimit = diff.changed.some(
      (row, index) => outsideLimitOf(row) !== outsideLimitOf(diff.replaced[index]!),
    );
    if (changesOwner || changesLimit || diff.removed.length > 0) this.#flowsMustRecheck = true;
    const listDiff = diffRows(lists.before, lists.after, TABLES.frontends.keySize);
    this.used.frontends += lists.after.length - lists.before.length;
    // A new port or range may take ports from a range, whose UDP flows must then move.
    if (listDiff.changed.length > 0 || (diff.added.length > 0 && this.claims.portLists.size > 0))
      this.#flowsMustRecheck = true;
    // A range is written before its list and deleted after it. A marker has the other ports refused, so it is last.
    const [markers, rows] = [diff.added.filter(isMarker), diff.added.filter((row) => !isMarker(row))];
    if (lists.after.length > 0) this.#announcePortRanges(true);
    await this.#put('frontends', {
      ...diff,
      added: [...rows, ...listDiff.changed, ...listDiff.added, ...markers],
    });
    await this.#tables.frontends.remove([...listDiff.removed, ...diff.removed]);
    if (listDiff.removed.length > 0) this.#announcePortRanges(this.claims.portLists.size > 0);
  }

  async #undo(diffs: Record<Table, Diff>): Promise<void> {
    for (const table of SUPPORTING_TABLES.toReversed()) {
      await this.#tables[table].remove(diffs[table].added);
      await this.#tables[table].put(diffs[table].replaced);
    }
  }
}
