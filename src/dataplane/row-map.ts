import { TABLES, type Row, type Table } from '../compile/rows.js';
import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import { member, service } from './layout.generated.js';

/** About two milliseconds of the kernel's time. */
const BATCH_ROWS = 2048;

/** Where in a value the programs' own part starts. */
const COUNTERS_AT: Partial<Record<Table, number>> = {
  services: service.offsets.connections,
  members: member.offsets.seen,
};

function pack(rows: readonly Row[], from: number, to?: number): Buffer {
  return Buffer.from(rows.map((row) => row.slice(from, to)).join(''), 'latin1');
}

/** Reads and writes one table in batches, and lets the event loop run between them. */
export class RowMap {
  readonly #map: BpfMap;
  readonly #keySize: number;
  readonly #valueAt: number;
  readonly #countersAt: number | undefined;

  constructor(table: Table, map: BpfMap) {
    this.#map = map;
    ({ keySize: this.#keySize, valueAt: this.#valueAt } = TABLES[table]);
    this.#countersAt = COUNTERS_AT[table];
  }

  async put(rows: readonly Row[]): Promise<void> {
    for (let start = 0; start < rows.length; start += BATCH_ROWS) {
      if (rows.length > BATCH_ROWS) await pauseIfDue();
      const batch = rows.slice(start, start + BATCH_ROWS);
      const { error } = this.#map.updateBatch(pack(batch, 0, this.#keySize), pack(batch, this.#valueAt));
      if (error) throw error;
    }
  }

  /** A row that is already gone is no failure. */
  async remove(rows: readonly Row[]): Promise<void> {
    for (let start = 0; start < rows.length; start += BATCH_ROWS) {
      if (rows.length > BATCH_ROWS) await pauseIfDue();
      let keys = pack(rows.slice(start, start + BATCH_ROWS), 0, this.#keySize);
      while (keys.length > 0) {
        const { count, error } = this.#map.deleteBatch(keys);
        if (error && error.code !== 'ENOENT') throw error;
        keys = keys.subarray((count + 1) * this.#keySize);
      }
    }
  }

  compare(row: Row): 'same' | 'altered' | 'missing' {
    const stored = this.#map.lookup(pack([row], 0, this.#keySize))?.toString('latin1', 0, this.#countersAt);
    if (stored === undefined) return 'missing';
    return row.startsWith(stored, this.#valueAt) ? 'same' : 'altered';
  }

  async count(): Promise<number> {
    let total = 0;
    for (const { count } of scanMap(this.#map)) {
      total += count;
      await pauseIfDue();
    }
    return total;
  }

  async forEach(visit: (row: Row) => void): Promise<void> {
    // The kernel walks a large empty table in one call, with no chunk to pause after.
    await pauseIfDue();
    for (const { count, keys, values } of scanMap(this.#map)) {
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
