// How many outside connections one node can masquerade to a single backend, and what happens past that.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { readFlowUsage } from '../../dist/dataplane/flow-walk.js';
import { ADDRESSES, OBJECTS, PacketNode } from '../support/packet/harness.js';
import { masqueradedSteps } from '../support/packet/masqueraded.js';
import { converse } from '../support/packet/stream.js';

const at = ADDRESSES[4];
const CONNECTIONS = 50_000;
const SOURCE_PORTS = 65_536 - 1024 - 2768;

test('50,000 connections share one backend, and running out of ports has its own counter', async () => {
  const node = await PacketNode.load(OBJECTS[0], { maxFlows: 131_072 });
  await node.serve(['remote']);
  // Both clients use the same ports, so half of the connections need another source port.
  const clients = [at.outside, at.otherOutside].map((client) => masqueradedSteps(at, client));
  const handshakes = clients.map(({ syn, synAck, ack }) => [...syn, ...synAck, ack[0]]);
  const portOf = (index) => 2000 + (index >> 1);
  const ports = new Set();
  const connect = (index) => {
    const steps = handshakes[index % 2];
    const port = converse(node.runner, steps.slice(0, -1), portOf(index));
    if (port) converse(node.runner, steps.slice(-1), portOf(index));
    ports.add(port);
    return port;
  };

  let index = 0;
  while (index < CONNECTIONS) connect(index++);
  assert.deepEqual([ports.size, ports.has(0), node.newDrops()], [CONNECTIONS, false, {}]);
  assert.deepEqual(await readFlowUsage(node), { flows: CONNECTIONS, halfOpen: 0 });

  let refused = 0;
  while (refused < 20) if (!connect(index++)) refused++;
  assert.deepEqual(node.newDrops(), { no_source_port: refused });
  assert.equal(ports.size - 1, index - refused, 'a port was given out twice');
  assert.ok(ports.size > 0.95 * SOURCE_PORTS, `only ${ports.size} ports were found`);

  // The ports of closed flows are taken over before those flows expire.
  for (let old = 0; old < 8000; old++) converse(node.runner, clients[old % 2].reset, portOf(old));
  for (let more = 0; more < 4000; more++) assert.notEqual(connect(index++), 0);
});
