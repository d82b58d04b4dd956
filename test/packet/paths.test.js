// Each path through the node, for a request and its reply.
import { writeAnalysis } from '../../dist/dataplane/firewall-map.js';
import { AnalysisFlag } from '../../dist/layout/layout.generated.js';
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { test } from 'node:test';
import {
  OBJECTS,
  answer,
  crc32c,
  DEVICES,
  from,
  NODE_PORT,
  opening,
  packetTest,
  to,
} from '../support/packet/harness.js';

const intoPod = (name) => ({ macs: [DEVICES[name].peerMac, DEVICES[name].mac] });

test("the packet builder's CRC32c matches RFC 3720", () => {
  assert.equal(crc32c(Buffer.alloc(32)), 0x8a9136aa);
});

packetTest('a pod reaches a backend and keeps its address', async ({ node, at, protocol }) => {
  for (const [backend, device] of [
    ['remote', 'eth0'],
    ['local', 'local'],
  ]) {
    await node.serve([backend]);
    const request = node.traverse(
      opening(protocol, at.client, at.clusterIP, 80),
      ['ingress', 'client', 'next', to(at[backend], 8080)],
      ['egress', device, 'next'],
    );
    node.traverse(
      answer(request),
      ['ingress', device, 'next'],
      ['egress', 'client', 'next', from(at.clusterIP, 80)],
    );
  }
});

packetTest('an outside client is masqueraded where its packet leaves', async ({ node, at, protocol }) => {
  for (const [backend, device, source, frontend, port] of [
    ['remote', 'eth0', at.node, at.node, NODE_PORT],
    ['behindNarrow', 'narrow', at.narrowNode, at.loadBalancer, 80],
    ['local', 'local', at.gateway, at.clusterIP, 80],
  ]) {
    await node.serve([backend]);
    const request = node.traverse(
      opening(protocol, at.outside, frontend, port),
      ['ingress', 'eth0', 'next', to(at[backend], 8080)],
      ['egress', device, 'next', from(source)],
    );
    node.traverse(
      answer(request),
      ['ingress', device, 'next', to(at.outside)],
      ['egress', 'eth0', 'next', from(frontend, port)],
    );
  }
});

packetTest('under the Local policy an outside client keeps its address', async ({ node, at, protocol }) => {
  await node.serve(['local', 'remote'], { externalTrafficPolicy: 'Local' });
  const request = node.traverse(
    opening(protocol, at.outside, at.loadBalancer, 80),
    ['ingress', 'eth0', 'next', to(at.local, 8080)],
    ['egress', 'local', 'next'],
  );
  node.traverse(
    answer(request),
    ['ingress', 'local', 'next'],
    ['egress', 'eth0', 'next', from(at.loadBalancer, 80)],
  );
});

packetTest(
  'a reply that a bridge would switch is addressed to the bridge',
  async ({ node, at, protocol }) => {
    await node.serve(['bridgedLocal']);
    const toBridge = { macs: [DEVICES.cni0.mac] };
    const request = node.traverse(
      opening(protocol, at.bridgedClient, at.clusterIP, 80),
      ['ingress', 'bridgedClient', 'next', { ...to(at.bridgedLocal, 8080), ...toBridge }],
      ['egress', 'bridgedLocal', 'next'],
    );
    node.traverse(
      answer(request, { toMac: DEVICES.bridgedClient.peerMac }),
      ['ingress', 'bridgedLocal', 'next', toBridge],
      ['egress', 'bridgedClient', 'next', from(at.clusterIP, 80)],
    );
  },
);

packetTest(
  'a pod that is its own backend sees the frontend, through the stack',
  async ({ node, at, protocol }) => {
    for (const pod of ['client', 'bridgedClient']) {
      await node.serve([pod]);
      const request = node.traverse(
        opening(protocol, at[pod], at.clusterIP, 80),
        ['ingress', pod, 'next', to(at[pod], 8080)],
        ['egress', pod, 'next', from(at.clusterIP)],
      );
      node.traverse(
        answer(request),
        ['ingress', pod, 'next', to(at[pod])],
        ['egress', pod, 'next', from(at.clusterIP, 80)],
      );
    }
  },
);

