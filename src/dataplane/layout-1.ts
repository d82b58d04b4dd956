// What a node keeps from layout 1 until its flows have been imported (see bpf/upgrade).

import { setTimeout as sleep } from 'node:timers/promises';
import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import type { Logger } from '../support/log.js';
import { pauseIfDue } from '../support/pacing.js';
import { readConfig, updateConfig } from './config-map.js';
import { slotKey } from './counters.js';
import type { Dataplane } from './dataplane.js';
import { mapSeconds } from './flow-rows.js';
import { frameOf } from './flow-walk.js';
import { flowKey, Hooks } from '../layout/layout.generated.js';
import { FIRST_SLOT, type PinDirectory } from './pins.js';

/** The array through which programs reach the old tables. It is unpinned last, so it says that some may be left. */
export const LAYOUT_1_SLOTS = 'flow_tables';
const TABLES = ['flows_previous', 'flows'];
export const LAYOUT_1_PINS = [
  ...TABLES,
  'flow_usage',
  'young_flows',
  'young_timer',
  'shortcut_offers',
  LAYOUT_1_SLOTS,
];

/** The values of config.layout1Hooks. */
export const Layout1Hooks = { TCX: 0, CLSACT: 1, NONE: 2 } as const;

/** As in bpf/hooks/move_flows.h. */
const KEYS_PER_RUN = 64;
/** Far longer than a packet takes from one program of a hook to the next. */
const OVERLAP_MS = 20;
const RETRY_MS = 1000;

export function countLayout1Flows(pins: PinDirectory): number {
  const usage = pins.openMap('flow_usage');
  const flows = Number(usage?.lookup(FIRST_SLOT)!.readBigInt64LE() ?? 0);
  usage?.close();
  return flows;
}

/**
 * Has these hooks act, and all others stand by. Layout 1's run behind the new ones, where they find nothing left
 * to do. They stop a moment later, or a packet could pass a new hook that is not yet acting and then an old one
 * that no longer is. Only old tcx hooks run ahead of new clsact ones, and those two have to switch at once.
 */
export async function putInService(config: BpfMap, hooksInService: Hooks): Promise<void> {
  const { layout1Hooks } = readConfig(config);
  const runAhead = layout1Hooks === Layout1Hooks.TCX && hooksInService === Hooks.CLSACT;
  // Its records of first fragments have no time of their own, and count as made now.
  if (layout1Hooks !== Layout1Hooks.NONE) updateConfig(config, { layout1Ended: mapSeconds() });
  if (layout1Hooks !== Layout1Hooks.NONE && !runAhead) {
    updateConfig(config, { hooksInService });
    await sleep(OVERLAP_MS);
  }
  updateConfig(config, { hooksInService, layout1Hooks: Layout1Hooks.NONE });
}

/** Returns how many entries found no room. */
async function importTable(dataplane: Dataplane, table: BpfMap): Promise<number> {
  let leftBehind = 0;
  for (const { keys } of scanMap(table)) {
    for (let at = 0; at < keys.length; at += KEYS_PER_RUN * flowKey.size) {
      const data = frameOf(keys.subarray(at, at + KEYS_PER_RUN * flowKey.size));
      leftBehind += dataplane.program('import_flows').testRun({ data }).retval;
      await pauseIfDue();
    }
  }
  return leftBehind;
}

/** Once the old hooks are gone: imports the flows that no packet has brought over yet, and frees their table. */
export async function importFlows(dataplane: Dataplane, pins: PinDirectory, log: Logger): Promise<void> {
  const slots = pins.openMap(LAYOUT_1_SLOTS);
  if (!slots) return;
  for (const table of TABLES.flatMap((name) => pins.openMap(name) ?? [])) {
    for (let attempt = 0; (await importTable(dataplane, table)) > 0; attempt++) {
      if (attempt === 2) log.warn('the flow table is full; flows of layout 1 wait until there is room');
      if (attempt >= 2) await sleep(RETRY_MS);
    }
    table.close();
  }
  for (const slot of [1, 0]) if (slots.lookup(slotKey(slot))) slots.delete(slotKey(slot));
  slots.close();
  for (const name of LAYOUT_1_PINS) pins.unpinMap(name);
  log.info('imported the flows of layout 1');
}
