// Changes the flow table under traffic. The programs look in both tables while one is PREVIOUS, and the pin
// flows_previous tells the next start that a move was cut short.

import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { slotKey } from './counters.js';
import { FlowTableSlot } from './layout.generated.js';
import type { Loaded } from './load.js';

export const PREVIOUS_PIN = 'flows_previous';
const ANY_PACKET = Buffer.alloc(64);

function holds({ dataplane }: Loaded, slot: FlowTableSlot, table: BpfMap): boolean {
  return dataplane.map('flow_tables').lookup(slotKey(slot))?.readUInt32LE() === table.info().id;
}

function place(loaded: Loaded, slot: FlowTableSlot, table: BpfMap): void {
  // Each write waits for all running programs, so one that changes nothing is worth skipping.
  if (!holds(loaded, slot, table))
    loaded.dataplane.map('flow_tables').update(slotKey(slot), slotKey(table.fd));
}

/** Before the pin of the flow table is replaced. */
export function rememberFlowTable({ pins }: Loaded, old: BpfMap): void {
  pins.pinMap(PREVIOUS_PIN, old);
}

/** Sends new flows to `current`, and keeps a remembered table's flows in sight. */
export function useFlowTable(loaded: Loaded, current: BpfMap): void {
  if (holds(loaded, FlowTableSlot.CURRENT, current)) return;
  const previous = loaded.pins.openMap(PREVIOUS_PIN);
  if (previous) place(loaded, FlowTableSlot.PREVIOUS, previous);
  previous?.close();
  place(loaded, FlowTableSlot.CURRENT, current);
}

/** Empties and frees the previous table, if there is one. False when the current one is too full for that. */
export async function moveFlows({ dataplane, pins }: Loaded): Promise<boolean> {
  const tables = dataplane.map('flow_tables');
  if (tables.lookup(slotKey(FlowTableSlot.PREVIOUS))) {
    for (let left; left !== 0; await pauseIfDue()) {
      left = dataplane.program('move_flows').testRun({ data: ANY_PACKET }).retval;
      if (left < 0) return false;
    }
    tables.delete(slotKey(FlowTableSlot.PREVIOUS));
  }
  pins.unpinMap(PREVIOUS_PIN);
  return true;
}
