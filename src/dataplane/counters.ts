// Reads the programs' per-CPU counters of drops and events.

import type { Dataplane } from './dataplane.js';
import { DropReason, Event } from '../layout/layout.generated.js';
import type { BpfMap } from '../native/addon.js';

export function slotKey(slot: number): Buffer {
  const key = Buffer.alloc(4);
  key.writeUInt32LE(slot);
  return key;
}

function sumOverCpus(map: BpfMap, slot: number): bigint {
  const perCpu = map.lookup(slotKey(slot))!;
  let total = 0n;
  for (let offset = 0; offset < perCpu.length; offset += 8) total += perCpu.readBigUInt64LE(offset);
  return total;
}

/** The names are in lower case, as in metrics. */
function readSlots(map: BpfMap, slots: Readonly<Record<string, number>>): Map<string, bigint> {
  return new Map(Object.entries(slots).map(([name, slot]) => [name.toLowerCase(), sumOverCpus(map, slot)]));
}

export function readDrops(dataplane: Dataplane): Map<string, bigint> {
  const drops = readSlots(dataplane.map('drops'), DropReason);
  drops.delete('none');
  return drops;
}

export function readEvents(dataplane: Dataplane): Map<string, bigint> {
  return readSlots(dataplane.map('events'), Event);
}

export function readEvent(dataplane: Dataplane, event: Event): bigint {
  return sumOverCpus(dataplane.map('events'), event);
}