packetTest(
  'under --fast-forward, a pod that is its own backend has its packets reflected',
  async ({ node, at, protocol }) => {
    node.configure({ fastForward: true });
    for (const pod of ['client', 'bridgedClient']) {
      await node.serve([pod]);
      const request = node.traverse(
        opening(protocol, at[pod], at.clusterIP, 80),
        ['ingress', pod, 'redirect', { ...from(at.clusterIP), ...to(at[pod], 8080), ...intoPod(pod) }],
        ['egress', pod, 'next'],
      );
      node.traverse(
        answer(request),
        ['ingress', pod, 'redirect', { ...from(at.clusterIP, 80), ...to(at[pod]), ...intoPod(pod) }],
        ['egress', pod, 'next'],
      );
    }
  },
);

packetTest(
  "the node's own flow is sent to its backend, and answered where it left",
  async ({ node, at, protocol }) => {
    for (const [backend, device, source] of [
      ['local', 'local', at.gateway],
      ['bridgedLocal', 'bridgedLocal', at.bridge],
      ['behindNarrow', 'narrow', at.narrowNode],
    ]) {
      await node.serve([backend]);
      const request = node.traverse(
        opening(protocol, at.node, at.clusterIP, 80),
        ['egress', 'eth0', 'redirect', { ...from(source), ...to(at[backend], 8080) }],
        ['egress', device, 'next'],
      );
      node.traverse(
        answer(request),
        [
          'ingress',
          device,
          'redirect',
          { ...from(at.clusterIP, 80), ...to(at.node), macs: [DEVICES.eth0.mac] },
        ],
        ['ingress', 'eth0', 'next'],
      );
    }
  },
);

packetTest(
  'the node reaches a host-network backend of its own through lo',
  async ({ node, at, protocol }) => {
    await node.serve(['node']);
    // Without a listener, veer itself would refuse an IPv4 SYN.
    const listener = createServer().listen(8080).unref();
    await once(listener, 'listening');
    const request = node.traverse(
      opening(protocol, at.node, at.clusterIP, 80),
      ['egress', 'eth0', 'redirect', to(at.node, 8080)],
      ['ingress', 'lo', 'redirect'],
      ['egress', 'lo', 'next'],
      ['ingress', 'lo', 'next'],
    );
    listener.close();
    node.traverse(
      answer(request),
      ['egress', 'lo', 'next'],
      ['ingress', 'lo', 'redirect', from(at.clusterIP, 80)],
      ['ingress', 'eth0', 'next'],
    );
  },
);

packetTest(
  'a node port on 127.0.0.1 is for the node alone',
  { families: [4] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    node.traverse(opening(protocol, at.outside, '127.0.0.1', NODE_PORT), ['ingress', 'eth0', 'next']);
    const request = node.traverse(opening(protocol, '127.0.0.1', '127.0.0.1', NODE_PORT), [
      'egress',
      'lo',
      'redirect',
      { ...from(at.node), ...to(at.remote, 8080) },
    ]);
    node.traverse(
      answer(request),
      ['ingress', 'eth0', 'redirect', { ...from('127.0.0.1', NODE_PORT), ...to('127.0.0.1') }],
      ['ingress', 'lo', 'redirect'],
    );
  },
);

packetTest('with --fast-forward one hook translates and forwards', async ({ node, at, protocol }) => {
  node.configure({ fastForward: true });
  await node.serve(['local']);
  const request = node.traverse(opening(protocol, at.client, at.clusterIP, 80), [
    'ingress',
    'client',
    'redirect',
    { ...to(at.local, 8080), ttl: 63, ...intoPod('local') },
  ]);
  node.traverse(answer(request), [
    'ingress',
    'local',
    'redirect',
    { ...from(at.clusterIP, 80), ttl: 63, ...intoPod('client') },
  ]);

  await node.serve(['remote']);
  const masqueraded = node.traverse(
    opening(protocol, at.outside, at.node, NODE_PORT),
    ['ingress', 'eth0', 'redirect', { ...from(at.node), ...to(at.remote, 8080), ttl: 63 }],
    ['egress', 'eth0', 'next'],
  );
  node.traverse(answer(masqueraded), [
    'ingress',
    'eth0',
    'redirect',
    { ...from(at.node, NODE_PORT), ...to(at.outside), ttl: 63 },
  ]);
  assert.deepEqual(node.newEvents(), { flow_opened: 2, bypassed: 4 });
});

