// Port ranges: which packets they take, and which they leave to the node.
import assert from 'node:assert/strict';
import { CONNTRACK_OBJECT, PLAIN_OBJECT } from '../../dist/dataplane/load.js';
import { readConfig } from '../../dist/dataplane/config-map.js';
import { member } from '../../dist/layout/layout.generated.js';
import { valuesIn } from '../../dist/cli/state/pinned.js';
import { backendOf } from '../support/packet/connection.js';
import {
  ADDRESSES,
  answer,
  ANY_PORT,
  DEVICES,
  from,
  NODE_PORT,
  opening,
  packetTest,
  to,
} from '../support/packet/harness.js';

const ONE_OBJECT = { objects: [CONNTRACK_OBJECT] };
const TCP_AND_UDP = { ...ONE_OBJECT, protocols: ['tcp', 'udp'] };
const BACKENDS = ['local', 'otherPod', 'remote', 'otherRemote'];
const both = (name) => [ADDRESSES[4][name], ADDRESSES[6][name]];

/** The same ranges in every protocol. */
function ranged(ranges, { options, ...spec } = {}) {
  const text = ranges.flatMap((range) => ['tcp', 'udp', 'sctp'].map((protocol) => `${range}/${protocol}`));
  return { annotations: { 'veer.io/port-ranges': text.join(), ...options }, ...spec };
}

packetTest(
  'a range sends each of its ports to the same port, and no other',
  async ({ node, at, protocol }) => {
    await node.serve(['remote'], ranged(['70-90', '10000-19999', '65535']));
    for (const [port, backendPort = port] of [[70], [80, 8080], [90], [10_000], [19_999], [65_535]]) {
      const request = node.traverse(opening(protocol, at.client, at.clusterIP, port), [
        ...['ingress', 'client', 'next'],
        to(at.remote, backendPort),
      ]);
      node.traverse(answer(request), ['egress', 'client', 'next', from(at.clusterIP, port)]);
    }
    for (const port of [69, 91, 9999, 20_000, 65_534])
      node.traverse(opening(protocol, at.outside, at.loadBalancer, port), ['ingress', 'eth0', 'next']);

    assert.equal(readConfig(node.map('config')).hasPortRanges, 1);
    await node.serve(['remote']);
    assert.equal(readConfig(node.map('config')).hasPortRanges, 0);
    node.traverse(opening(protocol, at.outside, at.loadBalancer, 10_000), ['ingress', 'eth0', 'next']);
  },
);

packetTest(
  'affinity spans the ranges, the protocols and the listed ports',
  { ...ONE_OBJECT, protocols: ['udp'] },
  async ({ node, at }) => {
    await node.serve(BACKENDS, ranged(['7000-7010', '10000-19999'], { sessionAffinity: 'ClientIP' }));
    const backend = backendOf(node, opening('udp', at.client, at.clusterIP, 10_000));
    for (const protocol of ['tcp', 'udp', 'sctp']) {
      for (const [port, backendPort = port] of [[7000], [80, 8080], [7001], [10_001], [19_999]]) {
        const packet = opening(protocol, at.client, at.clusterIP, port);
        node.traverse(packet, ['ingress', 'client', 'next', to(backend, backendPort)]);
      }
    }
  },
);

packetTest(
  'every algorithm keeps the port, and least connections counts the flows',
  TCP_AND_UDP,
  async ({ node, at, protocol }) => {
    for (const algorithm of ['maglev', 'least-connections']) {
      const annotations = {
        'veer.io/port-ranges': `10000-19999/${protocol}`,
        'veer.io/algorithm': algorithm,
      };
      await node.serve(['remote'], { annotations, ports: [] });
      for (let port = 10_000; port < 10_040; port++)
        node.traverse(opening(protocol, at.client, at.clusterIP, port), [
          'ingress',
          'client',
          'next',
          to(at.remote, port),
        ]);
    }
    const members = [...valuesIn(node.map('members'), member)].filter(({ key }) => key.address === at.remote);
    assert.deepEqual(
      members.map(({ stats }) => stats.connections),
      [40],
    );
  },
);

