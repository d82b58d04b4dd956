// Packets that are not plain: options, extension headers, fragments, ICMP errors and unusual checksums.
import assert from 'node:assert/strict';
import {
  answer,
  datagramOf,
  Extension,
  from,
  icmpError,
  opening,
  packetTest,
  to,
} from '../support/packet/harness.js';

const UDP = { protocols: ['udp'] };
const NO_OPERATION = 1;
const bytes = (length) => Buffer.from(Array.from({ length }, (_, index) => index * 7));

/** Sends a request and its reply on a masqueraded flow, where both hooks rewrite both directions. */
function thereAndBack(node, at, first, replyShape) {
  const request = node.traverse(
    first,
    ['ingress', 'eth0', 'next', to(at.remote, 8080)],
    ['egress', 'eth0', 'next', from(at.node)],
  );
  const reply = answer(request, replyShape);
  node.traverse(
    reply,
    ['ingress', 'eth0', 'next', to(at.outside)],
    ['egress', 'eth0', 'next', from(at.loadBalancer, 80)],
  );
  return request;
}

const fromOutside = (protocol, at, shape) => opening(protocol, at.outside, at.loadBalancer, 80, shape);

packetTest('IP options and extension headers are skipped', async ({ node, at, family, protocol }) => {
  await node.serve(['remote']);
  const { HOP_BY_HOP, DESTINATION, ROUTING } = Extension;
  const shapes = {
    4: [4, 40].map((length) => ({ options: Buffer.alloc(length, NO_OPERATION) })),
    6: [
      { extensions: [{ type: HOP_BY_HOP }, { type: DESTINATION, units: 20 }, { type: ROUTING, units: 2 }] },
      { extensions: Array(8).fill({ type: DESTINATION }) },
      { fragment: [0] },
    ],
  };
  for (const shape of shapes[family]) thereAndBack(node, at, fromOutside(protocol, at, shape), shape);
});

packetTest(
  'a packet that its routing header sends further is left alone',
  { families: [6] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const extensions = [{ type: Extension.ROUTING, units: 2, segmentsLeft: 1 }];
    node.traverse(fromOutside(protocol, at, { extensions }), ['ingress', 'eth0', 'next']);
  },
);

packetTest(
  'later fragments follow the first, in any order',
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const whole = fromOutside(protocol, at, { payload: bytes(3000), id: 77 });
    for (const fragment of [[0, 1200], [2400], [1200, 2400]]) {
      thereAndBack(node, at, { ...whole, fragment }, { payload: whole.payload, id: 78, fragment });
    }
    assert.equal(node.flows().length, 1);
  },
);

packetTest(
  "a datagram too large for the backend's route is cut into fragments",
  UDP,
  async ({ node, at, family }) => {
    await node.serve(['behindNarrow']);
    const sent = opening('udp', at.node, at.clusterIP, 80, { payload: bytes(1400), checksum: 'offloaded' });
    const relayed = node.run('egress', 'eth0', { ...sent, checksum: undefined });
    assert.deepEqual([relayed.verdict, node.newEvents().datagram_split], ['redirect', 1]);

    const whole = { ...sent, checksum: undefined, ...from(at.narrowNode), ...to(at.behindNarrow, 8080) };
    const pieces = [relayed.tag - 1, relayed.tag].map((tag) =>
      node.run('ingress', 'lo', relayed.frame, { tag }).frame.subarray(14),
    );
    const id = family === 4 ? pieces[0].readUInt16BE(4) : pieces[0].readUInt32BE(44);
    assert.deepEqual(
      pieces,
      [[0, 1200], [1200]].map((fragment) => datagramOf({ ...whole, id, fragment })),
    );
  },
);

