// Starts agents that die at chosen writes (see faults.js).
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { SCRATCH, until } from '../../lab/index.js';
import { START_POLL_MS } from '../../lab/node.js';
import { IS_LONG_RUN } from '../long.js';
import { withFaults } from './with-faults.js';

/**
 * Each agent gets one write further than the last, until one has nothing new to write. Returns the writes. Each start
 * verifies the programs anew, so a short run dies only at the `decisive` writes, if there is such a list of patterns.
 */
export async function killAtEachWrite(
  node,
  name,
  { afterDeath, isDone = () => true, decisive = [], ...options },
) {
  const isShort = !IS_LONG_RUN && !process.env.VEER_KILL_EVERY_WRITE;
  const only = isShort ? decisive.map(({ source }) => source).join('|') : '';
  const journal = join(SCRATCH, name);
  writeFileSync(journal, '');
  for (;;) {
    const env = withFaults({ VEER_TEST_KILL: journal, VEER_TEST_KILL_ONLY: only });
    const agent = await node.startVeer({ ...options, env, ready: false });
    await until(
      'the agent to die or be ready',
      async () => !agent.running || ((await node.health()).status === 200 && isDone()),
      { timeout: 120_000, interval: START_POLL_MS },
    );
    if (agent.running) break;
    assert.equal((await agent.exited).signal, 'SIGKILL', agent.logs);
    await afterDeath?.();
  }
  await node.startVeer(options);
  return readFileSync(journal, 'utf8');
}

export async function killAtWrite(node, write, options) {
  const agent = await node.startVeer({
    ...options,
    env: withFaults({ VEER_TEST_KILL_AT: write }),
    ready: false,
  });
  await until(`the agent to die at "${write}"`, () => !agent.running, { timeout: 120_000 });
  assert.equal((await agent.exited).signal, 'SIGKILL', agent.logs);
}
