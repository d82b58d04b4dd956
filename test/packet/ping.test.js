// Echo requests for a Service's address, and the clients that veer.io/source-ranges admits.
import assert from 'node:assert/strict';
import { ConfigFlag, PodDetection } from '../../dist/layout/layout.generated.js';
import { DEVICES, NODE_PORT, opening, packetTest, segmentOf, to } from '../support/packet/harness.js';

const ICMP = { protocols: ['icmp'] };
const PING = { 'veer.io/answer-ping': 'true' };
const LIMITED = { 'veer.io/source-ranges': '203.0.113.2/32, 2001:db8:e::2/128' };
const PAYLOAD = Buffer.from('an odd number of bytes.');

const echo = (source, destination, rest) => ({
  protocol: 'icmp',
  type: 'echo',
  source,
  destination,
  ttl: 9,
  payload: PAYLOAD,
  ...rest,
});
const replyTo = ({ source, destination }) => ({
  type: 'echo reply',
  source: destination,
  destination: source,
  ttl: 64,
});
const arrives = (device) => ['ingress', device, 'next'];
const answered = (request, changes) => [
  ['egress', 'eth0', 'redirect', { ...replyTo(request), macs: [DEVICES.eth0.mac], ...changes }],
  arrives('eth0'),
];
const leaves = ['egress', 'eth0', 'next'];

packetTest(
  'a request becomes the reply where it would leave the node',
  ICMP,
  async ({ node, at, family }) => {
    await node.serve(['remote'], { annotations: PING });
    const odd = family === 4 ? { options: Buffer.alloc(12, 1) } : { extensions: [{ type: 60 }] };
    // Without a payload, an IPv4 reply is all zeros but for its checksum.
    for (const shape of [{}, odd, { payload: Buffer.alloc(0) }, { payload: Buffer.alloc(1400, 'x') }]) {
      for (const [source, ...first] of [
        [at.client, arrives('client')],
        [at.bridgedClient, arrives('bridgedClient')],
        [at.outside, arrives('eth0')],
        [at.node],
      ]) {
        for (const request of [echo(source, at.clusterIP, shape), echo(source, at.loadBalancer, shape)])
          node.traverse(request, ...first, ...answered(request));
      }
    }
    assert.deepEqual(node.flows(), []);
  },
);

packetTest('each fragment is turned round by itself, in any order', ICMP, async ({ node, at }) => {
  await node.serve(['remote'], { annotations: PING });
  const request = echo(at.client, at.clusterIP, { payload: Buffer.alloc(2500, 'xyz'), id: 7 });
  for (const fragment of [
    [2000, segmentOf(request).length],
    [0, 1000],
    [1000, 2000],
  ])
    node.traverse(
      { ...request, fragment },
      arrives('client'),
      ...answered(request, fragment[0] > 0 && { ttl: 9 }),
    );
});

packetTest('a request that could not leave is answered as it arrives', ICMP, async ({ node, at, family }) => {
  const onLink = { 4: '192.168.50.200', 6: 'fd00:50::200' }[family];
  await node.serve(['remote'], { annotations: PING, externalIPs: [onLink, at.unreachable] });
  for (const request of [echo(at.outside, onLink), echo(at.outside, at.unreachable)]) {
    const macs = [DEVICES.eth0.peerMac, DEVICES.eth0.mac];
    node.traverse(request, ['ingress', 'eth0', 'redirect', { ...replyTo(request), macs }], leaves);
  }
});

packetTest('all other ICMP passes unchanged', ICMP, async ({ node, at, family }) => {
  const passes = (packet) => node.traverse(packet, arrives('eth0'), leaves);
  await node.serve(['remote']);
  passes(echo(at.outside, at.loadBalancer));
  await node.serve([], { annotations: PING });
  passes(echo(at.outside, at.loadBalancer));
  await node.serve(['remote'], { annotations: { ...PING, ...LIMITED }, externalIPs: [at.node] });
  passes(echo(at.otherOutside, at.node));
  passes(echo(at.outside, at.loadBalancer, { type: 'echo reply' }));
  for (const source of { 4: ['224.0.0.1', '0.0.0.0', '255.255.255.255'], 6: ['ff02::1', '::'] }[family])
    passes(echo(source, at.loadBalancer));
  for (const flags of [ConfigFlag.DRAINING, ConfigFlag.DRAINING | ConfigFlag.YIELDED]) {
    node.configure({}, { flags });
    passes(echo(at.outside, at.loadBalancer));
  }
});

