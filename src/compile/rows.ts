// Rows, the form in which the agent holds map entries, and the functions that encode and decode them.

import type { Codec, Sparse } from '../layout/codec.js';
import * as layout from '../layout/layout.generated.js';

/**
 * A row is one encoded map entry, key first, held as a Latin-1 string with one character for each byte. Unlike
 * Buffers, strings compare and hash by content.
 */
export type Row = string;

export const ID_BYTES = 8;

/** The size of a row's key, and the offset of its value. Most values start with their own key, so the offset is 0. */
export const TABLES = {
  services: { keySize: ID_BYTES, valueAt: ID_BYTES },
  ranges: { keySize: layout.rangeKey.size, valueAt: layout.rangeKey.size },
  backends: { keySize: layout.backendKey.size, valueAt: 0 },
  members: { keySize: layout.memberKey.size, valueAt: 0 },
  frontends: { keySize: layout.frontendKey.size, valueAt: 0 },
} as const;

/** The maps that Services are compiled into. */
export type Table = keyof typeof TABLES;

/** Each table comes before the tables that refer to it: add entries in this order, and remove them in reverse. */
export const TABLE_NAMES = Object.keys(TABLES) as Table[];

/** One Service's entries in each map. No two Services share an entry, but two may claim the same frontend. */
export type Entries = Readonly<Record<Table, readonly Row[]>>;

export function byTable<T>(make: (table: Table) => T): Record<Table, T> {
  return {
    services: make('services'),
    ranges: make('ranges'),
    backends: make('backends'),
    members: make('members'),
    frontends: make('frontends'),
  };
}

export const NO_ENTRIES: Entries = byTable(() => []);

const scratch = Buffer.alloc(8192);

export function rowOf<T>(codec: Codec<T>, value: Sparse<T>): Row {
  codec.write(scratch, 0, value);
  return scratch.toString('latin1', 0, codec.size);
}

/** Long work, as a generator that yields wherever its caller may pause. */
export type Steps<Result = void> = Generator<void, Result, void>;

/** Adds a row for each item: a copy of `common` that `vary` then changes. Far quicker than `rowOf` for each item. */
export function* addRows<T, Item>(
  rows: Row[],
  codec: Codec<T>,
  common: Sparse<T>,
  items: readonly Item[],
  vary: (buffer: Buffer, offset: number, item: Item, index: number) => void,
): Steps {
  const { size } = codec;
  for (let index = 0; index < items.length;) {
    if (index > 0) yield;
    // Other code may use the scratch buffer between steps, so write `common` again.
    codec.write(scratch, 0, common);
    let end = size;
    for (; index < items.length && end + size <= scratch.length; index++, end += size) {
      scratch.copyWithin(end, 0, size);
      vary(scratch, end, items[index]!, index);
    }
    const run = scratch.toString('latin1', size, end);
    for (let offset = 0; offset < run.length; offset += size) rows.push(run.slice(offset, offset + size));
  }
}

export function readRow<T>(codec: Codec<T>, row: Row): T {
  scratch.write(row, 'latin1');
  return codec.read(scratch, 0);
}

export function idBytesOf(id: bigint): string {
  return scratch.toString('latin1', 0, scratch.writeBigUInt64LE(id));
}

export function idAt(row: Row, offset: number): string {
  return row.slice(offset, offset + ID_BYTES);
}

/** Copies a substring. V8 would otherwise keep the whole original string alive for as long as the substring. */
export function detached(bytes: string): string {
  return scratch.toString('latin1', 0, scratch.write(bytes, 'latin1'));
}
