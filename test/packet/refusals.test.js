// Packets that are refused or dropped: the verdict, the drop counter, and the answer that the sender gets.
import assert from 'node:assert/strict';
import { scanMap } from '../../dist/native/scan.js';
import {
  answer,
  DEVICES,
  icmpError,
  NODE_PORT,
  opening,
  packetTest,
  TcpFlag,
  to,
} from '../support/packet/harness.js';
import { NARROW_MTU } from '../support/packet/network.js';

const { RST, ACK } = TcpFlag;
const QUOTE_BYTES = 248;

const errorAbout = (packet, type, rest) => ({
  becomes: icmpError(type, packet.destination, packet, { quoteBytes: QUOTE_BYTES, ...rest }),
});

function refusalOf(packet) {
  if (packet.protocol !== 'tcp') return errorAbout(packet, 'port unreachable');
  const ack = packet.seq + 1 + (packet.payload?.length ?? 0);
  const numbers =
    packet.flags & ACK ? { flags: RST, seq: packet.ack, ack: 0 } : { flags: RST | ACK, seq: 0, ack };
  return { becomes: answer(packet, { ...numbers, window: 0 }) };
}

packetTest(
  'a Service without backends refuses pods, the node and outside',
  async ({ node, at, family, protocol }) => {
    await node.serve([]);
    const odd = family === 4 ? { options: Buffer.alloc(12, 1) } : { extensions: [{ type: 60 }] };
    for (const shape of [{}, odd, { payload: Buffer.alloc(1001, 'x') }]) {
      for (const [hook, device, source, destination, port] of [
        ['ingress', 'client', at.client, at.clusterIP, 80],
        ['ingress', 'eth0', at.outside, at.node, NODE_PORT],
        ['egress', 'eth0', at.node, at.loadBalancer, 80],
      ]) {
        const packet = opening(protocol, source, destination, port, shape);
        const macs =
          hook === 'ingress' ? [DEVICES[device].peerMac, DEVICES[device].mac] : [DEVICES[device].mac];
        node.traverse(
          packet,
          [hook, device, 'redirect no_backend', { ...refusalOf(packet), macs }],
          [hook === 'ingress' ? 'egress' : 'ingress', device, 'next'],
        );
      }
    }
    assert.deepEqual(node.flows(), []);
  },
);

packetTest('no refusal goes to a multicast or unspecified source', async ({ node, at, family, protocol }) => {
  await node.serve([]);
  for (const source of { 4: ['224.0.0.1', '0.0.0.0', '255.255.255.255'], 6: ['ff02::1', '::'] }[family]) {
    node.traverse(opening(protocol, source, at.loadBalancer, 80), ['ingress', 'eth0', 'drop no_backend']);
  }
});

packetTest('policies drop in silence', async ({ node, at, protocol }) => {
  const loadBalancerSourceRanges = ['203.0.113.2/32', '2001:db8:e::2/128'];
  const toBalancer = (source) => opening(protocol, source, at.loadBalancer, 80);
  await node.serve(['remote'], { loadBalancerSourceRanges });
  node.traverse(toBalancer(at.outside), ['ingress', 'eth0', 'next', to(at.remote, 8080)]);
  node.traverse(toBalancer(at.otherOutside), ['ingress', 'eth0', 'drop source_range']);
  await node.serve(['remote'], { externalTrafficPolicy: 'Local', internalTrafficPolicy: 'Local' });
  node.traverse(toBalancer(at.outside), ['ingress', 'eth0', 'drop no_local_backend']);
  node.traverse(opening(protocol, at.client, at.clusterIP, 80), [
    'ingress',
    'client',
    'drop no_local_backend',
  ]);
});