packetTest('source ranges and Local policies bind a ping', ICMP, async ({ node, at }) => {
  const [inside, outside, barred] = [at.client, at.outside, at.otherOutside].map((source) =>
    echo(source, at.loadBalancer),
  );
  await node.serve(['remote'], { annotations: { ...PING, ...LIMITED } });
  node.traverse(outside, arrives('eth0'), ...answered(outside));
  node.traverse(inside, arrives('client'), ...answered(inside));
  node.traverse(barred, ['ingress', 'eth0', 'drop source_range']);
  node.traverse(barred, [...leaves, {}, { cameBy: DEVICES.eth0.ifindex }]);

  await node.serve(['remote'], {
    annotations: PING,
    loadBalancerSourceRanges: ['203.0.113.2/32', '2001:db8:e::2/128'],
  });
  node.traverse(outside, arrives('eth0'), ...answered(outside));
  node.traverse(inside, ['ingress', 'client', 'drop source_range']);
  node.traverse(echo(at.node, at.loadBalancer), ['egress', 'eth0', 'drop source_range']);

  await node.serve(['remote'], { annotations: PING, externalTrafficPolicy: 'Local' });
  node.traverse(outside, ['ingress', 'eth0', 'drop no_local_backend']);
  node.traverse(inside, arrives('client'), ...answered(inside));
  await node.serve(['local'], { annotations: PING, externalTrafficPolicy: 'Local' });
  node.traverse(outside, arrives('eth0'), ...answered(outside));
});

packetTest(
  'source ranges bind whatever comes by an uplink, and nothing else',
  async ({ node, at, protocol }) => {
    await node.serve(['remote'], { annotations: LIMITED });
    const served = (device) => ['ingress', device, 'next', to(at.remote, 8080)];
    const undetected = { detection: PodDetection.NOTHING };
    for (const config of [{}, { podsV4: undetected, podsV6: undetected }]) {
      node.configure({}, config);
      for (const frontend of [
        [at.node, NODE_PORT],
        [at.loadBalancer, 80],
      ]) {
        node.traverse(opening(protocol, at.outside, ...frontend), served('eth0'));
        node.traverse(opening(protocol, at.client, ...frontend), served('client'));
        for (const source of [at.otherOutside, at.otherNode, at.client, at.otherRemote, at.node])
          node.traverse(opening(protocol, source, ...frontend), ['ingress', 'eth0', 'drop source_range']);
      }
      node.traverse(opening(protocol, at.otherOutside, at.clusterIP, 80), served('eth0'));
    }
    const barred = opening(protocol, at.otherOutside, at.loadBalancer, 80);
    node.traverse(barred, ['egress', 'eth0', 'drop source_range', {}, { cameBy: DEVICES.eth0.ifindex }]);
    if (protocol !== 'sctp') node.traverse(barred, ['xdp', 'eth0', 'drop source_range']);
  },
);

packetTest(
  'source ranges bind port ranges too',
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote'], {
      annotations: { ...LIMITED, 'veer.io/port-ranges': `7000-7010/${protocol}` },
    });
    node.traverse(opening(protocol, at.outside, at.loadBalancer, 7005), [
      'ingress',
      'eth0',
      'next',
      to(at.remote),
    ]);
    node.traverse(opening(protocol, at.otherOutside, at.loadBalancer, 7005), [
      'ingress',
      'eth0',
      'drop source_range',
    ]);
  },
);

packetTest("a balancer's client must pass both limits", async ({ node, at, protocol }) => {
  const loadBalancerSourceRanges = ['203.0.113.3/32', '2001:db8:e::3/128'];
  await node.serve(['remote'], { annotations: LIMITED, loadBalancerSourceRanges });
  for (const source of [at.outside, at.otherOutside])
    node.traverse(opening(protocol, source, at.loadBalancer, 80), ['ingress', 'eth0', 'drop source_range']);
  node.traverse(opening(protocol, at.outside, at.node, NODE_PORT), [
    'ingress',
    'eth0',
    'next',
    to(at.remote, 8080),
  ]);
});
