import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { scanMap, type Chunk } from '../native/scan.js';
import type { Entry } from './layout-version.js';
import { affinity } from './layout.generated.js';
import type { Outdated } from './load.js';

function entriesOf({ count, keys, values }: Chunk, convert: Outdated['convert']): Entry[] {
  const part = (buffer: Buffer, index: number) =>
    buffer.subarray((index * buffer.length) / count, ((index + 1) * buffer.length) / count);
  const entries = Array.from({ length: count }, (_, at) => ({
    key: part(keys, at),
    value: part(values, at),
  }));
  return convert ? entries.map(convert) : entries;
}

function converted(chunk: Chunk, convert: Outdated['convert']): Pick<Chunk, 'keys' | 'values'> {
  if (!convert) return chunk;
  const entries = entriesOf(chunk, convert);
  return {
    keys: Buffer.concat(entries.map(({ key }) => key)),
    values: Buffer.concat(entries.map(({ value }) => value)),
  };
}

/** Throws E2BIG when the target is too small. */
export async function copyEntries({ map, convert }: Outdated, target: BpfMap): Promise<void> {
  for (const chunk of scanMap(map)) {
    const { keys, values } = converted(chunk, convert);
    const { error } = target.updateBatch(keys, values);
    if (error) throw error;
    await pauseIfDue();
  }
}

/** For a target that the programs already write: of two entries for one client, the later used stays. */
export async function mergeAffinities({ map, convert }: Outdated, target: BpfMap): Promise<void> {
  const lastUsed = (value: Buffer) => value.readUInt32LE(affinity.offsets.lastUsed);
  for (const chunk of scanMap(map)) {
    for (const { key, value } of entriesOf(chunk, convert)) {
      const known = target.lookup(key);
      if (!known || lastUsed(known) < lastUsed(value)) target.update(key, value);
    }
    await pauseIfDue();
  }
}