packetTest('nothing for a Service address leaves the node untranslated', async ({ node, at, protocol }) => {
  await node.serve(['remote']);
  const arrives = ['ingress', 'client', 'next'];
  const undefinedPort = opening(protocol, at.client, at.clusterIP, 81);
  node.traverse(undefinedPort, arrives, [
    'egress',
    'eth0',
    'redirect undefined_port',
    refusalOf(undefinedPort),
  ]);
  node.traverse(opening(protocol, at.client, at.unallocated, 80), arrives, [
    'egress',
    'eth0',
    'drop unallocated_address',
  ]);
});

packetTest('a connection whose flow is gone is reset', { protocols: ['tcp'] }, async ({ node, at }) => {
  await node.serve(['remote']);
  node.traverse(opening('tcp', at.client, at.clusterIP, 80), [
    'ingress',
    'client',
    'next',
    to(at.remote, 8080),
  ]);
  const midStream = (source, destination) => answer(answer(opening('tcp', source, destination, 80)));
  for (const [device, packet] of [
    ['client', midStream(at.client, at.clusterIP)],
    ['eth0', midStream(at.outside, at.loadBalancer)],
  ]) {
    const arrives = ['ingress', device, 'next'];
    node.traverse(packet, arrives, ['egress', 'eth0', 'redirect unknown_flow', refusalOf(packet)]);
    node.traverse({ ...packet, flags: RST }, arrives, ['egress', 'eth0', 'drop unknown_flow']);
  }
  // A pod's packet passes, since it may belong to a connection to the real load balancer from before the
  // Service had that address.
  node.traverse(
    midStream(at.client, at.loadBalancer),
    ['ingress', 'client', 'next'],
    ['egress', 'eth0', 'next'],
  );
});

packetTest('a flow needs a route and a source address', async ({ node, at, protocol }) => {
  const fromNode = () => opening(protocol, at.node, at.clusterIP, 80);
  await node.serve(['unreachable']);
  node.traverse(fromNode(), ['egress', 'eth0', 'drop no_route']);
  await node.serve(['behindNarrow']);
  node.setDevice('narrow', { sourceless: true });
  node.traverse(fromNode(), ['egress', 'eth0', 'drop no_source_address']);
  node.traverse(
    opening(protocol, at.outside, at.node, NODE_PORT),
    ['ingress', 'eth0', 'next', to(at.behindNarrow, 8080)],
    ['egress', 'narrow', 'drop no_source_address'],
  );
});

packetTest(
  'a flow that bypasses the stack gets the ICMP errors that a router would send',
  async ({ node, at, family, protocol }) => {
    node.configure({ fastForward: true });
    await node.serve(['behindNarrow']);
    const dying = opening(protocol, at.client, at.clusterIP, 80, { ttl: 1 });
    node.traverse(dying, ['ingress', 'client', 'redirect ttl_expired', errorAbout(dying, 'time exceeded')]);
    const large = { ...dying, ttl: 64, dontFragment: true, payload: Buffer.alloc(NARROW_MTU) };
    node.traverse(large, [
      'ingress',
      'client',
      'redirect too_big',
      errorAbout(large, 'too big', { mtu: NARROW_MTU }),
    ]);
    if (protocol === 'udp' && family === 4) {
      node.run('ingress', 'client', { ...large, dontFragment: false });
      assert.deepEqual([node.newDrops(), node.newEvents().datagram_split], [{}, 1]);
    }
  },
);

packetTest(
  'a missing backend and an impossible tag are dropped with their own reasons',
  { protocols: ['udp'] },
  async ({ node, at }) => {
    const fromPod = () => opening('udp', at.client, at.clusterIP, 80);
    await node.serve(['remote']);
    const [{ keys, values }] = scanMap(node.map('backends'));
    node.map('backends').deleteBatch(keys);
    node.traverse(fromPod(), ['ingress', 'client', 'drop update_race']);
    node.map('backends').updateBatch(keys, values);

    // This tag asks for a fragment that lies past the end of the datagram.
    const { verdict } = node.run('ingress', 'lo', fromPod(), { tag: 0xeeb0 });
    assert.deepEqual([verdict, node.newDrops()], ['drop', { rewrite_failed: 1 }]);
  },
);
