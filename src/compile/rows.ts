import type { Codec, Sparse } from '../layout/codec.js';
import * as layout from '../layout/layout.generated.js';

/** One map entry, a character to a byte: its key, then the rest. Strings compare and hash by content. */
export type Row = string;

export const ID_BYTES = 8;

/** Where a row holds its key and its value. Most values start with their own key. */
export const TABLES = {
  services: { keySize: ID_BYTES, valueAt: ID_BYTES },
  ranges: { keySize: layout.rangeKey.size, valueAt: layout.rangeKey.size },
  backends: { keySize: layout.backendKey.size, valueAt: 0 },
  members: { keySize: layout.memberKey.size, valueAt: 0 },
  frontends: { keySize: layout.frontendKey.size, valueAt: 0 },
} as const;

/** The maps that Services are compiled into. */
export type Table = keyof typeof TABLES;

/** Each comes before those that refer to it: add in this order, and remove in the reverse. */
export const TABLE_NAMES = Object.keys(TABLES) as Table[];

/** All that one Service puts in the maps. No two Services share an entry, but two may claim one frontend. */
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

/** Long work that yields wherever its caller may let other work run. */
export type Steps<Result = void> = Generator<void, Result, void>;

/** Adds a row for each item: `common`, with what `vary` then stores. Far quicker than as many `rowOf`. */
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
    // Others use the scratch buffer between two steps.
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

/** V8 keeps the whole of a string alive for the sake of a slice. This copy stands alone. */
export function detached(bytes: string): string {
  return scratch.toString('latin1', 0, scratch.write(bytes, 'latin1'));
}
