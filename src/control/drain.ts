// The wait that the agent and `veer drain` share. While draining, veer leaves new flows to another proxy, and
// serves its open flows until they end.

import { setTimeout as sleep } from 'node:timers/promises';
import { readConfig } from '../dataplane/config-map.js';
import { readFlowUsage } from '../dataplane/flow-walk.js';
import type { Dataplane } from '../dataplane/dataplane.js';
import { countLayout1Flows } from '../dataplane/layout-1.js';
import { ConfigFlag } from '../layout/layout.generated.js';
import type { PinDirectory } from '../dataplane/pins.js';
import { OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';

const POLL_MS = 200;

export type DrainState = 'off' | 'draining' | 'drained' | 'timed out';

/** Waits until no flow is left or the time is up, and logs the outcome. */
export async function awaitDrained(
  dataplane: Dataplane,
  pins: PinDirectory,
  timeoutMs: number,
  log: Logger,
): Promise<DrainState> {
  const deadline = performance.now() + timeoutMs;
  const usage = async () => {
    const waiting = countLayout1Flows(pins);
    const { flows, halfOpen } = await readFlowUsage(dataplane);
    return { flows: waiting + flows, halfOpen };
  };
  log.info(await usage(), 'draining: new flows are left to the other proxy');
  for (; ; await sleep(POLL_MS)) {
    if (!(readConfig(dataplane.map('config')).flags & ConfigFlag.DRAINING)) {
      throw new OperatorError('an agent has started and takes new flows again', 'stop it, and drain again');
    }
    const { flows } = await usage();
    if (flows === 0) {
      log.info('drained: no flow is left, so "veer cleanup" breaks nothing');
      return 'drained';
    }
    if (performance.now() >= deadline) {
      log.warn({ flows }, 'the time to drain is up; "veer cleanup" will break the flows that are left');
      return 'timed out';
    }
  }
}
