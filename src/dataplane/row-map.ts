// Reads and writes a map's rows in batches, and lets the event loop run between batches.

import { TABLES, type Row, type Table } from '../compile/rows.js';
import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import { COUNTERS_AT } from './copy.js';

/** A batch takes the kernel about two milliseconds. */
const BATCH_ROWS = 2048;

function pack(rows: readonly Row[], from: number, to?: number): Buffer {
  return Buffer.from(rows.map((row) => row.slice(from, to)).join(''), 'latin1');
}

export async function countEntries(map: BpfMap): Promise<number> {
  let total = 0;
  for (const { count } of scanMap(map)) {
    total += count;
    await pauseIfDue();
  }
  return total;
}

export class RowMap {
  readonly #mapOf: () => BpfMap;
  readonly #keySize: number;
  readonly #valueAt: number;
  readonly #countersAt: number | undefined;

  constructor(table: Table, mapOf: () => BpfMap) {
    this.#mapOf = mapOf;
    ({ keySize: this.#keySize, valueAt: this.#valueAt } = TABLES[table]);
    this.#countersAt = COUNTERS_AT[table];
  }

  async put(rows: readonly Row[]): Promise<void> {
    for (let start = 0; start < rows.length; start += BATCH_ROWS) {
      if (rows.length > BATCH_ROWS) await pauseIfDue();
      const batch = rows.slice(start, start + BATCH_ROWS);
      const { error } = this.#mapOf().updateBatch(pack(batch, 0, this.#keySize), pack(batch, this.#valueAt));
      if (error) throw error;
    }
  }

  /** Ignores rows that are already gone. */
  async remove(rows: readonly Row[]): Promise<void> {
    for (let start = 0; start < rows.length; start += BATCH_ROWS) {
      if (rows.length > BATCH_ROWS) await pauseIfDue();
      let keys = pack(rows.slice(start, start + BATCH_ROWS), 0, this.#keySize);
      while (keys.length > 0) {
        const { count, error } = this.#mapOf().deleteBatch(keys);
        if (error && error.code !== 'ENOENT') throw error;
        keys = keys.subarray((count + 1) * this.#keySize);
      }
    }
  }

  compare(row: Row): 'same' | 'altered' | 'missing' {
    const stored = this.#mapOf()
      .lookup(pack([row], 0, this.#keySize))
      ?.toString('latin1', 0, this.#countersAt);
    if (stored === undefined) return 'missing';
    return row.startsWith(stored, this.#valueAt) ? 'same' : 'altered';
  }

  count(): Promise<number> {
    return countEntries(this.#mapOf());
  }

  async forEach(visit: (row: Row) => void): Promise<void> {
    // Pause first: the kernel scans a large empty map in one call, which yields no chunk to pause after.
    await pauseIfDue();
    for (const { count, keys, values } of scanMap(this.#mapOf())) {
      const valueSize = values.length / count;
      for (let index = 0; index < count; index++) {
        const value = values.toString('latin1', index * valueSize, (index + 1) * valueSize);
        const keyAt = index * this.#keySize;
        visit(this.#valueAt === 0 ? value : keys.toString('latin1', keyAt, keyAt + this.#keySize) + value);
      }
      await pauseIfDue();
    }
  }
}
