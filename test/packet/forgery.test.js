// Packets with another pod's address as their source. The forger knows the flow's ports and sequence numbers.
import assert from 'node:assert/strict';
import { ExpectedDevice } from '../../dist/layout/layout.generated.js';
import {
  NODE_PORT,
  answer,
  DEVICES,
  from,
  icmpError,
  opening,
  packetTest,
  TcpFlag,
  to,
} from '../support/packet/harness.js';

const { FIN, RST, ACK } = TcpFlag;
const WIRINGS = [
  { client: 'client', backend: 'local', forger: 'otherPod' },
  { client: 'bridgedClient', backend: 'bridgedLocal', forger: 'bridgedOther' },
];

function forgeryTest(name, protocols, body) {
  packetTest(name, { protocols }, async ({ node, at, protocol }) => {
    for (const fastForward of [false, true]) {
      for (const pods of WIRINGS) {
        node.configure({ fastForward });
        await node.serve([pods.backend]);
        const first = opening(protocol, at[pods.client], at.clusterIP, 80);
        const [verdict, hop] = fastForward ? ['redirect', { ttl: 63 }] : ['next', {}];
        const request = (packet, device = pods.client) =>
          node.traverse(packet, ['ingress', device, verdict, { ...to(at[pods.backend], 8080), ...hop }]);
        const reply = (packet) =>
          fastForward
            ? node.traverse(packet, [
                'ingress',
                pods.backend,
                verdict,
                { ...from(at.clusterIP, 80), ...hop, macs: [DEVICES[pods.client].peerMac] },
              ])
            : node.traverse(
                packet,
                ['ingress', pods.backend, 'next'],
                ['egress', pods.client, 'next', from(at.clusterIP, 80)],
              );
        const isDropped = (packet, device = pods.forger) =>
          node.traverse(packet, ['ingress', device, 'drop forged_source']);
        try {
          body({ node, at, pods, fastForward, first, request, reply, isDropped });
        } catch (cause) {
          throw new Error(`${pods.forger}, fastForward ${fastForward}: ${cause.message}`, { cause });
        }
      }
    }
  });
}

forgeryTest(
  "no packet in the client's name touches its flow",
  ['tcp', 'udp'],
  ({ node, pods, first, request, reply, isDropped }) => {
    const next = answer(reply(answer(request(first))));
    request(next);
    const before = node.flowOf(first);
    for (const packet of [
      first,
      { ...first, seq: 1 },
      next,
      { ...next, flags: RST },
      { ...next, flags: FIN | ACK },
    ]) {
      isDropped(packet);
      isDropped({ ...packet, fromMac: DEVICES[pods.client].peerMac });
      isDropped(packet, 'eth0');
    }
    isDropped(icmpError('port unreachable', first.source, answer(first)));
    assert.deepEqual(node.flowOf(first), before);
  },
);

forgeryTest(
  "no packet in the backend's name closes a flow",
  ['tcp'],
  ({ node, first, request, reply, isDropped }) => {
    const next = answer(request(answer(reply(answer(request(first))))));
    for (const flags of [RST, FIN | ACK]) isDropped({ ...next, flags });
    assert.equal(node.flowOf(first).phase, 'established');
    reply({ ...next, flags: RST });
    assert.equal(node.flowOf(first).phase, 'reset');
  },
);

forgeryTest(
  'a forged first answer does not make its sender the backend',
  ['tcp', 'udp'],
  ({ node, pods, fastForward, first, request, reply, isDropped }) => {
    if (!fastForward) return;
    const genuine = answer(request(first));
    isDropped(genuine);
    request(answer(reply(genuine)));
    assert.equal(node.flowOf(first).requests.hop.ifindex, DEVICES[pods.backend].ifindex);
  },
);

forgeryTest(
  'the real client replaces a flow that was opened in its name',
  ['tcp', 'udp'],
  ({ node, pods, first, request, reply }) => {
    node.run('ingress', pods.forger, first);
    reply(answer(request(first)));
    assert.equal(node.flowOf(first).requests.expected & ~ExpectedDevice.POD, DEVICES[pods.client].ifindex);
  },
);

packetTest("a pod cannot have packets reflected in another's name", async ({ node, at, protocol }) => {
  for (const { backend, forger } of WIRINGS) {
    await node.serve([backend]);
    node.traverse(opening(protocol, at[backend], at.clusterIP, 80), [
      'ingress',
      forger,
      'drop forged_source',
    ]);
  }
});

packetTest(
  'tags that a pod sets in tc_index are not trusted',
  { protocols: ['tcp'] },
  async ({ node, at }) => {
    await node.serve(['remote'], { internalTrafficPolicy: 'Local' });
    for (const tag of [
      0xee00, 0xee01, 0xee02, 0xee03, 0xee04, 0xee06, 0xee07, 0xee08, 0xee09, 0xee3f, 0xee40, 0xee80,
    ]) {
      assert.equal(
        node.run('ingress', 'client', opening('tcp', at.client, at.clusterIP, 80), { tag }).verdict,
        'drop',
      );
    }
    // A packet with TAG_REPLAY passes the ingress hook, and the egress hook then drops it.
    const replayed = () => opening('tcp', at.client, at.remote, 8080);
    assert.equal(node.run('ingress', 'client', replayed(), { tag: 0xee05 }).tag, 0xee05);
    assert.equal(node.run('egress', 'eth0', replayed(), { tag: 0xee05 }).verdict, 'drop');
    // A packet for the node itself would reach no egress hook, so it is translated in spite of the tag.
    node.run('ingress', 'client', opening('tcp', at.client, at.node, NODE_PORT), { tag: 0xee05 });
    assert.equal(node.flows().length, 1);
  },
);
