// Pins what was loaded, and carries state into a flow table of another size. The agent may be killed after
// any step: the old programs go on with the maps that they have, and the next start picks up from the pins.

import { setTimeout as sleep } from 'node:timers/promises';
import { addon } from '../native/addon.js';
import { OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { updateConfig, wasProgrammed } from './config-map.js';
import { mergeLateWrites } from './copy.js';
import { readFlowUsage } from './counters.js';
import { moveFlows, rememberFlowTable, useFlowTable } from './flow-move.js';
import type { Loaded } from './load.js';
import { RESIZABLE_NAMES } from './resizable-maps.js';
import { countEntries } from './row-map.js';
import { limitOf, SIZE_FLAGS } from './sizes.js';

/** Left by an agent of layout 1 that was killed in a resize. Its programs write there until the hooks switch. */
const PREVIOUS_AFFINITIES = 'affinities_previous';
const MOVE_RETRY_MS = 1000;

function tooSmall(map: string, detail: string): OperatorError {
  const flag = SIZE_FLAGS[map] ?? 'the size';
  return new OperatorError(`${flag} is too small for what this node holds (${detail})`, `raise ${flag}`);
}

/** Only reads, so a refusal leaves the node untouched. */
async function requireRoom({ dataplane, outdated, limits }: Loaded): Promise<void> {
  const { flows } = readFlowUsage(dataplane);
  if (outdated.has('flows') && flows > limits.maxFlows) throw tooSmall('flows', `${flows} flows`);
  // Affinities are forgotten when they do not fit.
  for (const name of RESIZABLE_NAMES.filter((each) => each !== 'affinities')) {
    const [map, limit] = [dataplane.map(name), limitOf(name, limits)];
    if (map.info().maxEntries > limit && (await countEntries(map)) > limit)
      throw tooSmall(name, `the ${name} map`);
  }
}

function pinNewMaps({ dataplane, pins, unpinned, version }: Loaded): void {
  if (unpinned.has('config')) {
    updateConfig(dataplane.map('config'), { layoutVersion: version, netnsCookie: addon().netnsCookie() });
    pins.pinMap('config', dataplane.map('config'));
  }
  for (const [name, map] of unpinned) if (name !== 'config') pins.pinMap(name, map);
}

async function rememberOldMaps(loaded: Loaded): Promise<void> {
  const flows = loaded.outdated.get('flows');
  if (flows) {
    // There is room for one previous table, so a move that was cut short comes first.
    useFlowTable(loaded, flows);
    if (!(await moveFlows(loaded))) throw tooSmall('flows', 'an earlier move has not ended');
    rememberFlowTable(loaded, flows);
  }
}

/** After this the hooks may switch to the loaded programs. Then call `collectOldAffinities` and `retireOldMaps`. */
export async function install(loaded: Loaded): Promise<void> {
  const { dataplane, pins, outdated, version, limits, resizable } = loaded;
  await requireRoom(loaded);
  pins.promoteLayout1Pins();
  pinNewMaps(loaded);
  await resizable.adopt(wasProgrammed(dataplane.map('config')));
  await rememberOldMaps(loaded);

  if (outdated.has('flows')) {
    pins.pinNextMap('flows', dataplane.map('flows'));
    pins.promoteNextMap('flows');
  }
  const { maxFrontends, maxBackends, maxAffinity } = limits;
  updateConfig(dataplane.map('config'), { layoutVersion: version, maxFrontends, maxBackends, maxAffinity });

  useFlowTable(loaded, dataplane.map('flows'));
  const { maxFlows } = limits;
  updateConfig(dataplane.map('config'), { maxFlows, maxHalfOpen: Math.ceil(maxFlows / 2) });
  pins.replaceProgram('explain', dataplane.program('explain'));
}

/** It must end before the table is resized. */
export async function collectOldAffinities({ dataplane, pins }: Loaded): Promise<void> {
  const old = pins.openMap(PREVIOUS_AFFINITIES);
  if (!old) return;
  await mergeLateWrites('affinities', old, dataplane.map('affinities'));
  pins.unpinMap(PREVIOUS_AFFINITIES);
  old.close();
}

/** Lets go of the maps that only the old programs used. */
export async function retireOldMaps(loaded: Loaded, log: Logger): Promise<void> {
  for (const map of loaded.outdated.values()) map.close();

  for (let attempt = 0; !(await moveFlows(loaded)); attempt++) {
    if (attempt === 0) log.warn('the new flow table is full; flows stay in the old one until there is room');
    await sleep(MOVE_RETRY_MS);
  }
}