packetTest(
  'an ICMP error about a request reaches the client, and quotes what it sent',
  async ({ node, at, family, protocol }) => {
    await node.serve(['remote']);
    // The CRC of a quoted SCTP packet is not updated, so only the bytes before it can be compared.
    const shortest = { 4: 28, 6: 48 }[family];
    for (const quoteBytes of protocol === 'sctp' ? [shortest] : [shortest, undefined]) {
      const sent = fromOutside(protocol, at);
      const request = thereAndBack(node, at, sent);
      const error = (sender, quote) => icmpError('too big', sender, quote, { mtu: 1280, quoteBytes });
      node.traverse(
        error(at.otherNode, request),
        ['ingress', 'eth0', 'next', { becomes: error(at.otherNode, { ...request, ...from(at.outside) }) }],
        ['egress', 'eth0', 'next', { becomes: error(at.loadBalancer, sent) }],
      );
    }
  },
);

packetTest(
  'an ICMP error about a reply reaches the backend',
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const sent = fromOutside(protocol, at);
    const reply = answer(thereAndBack(node, at, sent));
    const error = (sender, quote) => icmpError('time exceeded', sender, quote);
    node.traverse(
      error(at.router, answer(sent)),
      ['ingress', 'eth0', 'next', { becomes: error(at.router, { ...reply, ...to(at.outside) }) }],
      ['egress', 'eth0', 'next', { becomes: error(at.node, reply) }],
    );
  },
);

packetTest("a backend's port unreachable reaches the node's own socket", UDP, async ({ node, at }) => {
  for (const [backend, source] of [
    ['local', at.gateway],
    ['bridgedLocal', at.bridge],
  ]) {
    await node.serve([backend]);
    const sent = opening('udp', at.node, at.clusterIP, 80);
    const request = node.traverse(sent, [
      'egress',
      'eth0',
      'redirect',
      { ...from(source), ...to(at[backend], 8080) },
    ]);
    node.traverse(icmpError('port unreachable', at[backend], request), [
      'ingress',
      backend,
      'redirect',
      { becomes: icmpError('port unreachable', at.clusterIP, sent) },
    ]);
  }
});

packetTest(
  'a checksum that the sender left out stays out',
  { protocols: ['udp', 'sctp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    thereAndBack(node, at, fromOutside(protocol, at, { checksum: 'none' }), { checksum: 'none' });
  },
);

packetTest(
  'a UDP checksum that comes to zero is written as ffff, in a quote too',
  UDP,
  async ({ node, at, family }) => {
    await node.serve(['remote']);
    const summingToZero = (packet) => {
      const checksum = datagramOf({ ...packet, payload: Buffer.alloc(2) }).subarray(-4, -2);
      return { ...packet, payload: checksum };
    };
    const first = opening('udp', at.client, at.clusterIP, 80);
    const request = summingToZero({ ...first, ...to(at.remote, 8080) });
    assert.equal(datagramOf(request).readUInt16BE({ 4: 26, 6: 46 }[family]), 0xffff);
    node.traverse({ ...first, payload: request.payload }, ['ingress', 'client', 'next', to(at.remote, 8080)]);

    const sent = summingToZero(first);
    node.traverse(icmpError('port unreachable', at.remote, { ...sent, ...to(at.remote, 8080) }), [
      'egress',
      'client',
      'next',
      { becomes: icmpError('port unreachable', at.clusterIP, sent) },
    ]);
  },
);

packetTest(
  "SCTP's CRC follows a changed port at any length",
  { protocols: ['sctp'] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    for (const length of [0, 4, 236, 1004, 2028, 3000]) {
      thereAndBack(node, at, fromOutside('sctp', at, { payload: bytes(length) }));
    }
  },
);

packetTest(
  'SCTP in fragments passes only if its ports stay',
  { protocols: ['sctp'] },
  async ({ node, at }) => {
    const first = () =>
      opening('sctp', at.client, at.clusterIP, 80, { payload: bytes(2000), fragment: [0, 1200] });
    await node.serve(['remote']);
    node.traverse(first(), ['ingress', 'client', 'drop sctp_fragment']);
    await node.serve(['remote'], { ports: [{ port: 80, protocol: 'SCTP' }] });
    node.traverse(first(), ['ingress', 'client', 'next', to(at.remote)]);
  },
);