packetTest(
  'a UDP flow outlasts an edit of its range, and moves with its backend or port',
  { ...ONE_OBJECT, protocols: ['udp'] },
  async ({ node, at }) => {
    await node.serve(['remote'], ranged(['10000-19999']));
    const packet = opening('udp', at.client, at.clusterIP, 12_000);
    const assertGoesTo = (...end) => node.traverse(packet, ['ingress', 'client', 'next', to(...end)]);
    assertGoesTo(at.remote, 12_000);
    await node.serve(BACKENDS, ranged(['11000-29999']));
    assertGoesTo(at.remote, 12_000);
    assert.equal(node.newEvents().flow_moved, undefined);
    await node.serve(['local'], ranged(['11000-29999']));
    assertGoesTo(at.local, 12_000);
    const ports = [{ port: 12_000, targetPort: 8080, protocol: 'UDP' }];
    await node.serve(['local'], ranged(['11000-29999'], { ports }));
    assertGoesTo(at.local, 8080);
  },
);

packetTest("a range leaves a node's ports alone", ONE_OBJECT, async ({ node, at, protocol }) => {
  const externalIPs = [...both('node'), ...both('otherNode')];
  await node.serve(
    ['remote'],
    ranged(['1-65535'], { externalIPs, context: { nodeAddressesInUse: externalIPs } }),
  );
  node.configure({}, { tunnelPort: 7777, hasPortRanges: 1 });
  const reserved = { tcp: [22, 6443, 10_250], udp: [8472, 7777], sctp: [] }[protocol];
  const check = (device, destination, port, changes) =>
    node.traverse(opening(protocol, device === 'eth0' ? at.outside : at.client, destination, port), [
      ...['ingress', device, 'next'],
      changes,
    ]);
  for (const device of ['eth0', 'client']) {
    check(device, at.node, 5000, protocol === 'sctp' ? {} : to(at.remote, 5000));
    check(device, at.node, NODE_PORT, to(at.remote, 8080));
    check(device, at.otherNode, 5000);
    check(device, at.loadBalancer, 5000, to(at.remote, 5000));
    for (const port of reserved) check(device, at.node, port);
  }
  for (const port of [...reserved, NODE_PORT]) {
    check('client', at.loadBalancer, port);
    check('eth0', at.loadBalancer, port, to(at.remote, port));
    check('client', at.clusterIP, port, to(at.remote, port));
  }
});

packetTest(
  'a masqueraded UDP flow avoids the ports of a range, unless all are in one',
  { protocols: ['udp'] },
  async ({ node, at }) => {
    const masquerade = (sourcePort) => {
      const request = node.traverse(
        opening('udp', at.outside, at.node, NODE_PORT, { sourcePort }),
        ['ingress', 'eth0', 'next', to(at.remote, 8080)],
        ['egress', 'eth0', 'next', from(at.node, ANY_PORT)],
      );
      node.traverse(answer(request), ['ingress', 'eth0', 'next', to(at.outside, sourcePort)]);
      return request.sourcePort;
    };
    await node.serve(['remote'], ranged(['50000-50999'], { externalIPs: both('node') }));
    const port = masquerade(50_000);
    assert.ok(port < 50_000 || port > 50_999, `got port ${port}`);
    assert.equal(masquerade(51_000), 51_000);
    await node.serve(['remote'], ranged(['1-65535'], { externalIPs: both('node') }));
    masquerade(52_000);
  },
);

packetTest(
  'without conntrack, a reply to what the CNI masqueraded is no request',
  { objects: [PLAIN_OBJECT], protocols: ['udp'] },
  async ({ node, at }) => {
    await node.serve(['remote'], ranged(['40000-65535'], { externalIPs: both('node') }));
    const request = opening('udp', at.node, at.outside, 53);
    node.traverse(request, ['egress', 'eth0', 'next', {}, { cameBy: DEVICES.client.ifindex }]);
    node.traverse(answer(request), ['ingress', 'eth0', 'next']);
  },
);

packetTest(
  "XDP drops what a policy forbids, but not at the node's address, where a socket may have the port",
  { ...ONE_OBJECT, protocols: ['tcp'] },
  async ({ node, at }) => {
    await node.serve(
      ['remote'],
      ranged(['5000-6000'], { externalIPs: both('node'), externalTrafficPolicy: 'Local' }),
    );
    node.traverse(opening('tcp', at.outside, at.loadBalancer, 5000), [
      'xdp',
      'eth0',
      'drop no_local_backend',
    ]);
    node.traverse(
      opening('tcp', at.outside, at.node, 5000),
      ['xdp', 'eth0', 'pass'],
      ['ingress', 'eth0', 'drop no_local_backend'],
    );
  },
);
