// Takes the maps from one state of a Service to the next, with no moment at which a packet finds half of it.

import { FrontendClaims, type Owner, type OwnedEntries } from '../compile/frontend-claims.js';
import { byTable, idAt, NO_ENTRIES, TABLE_NAMES, TABLES, type Entries, type Table } from '../compile/rows.js';
import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { diffRows, diffSets, type Diff } from './diff.js';
import { dumpTables } from './dump.js';
import { frontend } from '../layout/layout.generated.js';
import { isResizable, RESIZABLE_NAMES, type Resizable } from './resizable-maps.js';
import type { MapResizer } from './resizer.js';
import { RowMap } from './row-map.js';

/** A change writes the new before it frees the old. Growth leaves this share of a table free for that. */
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

export type Outcome =
  | { readonly kind: 'applied' }
  | { readonly kind: 'no room'; readonly shortage: Shortage }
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
  /** The limits. The maps are smaller until they need to be that large. */
  readonly sizes: Readonly<Record<Table, number>>;
  /** A claim that lost its frontend counts too, so that it always has room to take over. */
  readonly used = byTable(() => 0);
  readonly claims = new FrontendClaims();
  readonly #tables: Record<Table, RowMap>;
  readonly #resizer: Resizer | undefined;
  #servicesWithAffinity = 0;
  #flowsMustRecheck = true;

  /** Without a resizer, the maps keep their sizes. */
  constructor(mapOf: (table: Table) => BpfMap, resizer?: Resizer) {
    this.#tables = byTable((table) => new RowMap(table, () => mapOf(table)));
    this.#resizer = resizer;
    this.sizes = byTable((table) =>
      resizer && isResizable(table) ? resizer.limit(table) : mapOf(table).info().maxEntries,
    );
  }

  /** Takes over what the maps hold, less what nothing refers to. Call it once, before any `replace`. */
  async adopt(
    identify: (fullName: string) => Owner['service'],
    take: (fullName: string, holding: OwnedEntries) => void,
  ): Promise<void> {
    const { owned, strays } = await dumpTables(this.#tables);
    for (const table of TABLE_NAMES.toReversed()) await this.#tables[table].remove(strays[table]);
    for (const [name, rows] of owned) {
      const holding = { owner: new Adopted(identify(name), rows), entries: rows.entries() };
      take(name, holding);
      this.claims.replace(NOTHING, holding);
      this.#count(holding.entries, 1);
      await pauseIfDue();
    }
  }

  /** For reading. */
  rowMap(table: Table): Pick<RowMap, 'compare' | 'count'> {
    return this.#tables[table];
  }

  hasRoom({ table, needed }: Shortage): boolean {
    return needed <= this.sizes[table] - this.used[table];
  }

  /**
   * One call at a time. Unless the outcome is "applied", `from` is still in force.
   * It throws only when it can no longer tell what the maps hold, which a new start finds out.
   */
  async replace(from: OwnedEntries, to: OwnedEntries): Promise<Outcome> {
    const diffs = byTable((table) => {
      const diff = table === 'backends' ? diffSets : diffRows;
      return diff(from.entries[table], to.entries[table], TABLES[table].keySize);
    });
    const shortage = this.#shortageOf(diffs);
    if (shortage) return { kind: 'no room', shortage };

    try {
      await this.reserve(
        byTable((table) => this.used[table] + diffs[table].added.length),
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
    // A reader that misses a slot of the old set reads its frontend again, so the set can go at once.
    for (const table of SUPPORTING_TABLES.toReversed())
      await this.#tables[table].remove(diffs[table].removed);

    this.#count(from.entries, -1);
    this.#count(to.entries, 1);
    if (diffs.members.removed.length + diffs.members.changed.length > 0) this.#flowsMustRecheck = true;
    return { kind: 'applied' };
  }

  /** Grows the maps for so many entries in all. Not during a `replace`. */
  async reserve(entries: Readonly<Record<Table, number>>, withAffinity: boolean): Promise<void> {
    const resizer = this.#resizer;
    if (!resizer) return;
    const needOf = (name: Resizable) => this.#needOf(name, entries, withAffinity);
    const tooSmall = RESIZABLE_NAMES.filter((name) => needOf(name) > resizer.capacity(name));
    if (tooSmall.length === 0) return;
    // Side by side, the swaps share one wait for the kernel. All must have ended before anything else is written.
    const results = await Promise.allSettled(tooSmall.map((name) => resizer.grow(name, needOf(name))));
    for (const result of results) if (result.status === 'rejected') throw result.reason;
  }

  /** Shrinks the maps that are far larger than their contents. Not during a `replace`. */
  async trim(): Promise<void> {
    const resizer = this.#resizer;
    if (!resizer) return;
    // A map that cannot be shrunk serves as well as before.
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

  /** The programs add affinities while no agent runs, so that table has its full size as soon as it is in use. */
  #needOf(name: Resizable, entries: Readonly<Record<Table, number>>, withAffinity: boolean): number {
    const limit = this.#resizer!.limit(name);
    if (name === 'affinities') return withAffinity || this.#servicesWithAffinity > 0 ? limit : 0;
    return Math.min(entries[name], limit);
  }

  #count(entries: Entries, sign: 1 | -1): void {
    for (const table of TABLE_NAMES) this.used[table] += sign * entries[table].length;
    if (hasAffinity(entries)) this.#servicesWithAffinity += sign;
  }

  #shortageOf(diffs: Record<Table, Diff>): Shortage | undefined {
    for (const table of TABLE_NAMES) {
      const { added, removed } = diffs[table];
      const growth = added.length - removed.length;
      const reserve = Math.floor(this.sizes[table] * RESERVED_SHARE);
      const shortage = { table, needed: Math.max(added.length, growth > 0 ? growth + reserve : 0) };
      if (!this.hasRoom(shortage)) return shortage;
    }
    return undefined;
  }

  #put(table: Table, { changed, added }: Diff): Promise<void> {
    return this.#tables[table].put(changed.length === 0 ? added : [...changed, ...added]);
  }

  async #switchFrontends(from: OwnedEntries, to: OwnedEntries): Promise<void> {
    const { before, after } = this.claims.replace(from, to);
    const diff = diffRows(before, after, TABLES.frontends.keySize);
    const changesHands = diff.changed.some(
      (row, index) => idAt(row, SERVICE_ID_AT) !== idAt(diff.replaced[index]!, SERVICE_ID_AT),
    );
    if (changesHands || diff.removed.length > 0) this.#flowsMustRecheck = true;
    await this.#put('frontends', diff);
    await this.#tables.frontends.remove(diff.removed);
  }

  async #undo(diffs: Record<Table, Diff>): Promise<void> {
    for (const table of SUPPORTING_TABLES.toReversed()) {
      await this.#tables[table].remove(diffs[table].added);
      await this.#tables[table].put(diffs[table].replaced);
    }
  }
}
