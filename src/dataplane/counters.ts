import type { Dataplane } from './dataplane.js';
import { DropReason, Event, flowUsage } from './layout.generated.js';
import { FIRST_SLOT } from './pins.js';
import type { BpfMap } from '../native/addon.js';

export function slotKey(slot: number): Buffer {
  const key = Buffer.alloc(4);
  key.writeUInt32LE(slot);
  return key;
}

/** Sums each slot over the CPUs. The names are in lower case, as in metrics. */
function readSlots(map: BpfMap, slots: Readonly<Record<string, number>>): Map<string, bigint> {
  const totals = new Map<string, bigint>();
  for (const [name, slot] of Object.entries(slots)) {
    const perCpu = map.lookup(slotKey(slot))!;
    let total = 0n;
    for (let offset = 0; offset < perCpu.length; offset += 8) total += perCpu.readBigUInt64LE(offset);
    totals.set(name.toLowerCase(), total);
  }
  return totals;
}

export function readDrops(dataplane: Dataplane): Map<string, bigint> {
  const drops = readSlots(dataplane.map('drops'), DropReason);
  drops.delete('none');
  return drops;
}

export function readEvents(dataplane: Dataplane): Map<string, bigint> {
  return readSlots(dataplane.map('events'), Event);
}

export function readFlowUsage(dataplane: Dataplane): { flows: number; halfOpen: number } {
  const { flows, halfOpen } = flowUsage.read(dataplane.map('flow_usage').lookup(FIRST_SLOT)!, 0);
  return { flows: Math.max(0, Number(flows)), halfOpen: Math.max(0, Number(halfOpen)) };
}
