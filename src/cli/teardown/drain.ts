// `veer drain`: stops the node from taking new flows, and waits for the open flows to end.

import { existsSync } from 'node:fs';
import { whileDraining } from '../../compile/node-config.js';
import { awaitDrained, type DrainState } from '../../control/drain.js';
import { lockPinDir } from '../../control/lock.js';
import { isOnBpffs, requireCapabilities } from '../../control/preflight.js';
import { askAgent, withProof } from '../../control/socket.js';
import { readConfig, updateConfig } from '../../dataplane/config-map.js';
import { openPinned } from '../../dataplane/dataplane.js';
import { readFlowUsage } from '../../dataplane/flow-walk.js';
import { PinDirectory } from '../../dataplane/pins.js';
import type { Logger } from '../../support/log.js';

/** A running agent keeps following endpoints during the drain. Without an agent, this writes the flag itself. */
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
