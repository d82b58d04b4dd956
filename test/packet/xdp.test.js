// XDP forwards the plain packets of flows that tc opened, and passes everything else on unchanged.
import assert from 'node:assert/strict';
import { DeviceFlag } from '../../dist/layout/layout.generated.js';
import {
  answer,
  DEVICES,
  Extension,
  from,
  icmpError,
  NODE_PORT,
  opening,
  packetTest,
  TcpFlag,
  to,
  withinOneTick,
} from '../support/packet/harness.js';

const { XDP_NATIVE, XDP_GENERIC, XDP_TARGET, VETH } = DeviceFlag;
const TCP_AND_UDP = { protocols: ['tcp', 'udp'] };
const outOf = (name) => ({ ttl: 63, macs: [DEVICES[name].peerMac, DEVICES[name].mac] });

function runXdpOn(node, flags = XDP_NATIVE | XDP_TARGET) {
  for (const name of ['eth0', 'narrow']) node.setDevice(name, { flags });
}

/** Sends each end's first packet, which XDP leaves to tc, and returns each end's next packet. */
function openFlow(node, at, protocol, { backend = at.remote, source = at.node, device = 'eth0' } = {}) {
  const first = opening(protocol, at.outside, at.node, NODE_PORT);
  const request = node.traverse(
    first,
    ['xdp', 'eth0', 'pass'],
    ['ingress', 'eth0', 'redirect', { ...from(source), ...to(backend, 8080), ttl: 63 }],
  );
  node.traverse(
    answer(request),
    ['xdp', device, 'pass'],
    ['ingress', device, 'redirect', { ...from(at.node, NODE_PORT), ...to(at.outside), ttl: 63 }],
  );
  return { next: answer(answer(first)), reply: answer(answer(answer(request))) };
}

packetTest(
  'XDP translates both directions, and tracks the flow',
  TCP_AND_UDP,
  async ({ node, at, protocol }) => {
    runXdpOn(node);
    for (const [backend, device, source, verdict] of [
      ['remote', 'eth0', at.node, 'tx'],
      ['behindNarrow', 'narrow', at.narrowNode, 'redirect'],
    ]) {
      await node.serve([backend]);
      withinOneTick(() => {
        const { next, reply } = openFlow(node, at, protocol, { backend: at[backend], source, device });
        node.newEvents();
        node.traverse(reply, [
          'xdp',
          device,
          verdict,
          { ...from(at.node, NODE_PORT), ...to(at.outside), ...outOf('eth0') },
        ]);
        node.traverse(next, [
          'xdp',
          'eth0',
          verdict,
          { ...from(source), ...to(at[backend], 8080), ...outOf(device) },
        ]);
        assert.deepEqual(node.newEvents(), { xdp_forwarded: 2 });
        assert.equal(node.flowOf(next).phase, protocol === 'udp' ? 'udp_answered' : 'established');
      });
    }
  },
);

packetTest('XDP keeps each kind of checksum usable', TCP_AND_UDP, async ({ node, at, family, protocol }) => {
  await node.serve(['remote']);
  const payload = Buffer.alloc(777, 'veer');
  for (const [flags, shape, checksum] of [
    [XDP_NATIVE | XDP_TARGET | VETH, { checksum: 'offloaded' }, undefined],
    [XDP_GENERIC | VETH, { checksum: 'offloaded' }, 'offloaded'],
    [XDP_GENERIC | VETH, family === 4 ? { options: Buffer.alloc(8, 1) } : {}, undefined],
    ...(protocol === 'udp' ? [[XDP_GENERIC, { checksum: 'none' }, 'none']] : []),
  ]) {
    runXdpOn(node, flags);
    withinOneTick(() => {
      const { next } = openFlow(node, at, protocol);
      node.traverse({ ...next, ...shape, payload }, [
        'xdp',
        'eth0',
        'tx',
        { ...from(at.node), ...to(at.remote, 8080), ttl: 63, checksum },
      ]);
    });
  }
});

packetTest('XDP leaves to tc what it cannot finish', TCP_AND_UDP, async ({ node, at, family, protocol }) => {
  runXdpOn(node);
  await node.serve(['behindNarrow']);
  withinOneTick(() => {
    const route = { backend: at.behindNarrow, source: at.narrowNode, device: 'narrow' };
    const { next, reply } = openFlow(node, at, protocol, route);
    for (const packet of [
      { ...next, ttl: 1 },
      { ...next, payload: Buffer.alloc(1400) },
      { ...next, payload: Buffer.alloc(100), fragment: [0, 64] },
      { ...next, toMac: DEVICES.client.mac },
      icmpError('too big', at.router, answer(next), { mtu: 1280 }),
      ...(family === 6 ? [{ ...next, extensions: [{ type: Extension.DESTINATION }] }] : []),
      ...(protocol === 'tcp' ? [{ ...next, flags: TcpFlag.SYN }] : []),
    ]) {
      node.traverse(packet, ['xdp', 'eth0', 'pass']);
    }
    node.setDevice('eth0', { flags: XDP_NATIVE });
    node.traverse(reply, ['xdp', 'narrow', 'pass']);
    runXdpOn(node);
  });
});

packetTest('a flow to a pod of this node goes through the stack', async ({ node, at, protocol }) => {
  runXdpOn(node);
  await node.serve(['local']);
  const first = opening(protocol, at.outside, at.node, NODE_PORT);
  for (const packet of [first, answer(answer(first))]) {
    node.traverse(packet, ['xdp', 'eth0', 'pass'], ['ingress', 'eth0', 'next', to(at.local, 8080)]);
  }
});

packetTest(
  'XDP drops what a policy would, and leaves refusals to tc',
  TCP_AND_UDP,
  async ({ node, at, protocol }) => {
    runXdpOn(node);
    for (const [backends, spec, verdict] of [
      [['remote'], { externalTrafficPolicy: 'Local' }, 'drop no_local_backend'],
      [['remote'], { loadBalancerSourceRanges: ['192.0.2.0/24', '2001:db8:e1::/64'] }, 'drop source_range'],
      [[], {}, 'pass'],
    ]) {
      await node.serve(backends, spec);
      node.traverse(opening(protocol, at.outside, at.loadBalancer, 80), ['xdp', 'eth0', verdict]);
    }
  },
);
