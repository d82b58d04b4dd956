// Pins what was loaded, and carries state into maps of another size or layout. The agent may be killed after
// any step: the old programs go on with the maps that they have, and the next start picks up from the pins.

import { setTimeout as sleep } from 'node:timers/promises';
import { addon } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { updateConfig } from './config-map.js';
import { copyEntries, mergeAffinities } from './copy.js';
import { readFlowUsage } from './counters.js';
import type { MapName } from './dataplane.js';
import { moveFlows, rememberFlowTable, useFlowTable } from './flow-move.js';
import type { Loaded } from './load.js';
import { SIZE_FLAGS } from './sizes.js';

const PREVIOUS_AFFINITIES = 'affinities_previous';
const MOVE_RETRY_MS = 1000;

function tooSmall(map: string, detail: string): OperatorError {
  const flag = SIZE_FLAGS[map] ?? 'the size';
  return new OperatorError(`${flag} is too small for what this node holds (${detail})`, `raise ${flag}`);
}

/** Only writes to maps that nothing uses yet, so a refusal leaves the node untouched. */
async function fillNewMaps({ dataplane, outdated, limits }: Loaded): Promise<void> {
  const { flows } = readFlowUsage(dataplane);
  if (outdated.has('flows') && flows > limits.maxFlows) throw tooSmall('flows', `${flows} flows`);
  for (const [name, old] of outdated) {
    if (name === 'flows') continue;
    try {
      await copyEntries(old, dataplane.map(name as MapName));
    } catch (error) {
      throw codeOf(error) === 'E2BIG' ? tooSmall(name, `the ${name} map`) : error;
    }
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
  const { pins, outdated } = loaded;
  const flows = outdated.get('flows')?.map;
  if (flows) {
    // There is room for one previous table, so a move that was cut short comes first.
    useFlowTable(loaded, flows);
    if (!(await moveFlows(loaded))) throw tooSmall('flows', 'an earlier move has not ended');
    rememberFlowTable(loaded, flows);
  }
  const affinities = outdated.get('affinities');
  if (affinities && !affinities.convert) {
    const earlier = pins.openMap(PREVIOUS_AFFINITIES);
    if (!earlier) pins.pinMap(PREVIOUS_AFFINITIES, affinities.map);
    earlier?.close();
  }
}

/** After this the hooks may switch to the loaded programs. Then call `retireOldMaps`. */
export async function install(loaded: Loaded): Promise<void> {
  const { dataplane, pins, outdated, version, storedVersion, limits } = loaded;
  await fillNewMaps(loaded);
  if (storedVersion !== undefined) pins.promote(storedVersion);
  pinNewMaps(loaded);
  await rememberOldMaps(loaded);

  for (const name of outdated.keys()) pins.stageMap(name, version, dataplane.map(name as MapName));
  updateConfig(dataplane.map('config'), { layoutVersion: version });
  pins.promote(version);

  useFlowTable(loaded, dataplane.map('flows'));
  const { maxFlows } = limits;
  updateConfig(dataplane.map('config'), { maxFlows, maxHalfOpen: Math.ceil(maxFlows / 2) });
  pins.replaceProgram('explain', version, dataplane.program('explain'));
}

/** Collects what the old programs wrote until the hooks switched, and lets go of the old maps. */
export async function retireOldMaps(loaded: Loaded, log: Logger): Promise<void> {
  const { dataplane, pins, outdated } = loaded;
  const pinned = pins.openMap(PREVIOUS_AFFINITIES);
  for (const old of [pinned && { map: pinned, convert: undefined }, outdated.get('affinities')]) {
    if (old) await mergeAffinities(old, dataplane.map('affinities'));
  }
  pins.unpinMap(PREVIOUS_AFFINITIES);
  pinned?.close();
  for (const { map } of outdated.values()) map.close();

  for (let attempt = 0; !(await moveFlows(loaded)); attempt++) {
    if (attempt === 0) log.warn('the new flow table is full; flows stay in the old one until there is room');
    await sleep(MOVE_RETRY_MS);
  }
}
