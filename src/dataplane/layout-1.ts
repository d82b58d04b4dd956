// Upgrades a node from layout 1: switches from its hooks, imports its flows and frees its maps (see bpf/upgrade).

import { setTimeout as sleep } from 'node:timers/promises';
import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import type { Logger } from '../support/log.js';
import { pauseIfDue } from '../support/pacing.js';
import { readConfig, updateConfig } from './config-map.js';
import { slotKey } from './counters.js';
import type { Dataplane } from './dataplane.js';
import { mapSeconds } from './flow-scan.js';
import { frameOf } from './flow-walk.js';
import { flowKey, Hooks } from '../layout/layout.generated.js';
import { FIRST_SLOT, type PinDirectory } from './pins.js';

/**
 * The array through which programs reach the old flow tables. It is unpinned last, so while it exists, flows may
 * be left to import.
 */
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

/** As in bpf/commands/move_flows.h. */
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
 * Activates the hooks of one mode, and makes all others pass packets on.
 *
 * Layout 1's hooks run after the new hooks, and so find nothing left to do. They are switched off a moment later:
 * otherwise a packet could pass a new hook that is not yet active, and then an old hook that is no longer active.
 * The exception is that old tcx hooks run before new clsact hooks, so those two must switch in one write.
 */
export async function putInService(config: BpfMap, hooksInService: Hooks): Promise<void> {
  const { layout1Hooks } = readConfig(config);
  const runAhead = layout1Hooks === Layout1Hooks.TCX && hooksInService === Hooks.CLSACT;
  // Layout 1's records of first fragments have no timestamp, so the programs treat them as made now.
  if (layout1Hooks !== Layout1Hooks.NONE) updateConfig(config, { layout1Ended: mapSeconds() });
  if (layout1Hooks !== Layout1Hooks.NONE && !runAhead) {
    updateConfig(config, { hooksInService });
    await sleep(OVERLAP_MS);
  }
  updateConfig(config, { hooksInService, layout1Hooks: Layout1Hooks.NONE });
}

/** Returns how many entries did not fit in the flow table. */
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

/**
 * Imports the flows that no packet has brought over yet, and frees their table. Call this once the old hooks are
 * gone.
 */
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
