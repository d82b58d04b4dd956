// Which flow tables a node has, and how it goes from one to the next under traffic.
//
// A table is pinned under its serial number. For another size, the programs are loaded with a new table and
// with the one in use as their previous one. They find flows in both, but open them in the previous one until
// every hook has switched and flow_config names the new one. Then the old flows are moved, and their table goes.
// After a kill, the serial number in flow_config tells which pin is which.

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

/** The object's maps that belong to one load of the programs. */
export const FLOW_TABLE_MAPS = ['flow_table', PREVIOUS_SLOT];

export interface FlowTables {
  readonly serial: number;
  readonly pages: number;
  /** Undefined where the programs get a new one. */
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

/** For commands. Flows move from the first to the last, so reading in this order misses none. */
export function openFlowTables(pins: PinDirectory): BpfMap[] {
  const serial = serialIn(pins);
  return [serial - 1, serial].flatMap((each) => pins.openMap(pinOf(each)) ?? []);
}

function dropPrevious(pins: PinDirectory, slot: BpfMap, serial: number): void {
  slot.delete(FIRST_SLOT);
  pins.unpinMap(pinOf(serial - 1));
}

/** A flow that changes while it is copied waits for the next walk. False if flows are left, for lack of room. */
async function emptyPrevious(mover: BpfProgram): Promise<boolean> {
  for (let walks = 0; walks < WALKS; walks++) if ((await finishWalk(mover)).open === 0) return true;
  return false;
}

/** The programs have room for one previous table, so the pinned ones first end a resize that was cut short. */
async function endEarlierResize(pins: PinDirectory, serial: number): Promise<boolean> {
  const [mover, slot] = [pins.openProgram('move_flows')!, pins.openMap(PREVIOUS_SLOT)!];
  const isEmpty = await emptyPrevious(mover);
  if (isEmpty) dropPrevious(pins, slot, serial);
  mover.close();
  slot.close();
  return isEmpty;
}

/** The caller closes `own` once the object has it, and `moveFlows` closes `previous`. */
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

/** Before the object is loaded. */
export function prepareObject(object: BpfObject, tables: FlowTables, importsLayout1: boolean): void {
  const pages = [tables.pages, tables.previous?.info().maxEntries ?? 0];
  const slotMasks = pages.map((count) => 2 ** Math.ceil(Math.log2(Math.max(count, 1) * PageSize.FLOWS)) - 1);
  object.setMaxEntries('flow_table', tables.pages);
  if (tables.previous) object.shapeInnerMaps(PREVIOUS_SLOT, tables.previous);
  if (tables.own) object.reuseMap('flow_table', tables.own);
  const sizes = { serial: tables.serial, pages, slotMasks, importsLayout1: Number(importsLayout1) };
  object.setInitialValue('.rodata.flows', flowTableSizes.encode(sizes));
}

/** Before the loaded programs are pinned or attached. */
export async function pinFlowTables(
  dataplane: Dataplane,
  pins: PinDirectory,
  tables: FlowTables,
): Promise<void> {
  const { serial, own, previous } = tables;
  if (previous) await dataplane.map(PREVIOUS_SLOT).setInnerMap(0, previous);
  // A table that never took a flow, from a resize that was cut short.
  pins.unpinMap(pinOf(serial + 1));
  if (!own) pins.pinMap(pinOf(serial), dataplane.map('flow_table'));
  pins.pinNextMap(PREVIOUS_SLOT, dataplane.map(PREVIOUS_SLOT));
  pins.promoteNextMap(PREVIOUS_SLOT);
}

/** Once every hook runs the loaded programs: has new flows go to their own table, and empties the previous one. */
export async function moveFlows(
  dataplane: Dataplane,
  pins: PinDirectory,
  { serial, previous }: FlowTables,
  log: Logger,
): Promise<void> {
  if (!previous) return;
  updateFlowConfig(dataplane.map('flow_config'), { table: serial });
  // The write returns when every program that was running has ended, and with it the last new flow there.
  await dataplane.map(PREVIOUS_SLOT).setInnerMap(0, previous);
  for (let retries = 0; !(await emptyPrevious(dataplane.program('move_flows'))); retries++) {
    if (retries === 0) log.warn('the new flow table is full; flows stay in the old one until there is room');
    await sleep(RETRY_MS);
  }
  dropPrevious(pins, dataplane.map(PREVIOUS_SLOT), serial);
  previous.close();
}
