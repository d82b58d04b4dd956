// The agent with no more capabilities than the chart grants. It runs in a guest; see oldest.test.js.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { assertPaths } from '../lab/paths.js';
import { buildStar, CONFINED, pathsTo, PROTOCOLS } from './star.js';

test('a confined agent serves a pod, the node and outside', async (t) => {
  const star = await buildStar(['veth']);
  t.after(star.close);
  const {
    node,
    client,
    pod,
    machines: [outside],
  } = star;
  await star.startVeer({ wrapper: CONFINED });
  const paths = [
    pathsTo(pod, client),
    pathsTo(outside, client),
    pathsTo(pod, node),
    pathsTo(pod, outside, node.ip),
  ];
  await assertPaths(paths.flat(), { protocols: PROTOCOLS });
  assert.equal(await node.metric('veer_hooked_devices'), 4);
});
