// Flows survive a move to a flow table of another size.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { readFlowUsage } from '../../dist/dataplane/flow-walk.js';
import { backendOf, Connection } from '../support/packet/connection.js';
import { audit, flowsOf } from '../support/packet/flow-table.js';
import { ADDRESSES, OBJECTS, PacketNode, to } from '../support/packet/harness.js';

test('flows are served from both tables during a resize, and all arrive in the new one', async () => {
  const node = await PacketNode.load(OBJECTS[1], { maxFlows: 256 });
  const open = () =>
    [4, 6].flatMap((family) =>
      ['tcp', 'udp', 'sctp'].map((protocol) => new Connection(node, ADDRESSES[family], protocol)),
    );
  await node.serve(['remote']);
  const old = open();
  const previous = node.table;
  await node.beginResize(64);
  await node.serve(['remote', 'otherRemote']);
  const early = open();
  assert.deepEqual([flowsOf(previous).length, node.flows().length], [12, 0]);
  node.openFlowsInOwnTable();
  const all = [...old, ...early, ...open()].map((connection) => connection.establish());
  assert.deepEqual([flowsOf(previous).length, node.flows().length], [12, 6]);
  assert.deepEqual(await readFlowUsage(node), { flows: 18, halfOpen: 0 });

  // A tuple that is reserved in the previous table is not available in the new one.
  const direct = { ...old[0].first, ...to(old[0].backend, 8080) };
  node.run('ingress', 'client', direct);
  assert.notEqual(node.flowOf(direct).innerPort, direct.sourcePort);

  await node.finishResize();
  assert.deepEqual(flowsOf(previous), []);
  for (const connection of all) {
    assert.equal(backendOf(node, connection.clientPacket), connection.backend);
    assert.ok(connection.isTranslated());
  }
  [previous, node.table].forEach(audit);
});
