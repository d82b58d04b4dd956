// The agent with no more capabilities than the chart grants. It runs in a guest; see oldest.test.js.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { outcomeOf } from '../lab/client.js';
import { assertPaths } from '../lab/paths.js';
import { releasedVeer } from '../lab/tools.js';
import { buildStar, CONFINED, pathsTo, PROTOCOLS, TIMEOUT } from './star.js';

test('a confined agent takes over from the first release, and serves a pod, the node and outside', async (t) => {
  const star = await buildStar(['veth']);
  t.after(star.close);
  const {
    node,
    client,
    pod,
    machines: [outside],
  } = star;
  await star.startVeer({ wrapper: CONFINED, command: releasedVeer('0a21970') });
  const paths = [
    pathsTo(pod, client),
    pathsTo(outside, client),
    pathsTo(pod, node),
    pathsTo(pod, outside, node.ip),
  ];
  const held = await Promise.all(
    paths.flat().map(({ from, to, port }) => from.connect(Object.values(to)[0], port, { timeout: TIMEOUT })),
  );
  await star.startVeer({ wrapper: CONFINED });
  assert.deepEqual(
    await Promise.all(held.map(async (connection) => outcomeOf(await connection.check()))),
    paths.flat().map(({ reaches }) => reaches.name),
  );
  await assertPaths(paths.flat(), { protocols: PROTOCOLS });
  assert.equal(await node.metric('veer_hooked_devices'), 4);
});
