// A connection that has been granted a shortcut, packet by packet.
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

/** The steps of a request, the long way by these devices and the short way. */
function waysOf(at, pod, backend, devices) {
  const translated = to(at[backend], 8080);
  return {
    long: [
      ['ingress', pod, 'next', translated],
      ...devices.map((device) => ['egress', device, 'next', undefined, { mark: 0 }]),
    ],
    short: ['ingress', pod, 'redirect', { ...translated, ttl: 63, macs: [DEVICES[devices[0]].peerMac] }],
  };
}

packetTest('packets like one that the stack let through go the short way', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { long, short } = waysOf(at, 'client', 'remote', ['eth0']);
  withinOneTick(() => {
    const { clientPacket, backendPacket } = granted(node, at, 'client');
    node.journey(clientPacket, long[0], ['egress', 'eth0', 'next']);
    node.journey(clientPacket, ...long);
    node.journey(clientPacket, short);
    for (const unlike of [{ payload: Buffer.alloc(9) }, { ttl: 2 }, { flags: TcpFlag.FIN | TcpFlag.ACK }]) {
      node.journey({ ...clientPacket, ...unlike }, long[0]);
    }

    const restored = from(at.clusterIP, 80);
    node.journey(
      backendPacket,
      ['ingress', 'eth0', 'next'],
      ['egress', 'client', 'next', restored, { mark: 0 }],
    );
    node.journey(backendPacket, ['ingress', 'stranger', 'next']);
    node.journey(backendPacket, ['ingress', 'eth0', 'redirect', { ...restored, ttl: 63 }]);
  });
});

packetTest('no shortcut is learnt once the agent has given its lease back', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { long } = waysOf(at, 'client', 'remote', ['eth0']);
  withinOneTick(() => {
    const { clientPacket } = granted(node, at, 'client');
    endLease(node);
    node.journey(clientPacket, ...long);
    node.journey(clientPacket, long[0]);
  });
});

packetTest('a packet that a bridge floods shows no way to go', TCP, async ({ node, at }) => {
  await node.serve(['bridgedLocal']);
  const { long } = waysOf(at, 'bridgedClient', 'bridgedLocal', ['bridgedStranger', 'bridgedLocal']);
  withinOneTick(() => {
    const { clientPacket } = granted(node, at, 'bridgedClient');
    node.journey(clientPacket, ...long);
    node.journey(clientPacket, ...long);
  });
});

packetTest('a hop is good for one tick', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { long, short } = waysOf(at, 'client', 'remote', ['eth0']);
  let packet;
  withinOneTick(() => {
    packet = granted(node, at, 'client').clientPacket;
    node.journey(packet, ...long);
    node.journey(packet, short);
  });
  await sleep(160);
  node.journey(packet, long[0]);
});

packetTest('a reset that the egress hook would turn back is dropped', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { clientPacket } = granted(node, at, 'client');
  const seq = (clientPacket.seq + 2 ** 31) >>> 0;
  node.journey({ ...clientPacket, flags: TcpFlag.RST, seq }, ['ingress', 'client', 'drop forged_source']);
});

packetTest(
  'without conntrack, TCP keeps to the long way',
  { ...TCP, objects: [PLAIN_OBJECT] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    const { long } = waysOf(at, 'client', 'remote', ['eth0']);
    const { clientPacket } = granted(node, at, 'client');
    for (let round = 0; round < 3; round++) node.journey(clientPacket, ...long);
  },
);
