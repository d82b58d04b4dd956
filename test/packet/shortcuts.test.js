// Which packets of a connection that has been granted a shortcut skip the stack.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { endLease } from '../../dist/dataplane/firewall-map.js';
import { shortcutOffer } from '../../dist/layout/layout.generated.js';
import { CONNTRACK_OBJECT, PLAIN_OBJECT } from '../../dist/dataplane/load.js';
import { Connection } from '../support/packet/connection.js';
import { DEVICES, from, packetTest, TcpFlag, to, withinOneTick } from '../support/packet/harness.js';

const TCP = { protocols: ['tcp'], objects: [CONNTRACK_OBJECT] };

function granted(node, at, pod) {
  const connection = new Connection(node, at, 'tcp', pod).establish();
  const { flow, first } = connection;
  const original = { ...first, protocol: flow.protocol };
  const tracked = { ...original, ...to(flow.backend, flow.backendPort) };
  const data = shortcutOffer.encode({ flow: { original, created: flow.created }, tracked, granted: 1 });
  assert.equal(node.program('grant_shortcut').testRun({ data }).retval, 1);
  return connection;
}

/** The steps of a request: `stack` leaves by each of `devices`, and `shortcut` is redirected to the first. */
function requestSteps(at, pod, backend, devices) {
  const translated = to(at[backend], 8080);
  return {
    stack: [
      ['ingress', pod, 'next', translated],
      ...devices.map((device) => ['egress', device, 'next', undefined, { mark: 0 }]),
    ],
    shortcut: ['ingress', pod, 'redirect', { ...translated, ttl: 63, macs: [DEVICES[devices[0]].peerMac] }],
  };
}

packetTest('packets like one that netfilter accepted take the shortcut', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { stack, shortcut } = requestSteps(at, 'client', 'remote', ['eth0']);
  withinOneTick(() => {
    const { clientPacket, backendPacket } = granted(node, at, 'client');
    node.traverse(clientPacket, stack[0], ['egress', 'eth0', 'next']);
    node.traverse(clientPacket, ...stack);
    node.traverse(clientPacket, shortcut);
    for (const unlike of [{ payload: Buffer.alloc(9) }, { ttl: 2 }, { flags: TcpFlag.FIN | TcpFlag.ACK }]) {
      node.traverse({ ...clientPacket, ...unlike }, stack[0]);
    }

    const restored = from(at.clusterIP, 80);
    node.traverse(
      backendPacket,
      ['ingress', 'eth0', 'next'],
      ['egress', 'client', 'next', restored, { mark: 0 }],
    );
    node.traverse(backendPacket, ['ingress', 'otherPod', 'next']);
    node.traverse(backendPacket, ['ingress', 'eth0', 'redirect', { ...restored, ttl: 63 }]);
  });
});

packetTest('no shortcut is learnt once the agent has ended its lease', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { stack } = requestSteps(at, 'client', 'remote', ['eth0']);
  withinOneTick(() => {
    const { clientPacket } = granted(node, at, 'client');
    endLease(node);
    node.traverse(clientPacket, ...stack);
    node.traverse(clientPacket, stack[0]);
  });
});

packetTest('no next hop is cached from a packet that a bridge floods', TCP, async ({ node, at }) => {
  await node.serve(['bridgedLocal']);
  const { stack } = requestSteps(at, 'bridgedClient', 'bridgedLocal', ['bridgedOther', 'bridgedLocal']);
  withinOneTick(() => {
    const { clientPacket } = granted(node, at, 'bridgedClient');
    node.traverse(clientPacket, ...stack);
    node.traverse(clientPacket, ...stack);
  });
});

packetTest('a cached next hop expires after one tick', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { stack, shortcut } = requestSteps(at, 'client', 'remote', ['eth0']);
  let packet;
  withinOneTick(() => {
    packet = granted(node, at, 'client').clientPacket;
    node.traverse(packet, ...stack);
    node.traverse(packet, shortcut);
  });
  await sleep(160);
  node.traverse(packet, stack[0]);
});

packetTest(
  'a reset with its top sequence bit flipped is dropped, or the egress hook would make it valid',
  TCP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const { clientPacket } = granted(node, at, 'client');
    const seq = (clientPacket.seq + 2 ** 31) >>> 0;
    node.traverse({ ...clientPacket, flags: TcpFlag.RST, seq }, ['ingress', 'client', 'drop forged_source']);
  },
);

packetTest(
  'without conntrack, TCP stays on the stack path',
  { ...TCP, objects: [PLAIN_OBJECT] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    const { stack } = requestSteps(at, 'client', 'remote', ['eth0']);
    const { clientPacket } = granted(node, at, 'client');
    for (let round = 0; round < 3; round++) node.traverse(clientPacket, ...stack);
  },
);
