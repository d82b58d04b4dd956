// The Service maps in memory, for tests that run without a kernel.
import * as layout from '../../../dist/layout/layout.generated.js';

const SHAPES = {
  services: [8, layout.service.size],
  ranges: [layout.rangeKey.size, 4],
  backends: [layout.backendKey.size, layout.backend.size],
  members: [layout.memberKey.size, layout.member.size],
  frontends: [layout.frontendKey.size, layout.frontend.size],
};

const errorOf = (code) => Object.assign(new Error(code), { code });

/** A hash map with the addon's batch calls, which can be inspected, or made to fail, between two entries. */
class MemoryMap {
  /** Values by the hex of their key. */
  entries = new Map();

  constructor(tables, name, maxEntries) {
    Object.assign(this, { tables, maxEntries });
    [this.keySize, this.valueBytes] = SHAPES[name];
  }

  info() {
    return this;
  }

  duplicate() {
    return this;
  }

  close() {}

  get(key) {
    return this.entries.get(key.toString('hex'));
  }

  updateBatch(keys, values) {
    return this.#each(keys, (key, index) => {
      if (!this.entries.has(key) && this.entries.size === this.maxEntries) return 'E2BIG';
      if (this.tables.isOutOfMemory()) return 'ENOMEM';
      const value = values.subarray(index * this.valueBytes, (index + 1) * this.valueBytes);
      this.entries.set(key, Buffer.from(value));
    });
  }

  deleteBatch(keys) {
    return this.#each(keys, (key) => (this.entries.delete(key) ? undefined : 'ENOENT'));
  }

  /** Lists the entries sorted by key, so that, as in the kernel, their order is not that of the writes. */
  lookupBatch(keys, values, cursor = 0) {
    const page = [...this.entries.keys()].sort().slice(cursor, cursor + keys.length / this.keySize);
    page.forEach((key, index) => {
      keys.write(key, index * this.keySize, 'hex');
      this.entries.get(key).copy(values, index * this.valueBytes);
    });
    const next = cursor + page.length;
    return { count: page.length, cursor: next < this.entries.size ? next : undefined };
  }

  #each(keys, write) {
    const total = keys.length / this.keySize;
    for (let count = 0; count < total; count++) {
      const code = write(keys.toString('hex', count * this.keySize, (count + 1) * this.keySize), count);
      if (code) return { count, error: errorOf(code) };
      this.tables.writes++;
      this.tables.afterWrite();
    }
    return { count: total };
  }
}

export class MemoryTables {
  writes = 0;
  afterWrite = () => {};
  isOutOfMemory = () => false;

  constructor(sizes = {}) {
    this.sizes = sizes;
    const maps = Object.keys(SHAPES).map((name) => [name, new MemoryMap(this, name, sizes[name] ?? 1 << 20)]);
    this.maps = Object.fromEntries(maps);
  }

  copy() {
    const copy = new MemoryTables(this.sizes);
    for (const name in SHAPES) copy.maps[name].entries = new Map(this.maps[name].entries);
    return copy;
  }

  /** Each table's entries in hex, sorted. The key comes first for the two tables whose values do not contain it. */
  contents() {
    const entriesOf = (name) =>
      [...this.maps[name].entries].map(([key, value]) => {
        return (name === 'services' || name === 'ranges' ? key : '') + value.toString('hex');
      });
    return Object.fromEntries(Object.keys(SHAPES).map((name) => [name, entriesOf(name).sort()]));
  }
}
