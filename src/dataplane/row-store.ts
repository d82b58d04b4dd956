// Holds the rows of whole tables outside V8's heap, in far less memory than strings and arrays take.

import { byTable, TABLE_NAMES, type Entries, type Row, type Table } from '../compile/rows.js';

const CHUNK_BYTES = 2 ** 18;
/**
 * The offsets in a stored row: the position of the list's previous row, the table, the row's length, the number
 * of bytes stored, and those bytes.
 */
const AT = { previous: 0, table: 4, length: 5, stored: 6, row: 7 } as const;

/** The position of a list's last row. */
export type RowList = number;
export const EMPTY_LIST: RowList = -1;

const scratch = Buffer.alloc(256);

/** Rows cannot be removed. Their memory is freed with the whole store. */
export class RowStore {
  readonly #chunks: Buffer[] = [];
  #end = CHUNK_BYTES;

  /** Returns the extended list. The row's trailing zeros are not stored. */
  append(list: RowList, table: Table, row: Row): RowList {
    if (this.#end + AT.row + row.length > CHUNK_BYTES) {
      this.#chunks.push(Buffer.allocUnsafeSlow(CHUNK_BYTES));
      this.#end = 0;
    }
    const chunk = this.#chunks.at(-1)!;
    const start = this.#end;
    let stored = chunk.write(row, start + AT.row, 'latin1');
    while (stored > 0 && chunk[start + AT.row + stored - 1] === 0) stored--;
    chunk.writeInt32LE(list, start + AT.previous);
    chunk[start + AT.table] = TABLE_NAMES.indexOf(table);
    chunk.writeUInt8(row.length, start + AT.length);
    chunk[start + AT.stored] = stored;
    this.#end += AT.row + stored;
    return (this.#chunks.length - 1) * CHUNK_BYTES + start;
  }

  read(list: RowList): Entries {
    const entries = byTable((): Row[] => []);
    for (let position = list; position !== EMPTY_LIST;) {
      const chunk = this.#chunks[Math.floor(position / CHUNK_BYTES)]!;
      const start = position % CHUNK_BYTES;
      const length = chunk[start + AT.length]!;
      const stored = chunk.copy(scratch, 0, start + AT.row, start + AT.row + chunk[start + AT.stored]!);
      entries[TABLE_NAMES[chunk[start + AT.table]!]!].push(
        scratch.fill(0, stored, length).toString('latin1', 0, length),
      );
      position = chunk.readInt32LE(start + AT.previous);
    }
    for (const table of TABLE_NAMES) entries[table].reverse();
    return entries;
  }
}
