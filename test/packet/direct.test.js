// A new flow must not take the tuple of a direct connection, which is one that passes untranslated. These tests
// make no conntrack entry or socket, so the programs have only their own map of direct connections to go by.
import assert from 'node:assert/strict';
import { slotKey } from '../../dist/dataplane/counters.js';
import { PLAIN_OBJECT } from '../../dist/dataplane/load.js';
import {
  answer,
  BACKEND_PORT,
  DEVICES,
  frameOf,
  opening,
  packetTest,
  TcpFlag,
} from '../support/packet/harness.js';
import { converse } from '../support/packet/stream.js';

const { FIN, RST, PSH, ACK } = TcpFlag;
const TCP = { protocols: ['tcp'] };
const ONE_CASE = { families: [4], protocols: ['tcp'] };

/** Moves the last packet of every direct connection into the past. Each has a fingerprint and then a second. */
function backdateDirect(node, seconds) {
  const value = node.map('sightings').lookup(slotKey(0));
  for (let at = 4; at < value.length; at += 8)
    if (value.readUInt32LE(at)) value.writeUInt32LE(value.readUInt32LE(at) - seconds, at);
  node.map('sightings').update(slotKey(0), value);
}

/** Sends the opening packet of a pod's connection to the backend's own address. */
function goDirect(node, at, protocol, rest) {
  const packet = opening(protocol, at.client, at.remote, BACKEND_PORT, rest);
  node.traverse(packet, ['ingress', 'client', 'next']);
  return packet;
}

/** Opens a flow through the Service from `sourcePort`, and tells whether the backend sees that same port. */
function flowKeepsPort(node, at, { protocol, sourcePort }) {
  const packet = opening(protocol, at.client, at.clusterIP, 80, { sourcePort });
  node.run('ingress', 'client', packet);
  return node.flowOf(packet).innerPort === sourcePort;
}

packetTest('a flow takes another port than a direct connection has', async ({ node, at, protocol }) => {
  await node.serve(['remote']);
  const direct = goDirect(node, at, protocol);
  assert.equal(flowKeepsPort(node, at, { protocol, sourcePort: 2000 }), true);
  assert.equal(flowKeepsPort(node, at, direct), false);
  node.traverse(answer(direct), ['ingress', 'eth0', 'next'], ['egress', 'client', 'next']);
});

packetTest(
  'a direct connection that is older than the hooks is recognised by its data packets',
  TCP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    assert.equal(flowKeepsPort(node, at, goDirect(node, at, 'tcp', { flags: PSH | ACK })), false);
  },
);

packetTest(
  "the node's flow avoids what the CNI masqueraded, with no conntrack to ask",
  { objects: [PLAIN_OBJECT] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const masqueraded = opening(protocol, at.node, at.remote, BACKEND_PORT);
    node.run('egress', 'eth0', masqueraded, { cameBy: DEVICES.client.ifindex });
    const { sourcePort } = masqueraded;
    const own = opening(protocol, at.node, at.clusterIP, 80, { sourcePort });
    node.run('egress', 'eth0', own);
    assert.notEqual(node.flowOf(own).masqueradePort, sourcePort);
  },
);

packetTest('a flood of UDP does not evict an idle direct connection', ONE_CASE, async ({ node, at }) => {
  await node.serve(['remote']);
  const idle = goDirect(node, at, 'tcp');
  // The oldest connection is the first to be evicted.
  backdateDirect(node, 1);
  // This is three times as many UDP connections as the map holds.
  for (let port = 1; port <= 3; port++) {
    const datagram = frameOf('ingress', 'otherPod', opening('udp', at.otherPod, at.remote, port));
    const steps = [['ingress', DEVICES.otherPod, datagram, true]];
    for (let sourcePort = 1; sourcePort < 65_536; sourcePort++) converse(node.runner, steps, sourcePort);
  }
  assert.equal(flowKeepsPort(node, at, idle), false);
});

packetTest('the port is free once the direct connection has ended', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  for (const flags of [FIN | PSH | ACK, RST]) {
    const direct = goDirect(node, at, 'tcp');
    node.run('ingress', 'eth0', answer(direct, { flags }));
    node.run('ingress', 'client', { ...direct, flags: ACK });
    assert.equal(flowKeepsPort(node, at, direct), true);
  }
});

packetTest(
  'the port is free once both ends have been silent for the idle timeout',
  ONE_CASE,
  async ({ node, at }) => {
    await node.serve(['remote']);
    node.configure({ udpIdleTimeoutMs: 5000 });
    const [silent, answered, tcp] = ['udp', 'udp', 'tcp'].map((protocol) => goDirect(node, at, protocol));
    backdateDirect(node, 6);
    assert.equal(flowKeepsPort(node, at, silent), true);
    assert.equal(flowKeepsPort(node, at, tcp), false);
    node.run('ingress', 'eth0', answer(answered));
    assert.equal(flowKeepsPort(node, at, answered), false);
  },
);

packetTest("a flow's own replies do not cost the next flow its port", TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const first = opening('tcp', at.client, at.clusterIP, 80, { sourcePort: 2000 });
  const reply = answer({ ...first, destination: at.remote, destinationPort: BACKEND_PORT });
  node.run('ingress', 'client', first);
  node.run('ingress', 'eth0', reply);
  node.run('egress', 'client', reply);
  node.run('ingress', 'client', answer(answer(first), { flags: RST }));
  assert.equal(flowKeepsPort(node, at, first), true);
});
