// Going back to another proxy: veer takes no new flows, and serves the ones that it has until they end.

import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { whileDraining } from '../compile/node-config.js';
import { readConfig, updateConfig } from '../dataplane/config-map.js';
import { readFlowUsage } from '../dataplane/flow-walk.js';
import { openPinned, type Dataplane } from '../dataplane/dataplane.js';
import { countLayout1Flows } from '../dataplane/layout-1.js';
import { ConfigFlag } from '../layout/layout.generated.js';
import { PinDirectory } from '../dataplane/pins.js';
import { OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { askAgent, withProof } from './socket.js';
import { lockPinDir } from './lock.js';
import { isOnBpffs, requireCapabilities } from './preflight.js';

const POLL_MS = 200;

export type DrainState = 'off' | 'draining' | 'drained' | 'timed out';

/** Waits until no flow is left or the time is up, and logs which. */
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

/** `veer drain`. A running agent goes on following endpoints meanwhile; without one, the pins are enough. */
export async function drainNode(
  pinDir: string,
  timeoutMs: number,
  log: Logger,
): Promise<{ state: DrainState; flows: number }> {
  requireCapabilities(['BPF']);
  if (!existsSync(pinDir) || !isOnBpffs(pinDir) || new PinDirectory(pinDir).storedVersion() === undefined) {
    log.info(`${pinDir} holds no state of veer, so there is nothing to drain`);
    return { state: 'drained', flows: 0 };
  }
  const dataplane = openPinned(pinDir);
  const answer = await withProof(pinDir, (proof) => askAgent(pinDir, { command: 'drain', timeoutMs, proof }));
  if (answer === undefined) {
    const lock = await lockPinDir(
      pinDir,
      "wait until it has started, and run this in the node's network namespace",
    );
    const config = dataplane.map('config');
    updateConfig(config, { flags: whileDraining(readConfig(config).flags) });
    lock.close();
  }
  const state = await awaitDrained(dataplane, new PinDirectory(pinDir), timeoutMs, log);
  return { state, flows: (await readFlowUsage(dataplane)).flows };
}
