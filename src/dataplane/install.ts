// Pins the loaded maps and programs. The agent may be killed after any step: the old programs keep working with
// their own maps, and the next start continues from the pins.

import { addon } from '../native/addon.js';
import type { Logger } from '../support/log.js';
import { updateConfig, wasProgrammed } from './config-map.js';
import { mergeLateWrites } from './copy.js';
import { moveFlows, pinFlowTables } from './flow-tables.js';
import { finishWalk } from './flow-walk.js';
import { countLayout1Flows, importFlows, Layout1Hooks } from './layout-1.js';
import { LAYOUT } from '../layout/version.js';
import { PageSize } from '../layout/layout.generated.js';
import type { Loaded } from './load.js';
import { RESIZABLE_NAMES } from './resizable-maps.js';
import { countEntries } from './row-map.js';
import { limitOf, shareOf, tooSmall } from './sizes.js';

/** Left by a layout 1 agent that was killed during a resize. Its programs write to this map until the hooks switch. */
const PREVIOUS_AFFINITIES = 'affinities_previous';
/** Pinned for the commands that read a node, and for a start that finds an interrupted resize. */
const PINNED_PROGRAMS = ['explain', 'sweep_flows', 'move_flows'];

/** Counts the flows that must move into a new table. */
async function countMovingFlows({ pins, flowTables, storedVersion }: Loaded): Promise<number> {
  if (storedVersion === 1) return countLayout1Flows(pins);
  const sweeper = flowTables.own ? undefined : pins.openProgram('sweep_flows');
  const walk = sweeper && (await finishWalk(sweeper));
  sweeper?.close();
  return walk ? walk.open - walk.halfOpen : 0;
}

/** Throws if the node's entries exceed the limits. Nothing that packets depend on has changed at that point. */
async function requireCapacity(loaded: Loaded): Promise<void> {
  const { dataplane, limits } = loaded;
  const flows = await countMovingFlows(loaded);
  if (flows > limits.maxFlows) throw tooSmall('flows', `${flows} flows`);
  // Affinities are exempt, because they are simply evicted when they do not fit.
  for (const name of RESIZABLE_NAMES.filter((each) => each !== 'affinities')) {
    const [map, limit] = [dataplane.map(name), limitOf(name, limits)];
    if (map.info().maxEntries > limit && (await countEntries(map)) > limit)
      throw tooSmall(name, `the ${name} map`);
  }
}

function pinNewMaps({ dataplane, pins, unpinned }: Loaded): void {
  if (unpinned.has('config')) {
    updateConfig(dataplane.map('config'), {
      layoutVersion: LAYOUT.version,
      netnsCookie: addon().netnsCookie(),
      layout1Hooks: Layout1Hooks.NONE,
    });
    pins.pinMap('config', dataplane.map('config'));
  }
  for (const [name, map] of unpinned) if (name !== 'config') pins.pinMap(name, map);
}

/** After this the hooks may switch to the loaded programs. Then call `collectOldAffinities` and `collectOldFlows`. */
export async function install(loaded: Loaded): Promise<void> {
  const { dataplane, pins, limits, resizable, flowTables } = loaded;
  await requireCapacity(loaded);
  pins.promoteLayout1Pins();
  pinNewMaps(loaded);
  await resizable.adopt(wasProgrammed(dataplane.map('config')));
  await pinFlowTables(dataplane, pins, flowTables);
  for (const name of PINNED_PROGRAMS) pins.replaceProgram(name, dataplane.program(name));
  const maxFlows = flowTables.pages * PageSize.FLOWS;
  const { maxFrontends, maxBackends, maxAffinity } = limits;
  updateConfig(dataplane.map('config'), {
    layoutVersion: LAYOUT.version,
    maxFlows,
    maxHalfOpen: shareOf(maxFlows),
    maxFrontends,
    maxBackends,
    maxAffinity,
  });
}

/** Merges in the affinities from PREVIOUS_AFFINITIES. This must finish before the affinity map is resized. */
export async function collectOldAffinities({ dataplane, pins }: Loaded): Promise<void> {
  const old = pins.openMap(PREVIOUS_AFFINITIES);
  if (!old) return;
  await mergeLateWrites('affinities', old, dataplane.map('affinities'));
  pins.unpinMap(PREVIOUS_AFFINITIES);
  old.close();
}

/** Moves the flows from a table of an earlier size or layout into the current table, and frees the old table. */
export async function collectOldFlows({ dataplane, pins, flowTables }: Loaded, log: Logger): Promise<void> {
  await moveFlows(dataplane, pins, flowTables, log);
  await importFlows(dataplane, pins, log);
}
