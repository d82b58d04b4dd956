// Reads and writes the single entry of the `config` map.

import type { BpfMap } from '../native/addon.js';
import { config, type Config } from '../layout/layout.generated.js';
import { FIRST_SLOT } from './pins.js';

const LAST_EPOCH = 0xffff_ffff;

export function readConfig(map: BpfMap): Config {
  return config.read(map.lookup(FIRST_SLOT)!, 0);
}

export function updateConfig(map: BpfMap, changes: Partial<Config>): void {
  const stored = map.lookup(FIRST_SLOT)!;
  const wanted = config.encode({ ...config.read(stored, 0), ...changes });
  if (!wanted.equals(stored)) map.update(FIRST_SLOT, wanted);
}

/** Whether an agent ever wrote all the Services. The epoch is first raised at that point, and never returns to 0. */
export function wasProgrammed(map: BpfMap): boolean {
  return readConfig(map).epoch !== 0;
}

export function announcePortRanges(map: BpfMap, exist: boolean): void {
  updateConfig(map, { hasPortRanges: Number(exist) });
}

/** Makes each UDP flow check, at its next packet, that its frontend and backend still exist. */
export function raiseEpoch(map: BpfMap): void {
  updateConfig(map, { epoch: (readConfig(map).epoch % LAST_EPOCH) + 1 });
}
