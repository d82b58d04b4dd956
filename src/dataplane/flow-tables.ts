// Finds a node's flow tables, and resizes the flow table under traffic.
//
// A table is pinned under its serial number. To resize, the programs are loaded with a new table, and with the
// table in use as their previous table. They look flows up in both, but create flows in the previous table until
// every hook has switched and flow_config names the new table. Then the old flows are moved, and the previous
// table is freed. After a kill, the serial number in flow_config shows which pin is which.

import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { BpfMap, BpfObject, BpfProgram } from '../native/addon.js';
import type { Logger } from '../support/log.js';
import type { Dataplane } from './dataplane.js';
import { timeoutsOf, type IdleTimeouts } from './flow-timeouts.js';
import { finishWalk } from './flow-walk.js';
import { flowConfig, flowTableSizes, PageSize, type FlowConfig } from '../layout/layout.generated.js';
import { FIRST_SLOT, type PinDirectory } from './pins.js';

const PREVIOUS_SLOT = 'previous_flow_table';
const WALKS = 3;
const RETRY_MS = 1000;

/** The maps that belong to one load of the programs, and are not shared with earlier loads. */
export const FLOW_TABLE_MAPS = ['flow_table', PREVIOUS_SLOT];

export interface FlowTables {
  readonly serial: number;
  readonly pages: number;
  /** The pinned table to reuse. Undefined if the programs get a new table. */
  readonly own: BpfMap | undefined;
  readonly previous: BpfMap | undefined;
}

const pinOf = (serial: number): string => `flow_table_${serial}`;

export const pagesFor = (maxFlows: number): number => Math.ceil(maxFlows / PageSize.FLOWS);

function readFlowConfig(map: BpfMap): FlowConfig {
  return flowConfig.read(map.lookup(FIRST_SLOT)!, 0);
}

function updateFlowConfig(map: BpfMap, changes: Partial<FlowConfig>): void {
  const stored = map.lookup(FIRST_SLOT)!;
  const wanted = flowConfig.encode({ ...flowConfig.read(stored, 0), ...changes });
  if (!wanted.equals(stored)) map.update(FIRST_SLOT, wanted);
}

export function readTimeouts(dataplane: Dataplane): readonly number[] {
  return readFlowConfig(dataplane.map('flow_config')).timeouts;
}

/** Sets the timeouts, and on a new node the key of the index's hash. */
export function configureFlows(map: BpfMap, idle: IdleTimeouts): void {
  const hashKey = readFlowConfig(map).hashKey.map((word) => word || randomBytes(8).readBigUInt64LE() | 1n);
  updateFlowConfig(map, { hashKey, timeouts: timeoutsOf(idle) });
}

function serialIn(pins: PinDirectory): number {
  const config = pins.openMap('flow_config');
  const serial = config ? readFlowConfig(config).table : 0;
  config?.close();
  return serial;
}

/**
 * Opens the tables for a command, oldest first. Flows move to the newer table, so reading in this order misses
 * none.
 */
export function openFlowTables(pins: PinDirectory): BpfMap[] {
  const serial = serialIn(pins);
  return [serial - 1, serial].flatMap((each) => pins.openMap(pinOf(each)) ?? []);
}

function dropPrevious(pins: PinDirectory, slot: BpfMap, serial: number): void {
  slot.delete(FIRST_SLOT);
  pins.unpinMap(pinOf(serial - 1));
}

/**
 * Returns false if flows are left because the new table is full. A flow that changes while it is copied is
 * skipped, so this takes several walks.
 */
async function emptyPrevious(mover: BpfProgram): Promise<boolean> {
  for (let walks = 0; walks < WALKS; walks++) if ((await finishWalk(mover)).open === 0) return true;
  return false;
}

/** The programs support only one previous table, so the pinned programs must first finish an interrupted resize. */
async function endEarlierResize(pins: PinDirectory, serial: number): Promise<boolean> {
  const [mover, slot] = [pins.openProgram('move_flows')!, pins.openMap(PREVIOUS_SLOT)!];
  const isEmpty = await emptyPrevious(mover);
  if (isEmpty) dropPrevious(pins, slot, serial);
  mover.close();
  slot.close();
  return isEmpty;
}

/** The caller closes `own` once the BPF object uses it. `moveFlows` closes `previous`. */
export async function findFlowTables(pins: PinDirectory, maxFlows: number, log: Logger): Promise<FlowTables> {
  const [serial, pages] = [serialIn(pins), pagesFor(maxFlows)];
  const [current, earlier] = [pins.openMap(pinOf(serial)), pins.openMap(pinOf(serial - 1))];
  const asItIs = { serial, pages: current?.info().maxEntries ?? pages, own: current, previous: earlier };
  if (asItIs.pages === pages) return asItIs;
  if (earlier && !(await endEarlierResize(pins, serial))) {
    log.warn('the flow table keeps its size until the next start, because an earlier resize has not ended');
    return asItIs;
  }
  earlier?.close();
  return { serial: serial + 1, pages, own: undefined, previous: current };
}

/** Gives the BPF object its flow tables and their sizes. Call this before the object is loaded. */
export function prepareObject(object: BpfObject, tables: FlowTables, importsLayout1: boolean): void {
  const pages = [tables.pages, tables.previous?.info().maxEntries ?? 0];
  const slotMasks = pages.map((count) => 2 ** Math.ceil(Math.log2(Math.max(count, 1) * PageSize.FLOWS)) - 1);
  object.setMaxEntries('flow_table', tables.pages);
  if (tables.previous) object.shapeInnerMaps(PREVIOUS_SLOT, tables.previous);
  if (tables.own) object.reuseMap('flow_table', tables.own);
  const sizes = { serial: tables.serial, pages, slotMasks, importsLayout1: Number(importsLayout1) };
  object.setInitialValue('.rodata.flows', flowTableSizes.encode(sizes));
}

/** Call this before the loaded programs are pinned or attached. */
export async function pinFlowTables(
  dataplane: Dataplane,
  pins: PinDirectory,
  tables: FlowTables,
): Promise<void> {
  const { serial, own, previous } = tables;
  if (previous) await dataplane.map(PREVIOUS_SLOT).setInnerMap(0, previous);
  // An interrupted resize may have left a newer table, which never held a flow.
  pins.unpinMap(pinOf(serial + 1));
  if (!own) pins.pinMap(pinOf(serial), dataplane.map('flow_table'));
  pins.pinNextMap(PREVIOUS_SLOT, dataplane.map(PREVIOUS_SLOT));
  pins.promoteNextMap(PREVIOUS_SLOT);
}

/**
 * Sends new flows to the new table, and empties the previous table. Call this once every hook runs the loaded
 * programs.
 */
export async function moveFlows(
  dataplane: Dataplane,
  pins: PinDirectory,
  { serial, previous }: FlowTables,
  log: Logger,
): Promise<void> {
  if (!previous) return;
  updateFlowConfig(dataplane.map('flow_config'), { table: serial });
  // Writing to an array of maps waits for all running programs to end. After that, none can add a flow to the old
  // table.
  await dataplane.map(PREVIOUS_SLOT).setInnerMap(0, previous);
  for (let retries = 0; !(await emptyPrevious(dataplane.program('move_flows'))); retries++) {
    if (retries === 0) log.warn('the new flow table is full; flows stay in the old one until there is room');
    await sleep(RETRY_MS);
  }
  dropPrevious(pins, dataplane.map(PREVIOUS_SLOT), serial);
  previous.close();
}
