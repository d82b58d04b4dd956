// Copies a map while the programs keep writing to it, and afterwards merges in what they wrote during the copy.

import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import { pauseIfDue } from '../support/pacing.js';
import { affinity, member, backendStats, service } from '../layout/layout.generated.js';
import { COUNTERS, visitEntries } from './service-counters.js';

/** By key, the part of each value that the programs write, as it was when copied. All-zero parts are left out. */
export type Snapshot = ReadonlyMap<string, string>;

/** The offset in a value of the part that the programs write. */
export const COUNTERS_AT: Readonly<Record<string, number>> = {
  services: service.offsets.connections,
  members: member.offsets.evidenceId,
};

/** Adds the changes in `old` to `current`. `copied` is the value that both started from, if that is known. */
type Merge = (current: Buffer, old: Buffer, copied: Buffer | undefined) => void;

const MERGES: Readonly<Record<string, Merge>> = {
  services(current, old, copied = old) {
    for (const counter of COUNTERS) {
      const at = service.offsets[counter] - service.offsets.connections;
      const last = old.readBigUInt64LE(at);
      const sum = current.readBigUInt64LE(at) + last - copied.readBigUInt64LE(at);
      current.writeBigUInt64LE(sum > last ? sum : last, at);
    }
  },
  members(current, old, copied = old) {
    if (current.equals(copied)) return void old.copy(current);
    const statsAt = member.offsets.stats - member.offsets.evidenceId;
    const [now, last, first] = [current, old, copied].map((part) => backendStats.read(part, statsAt));
    backendStats.store(current, statsAt, {
      since: last!.since || now!.since,
      connections: Math.max(0, now!.connections + last!.connections - first!.connections),
    });
  },
};

function isZero(buffer: Buffer, from: number, to: number): boolean {
  for (let at = from; at < to; at += 4) if (buffer.readInt32LE(at) !== 0) return false;
  return true;
}

/** Throws E2BIG when the target is too small. */
export async function copyEntries(name: string, source: BpfMap, target: BpfMap): Promise<Snapshot> {
  const { keySize, valueSize } = source.info();
  const countersAt = COUNTERS_AT[name] ?? valueSize;
  const snapshot = new Map<string, string>();
  for (const { count, keys, values } of scanMap(source)) {
    const { error } = target.updateBatch(keys, values);
    if (error) throw error;
    for (let index = 0; index < count; index++) {
      const from = index * valueSize + countersAt;
      const to = (index + 1) * valueSize;
      if (isZero(values, from, to)) continue;
      const key = keys.toString('latin1', index * keySize, (index + 1) * keySize);
      snapshot.set(key, values.toString('latin1', from, to));
    }
    await pauseIfDue();
  }
  return snapshot;
}

/** If both maps have an entry for a client, keeps the more recently used entry. */
function mergeAffinities(old: BpfMap, target: BpfMap): Promise<void> {
  const { keySize, valueSize } = old.info();
  const lastUsed = (value: Buffer) => value.readUInt32LE(affinity.offsets.lastUsed);
  return visitEntries(old, (values, offset) => {
    const value = values.subarray(offset, offset + valueSize);
    const key = value.subarray(0, keySize);
    const known = target.lookup(key);
    if (!known || lastUsed(known) < lastUsed(value)) target.update(key, value);
  });
}

/**
 * Call this once the programs have switched from `old` to `target`. Only entries that they changed during the
 * copy are written. Without a snapshot, as after a kill, a counter keeps the higher of its two values.
 */
export async function mergeLateWrites(
  name: string,
  old: BpfMap,
  target: BpfMap,
  snapshot?: Snapshot,
): Promise<void> {
  if (name === 'affinities') return mergeAffinities(old, target);
  const merge = MERGES[name];
  if (!merge) return;
  const countersAt = COUNTERS_AT[name]!;
  const { keySize, valueSize } = old.info();
  const zeros = '\0'.repeat(valueSize - countersAt);
  await visitEntries(old, (values, offset, keys, keyOffset) => {
    const last = values.toString('latin1', offset + countersAt, offset + valueSize);
    const copied = snapshot?.get(keys.toString('latin1', keyOffset, keyOffset + keySize)) ?? zeros;
    if (last === copied) return;
    const key = keys.subarray(keyOffset, keyOffset + keySize);
    const value = target.lookup(key);
    if (!value) return;
    merge(value.subarray(countersAt), Buffer.from(last, 'latin1'), snapshot && Buffer.from(copied, 'latin1'));
    target.update(key, value);
  });
}