packetTest(
  'a device without a link header is translated on like any other',
  async ({ node, at, protocol }) => {
    await node.serve(['tunnelBackend']);
    const arrive = () => opening(protocol, at.tunnelClient, at.tunnel, NODE_PORT);
    const request = node.traverse(
      arrive(),
      ['ingress', 'tunnel', 'next', to(at.tunnelBackend, 8080)],
      ['egress', 'tunnel', 'next', from(at.tunnel)],
    );
    node.traverse(
      answer(request),
      ['ingress', 'tunnel', 'next', to(at.tunnelClient)],
      ['egress', 'tunnel', 'next', from(at.tunnel, NODE_PORT)],
    );

    node.configure({ fastForward: true });
    node.traverse(arrive(), [
      'ingress',
      'tunnel',
      'redirect',
      { ...from(at.tunnel), ...to(at.tunnelBackend, 8080), ttl: 63 },
    ]);
  },
);

packetTest(
  'without any firewall, a pod with no hook is served as itself at the uplink',
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const forwarded = { cameBy: DEVICES.client.ifindex };
    const first = opening(protocol, at.client, at.clusterIP, 80);
    const request = node.traverse(first, ['egress', 'eth0', 'redirect', to(at.remote, 8080), forwarded]);
    node.traverse(
      answer(request),
      ['ingress', 'eth0', 'next', from(at.clusterIP, 80)],
      ['egress', 'client', 'next'],
    );

    // Such a packet has passed the forward chain untranslated, so no rule there has seen its backend.
    writeAnalysis(node, { flags: AnalysisFlag.FILTERS, regions: [] });
    node.traverse(first, ['egress', 'eth0', 'drop firewall', undefined, forwarded]);
    node.traverse({ ...first, sourcePort: first.sourcePort + 1 }, [
      'egress',
      'eth0',
      'drop no_hook',
      undefined,
      forwarded,
    ]);
  },
);

packetTest(
  "a forwarded packet with the tuple of the node's own flow is not sent on as the node's",
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const first = opening(protocol, at.node, at.clusterIP, 80);
    const own = ['egress', 'eth0', 'redirect', to(at.remote, 8080)];
    node.traverse(first, own);
    node.traverse(first, ['egress', 'eth0', 'drop no_hook', undefined, { cameBy: DEVICES.client.ifindex }]);
    node.traverse(first, own);
  },
);

packetTest('a draining node serves its flows and opens none', async ({ node, at, protocol }) => {
  await node.serve(['remote']);
  const old = opening(protocol, at.client, at.clusterIP, 80);
  node.traverse(old, ['ingress', 'client', 'next', to(at.remote, 8080)]);
  node.configure({ drain: true });
  node.traverse(old, ['ingress', 'client', 'next', to(at.remote, 8080)]);
  node.traverse(
    opening(protocol, at.client, at.clusterIP, 80),
    ['ingress', 'client', 'next'],
    ['egress', 'eth0', 'next'],
  );
});

packetTest(
  'a request that a bridge floods is answered by the real backend',
  async ({ node, at, protocol }) => {
    await node.serve(['bridgedLocal']);
    const first = opening(protocol, at.outside, at.node, NODE_PORT);
    const routed = node.traverse(first, ['ingress', 'eth0', 'next', to(at.bridgedLocal, 8080)]);
    const [request] = ['bridgedOther', 'bridgedLocal'].map((port) =>
      node.traverse(routed, ['egress', port, 'next', from(at.bridge)]),
    );
    node.traverse(answer(request), ['ingress', 'bridgedLocal', 'next', to(at.outside)]);
  },
);

packetTest(
  "without conntrack, an answer to a datagram that left from a node port's number is no new client",
  { objects: [OBJECTS[1]], protocols: ['udp'] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    const sent = opening('udp', at.node, at.outside, 53, { sourcePort: NODE_PORT });
    node.traverse(answer(node.traverse(sent, ['egress', 'eth0', 'next'])), ['ingress', 'eth0', 'next']);

    // The node's datagram still leaves if a client's flow already has the same tuple.
    const client = opening('udp', at.outside, at.node, NODE_PORT);
    node.traverse(client, ['ingress', 'eth0', 'next', to(at.remote, 8080)]);
    node.traverse(answer(client), ['egress', 'eth0', 'next']);
  },
);
