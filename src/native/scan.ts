import type { BpfMap } from './addon.js';

export interface Chunk {
  readonly count: number;
  readonly keys: Buffer;
  readonly values: Buffer;
}

/**
 * Reads a whole map in constant memory: every chunk reuses the same two Buffers, so copy what must last.
 * The caller may await, or delete what it has seen, between chunks. The handle may be closed meanwhile, as
 * it is when its table is resized.
 */
export function* scanMap(map: BpfMap, entriesPerChunk = 1024): Generator<Chunk, void, void> {
  const { keySize, valueBytes } = map.info();
  const keys = Buffer.alloc(entriesPerChunk * keySize);
  const values = Buffer.alloc(entriesPerChunk * valueBytes);
  let cursor: Buffer | undefined;
  const own = map.duplicate();
  try {
    do {
      const batch = own.lookupBatch(keys, values, cursor);
      const { count } = batch;
      cursor = batch.cursor;
      if (count > 0) {
        yield {
          count,
          keys: keys.subarray(0, count * keySize),
          values: values.subarray(0, count * valueBytes),
        };
      }
    } while (cursor !== undefined);
  } finally {
    own.close();
  }
}
