// Sweeps the flow table. No packet depends on this: it keeps the Services' counters current, and ends the flows
// of pods that are gone.

import { setTimeout as sleep } from 'node:timers/promises';
import { readEvent } from '../dataplane/counters.js';
import type { Dataplane } from '../dataplane/dataplane.js';
import { finishWalk } from '../dataplane/flow-walk.js';
import { Event } from '../dataplane/layout.generated.js';

const INTERVAL_MS = 1000;
/** After a sweep the next waits so many times as long, which bounds their share of a core in a large table. */
const REST_FACTOR = 50;
const LONGEST_REST_MS = 5000;
/** Looking for its pod costs a cache miss for every idle flow, so it is done less often. */
const POD_CHECK_MS = 5000;
/** After so many sweeps of an empty table no fragment is held either, and an idle node is left alone. */
const QUIET_SWEEPS = 5;

/** Only ever rejects. */
export async function keepSweeping(dataplane: Dataplane): Promise<never> {
  let lastStored: bigint | undefined;
  let quietSweeps = 0;
  let podsCheckedAt = 0;
  for (let rest = INTERVAL_MS; ;) {
    await sleep(rest);
    const stored = readEvent(dataplane, Event.FLOW_OPENED) + readEvent(dataplane, Event.FRAGMENT_HELD);
    if (stored !== lastStored) [lastStored, quietSweeps] = [stored, 0];
    if (quietSweeps >= QUIET_SWEEPS) continue;
    const started = performance.now();
    const checksPods = started - podsCheckedAt >= POD_CHECK_MS;
    if (checksPods) podsCheckedAt = started;
    const { open, closed } = await finishWalk(dataplane.program('sweep_flows'), checksPods);
    quietSweeps = open + closed === 0 ? quietSweeps + 1 : 0;
    rest = Math.min(LONGEST_REST_MS, Math.max(INTERVAL_MS, (performance.now() - started) * REST_FACTOR));
  }
}
