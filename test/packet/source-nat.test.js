// Which source port and address a flow gets, and when they change.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { backdate } from '../support/packet/flow-table.js';
import {
  ADDRESSES,
  answer,
  ANY_PORT,
  DEVICES,
  from,
  NODE_PORT,
  OBJECTS,
  opening,
  packetTest,
  PacketNode,
  to,
} from '../support/packet/harness.js';
import { masqueradedSteps } from '../support/packet/masqueraded.js';
import { converse } from '../support/packet/stream.js';

packetTest(
  'of two flows that would look alike to the backend, the second gets another port',
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    await node.serve(['remote'], { at: 'otherClusterIP' });
    const first = opening(protocol, at.client, at.clusterIP, 80);
    const { sourcePort } = first;
    const kept = node.traverse(first, ['ingress', 'client', 'next', to(at.remote, 8080)]);
    const moved = [at.otherClusterIP, at.remote].map((destination) => {
      const port = destination === at.remote ? 8080 : 80;
      const request = node.traverse(
        { ...first, ...to(destination, port) },
        ['ingress', 'client', 'next', { ...to(at.remote, 8080), sourcePort: ANY_PORT }],
        ['egress', 'eth0', 'next'],
      );
      node.traverse(answer(request), [
        'egress',
        'client',
        'next',
        { ...from(destination, port), ...to(at.client, sourcePort) },
      ]);
      return request.sourcePort;
    });
    node.traverse(answer(kept), ['egress', 'client', 'next', from(at.clusterIP, 80)]);
    assert.equal(new Set([sourcePort, ...moved]).size, 3);
  },
);

packetTest(
  'a masqueraded port is shared with no client, node port or flow of the node',
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const masquerade = (source, sourcePort) => {
      const request = node.traverse(
        opening(protocol, source, at.node, NODE_PORT, { sourcePort }),
        ['ingress', 'eth0', 'next', to(at.remote, 8080)],
        ['egress', 'eth0', 'next', from(at.node, ANY_PORT)],
      );
      node.traverse(answer(request), ['ingress', 'eth0', 'next', to(source, sourcePort)]);
      return request.sourcePort;
    };
    assert.equal(masquerade(at.outside, 50_000), 50_000);
    assert.notEqual(masquerade(at.otherOutside, 50_000), 50_000);
    for (const reserved of [443, 31_000]) assert.notEqual(masquerade(at.outside, reserved), reserved);

    const own = node.traverse(opening(protocol, at.node, at.remote, 8080, { sourcePort: 50_000 }), [
      'egress',
      'eth0',
      'next',
      from(at.node, ANY_PORT),
    ]);
    assert.notEqual(own.sourcePort, 50_000);
    node.traverse(answer(own), ['ingress', 'eth0', 'next', to(at.node, 50_000)]);
  },
);

test("a masquerade port stays out of other clients' reach during the backend's TIME-WAIT", async () => {
  const at = ADDRESSES[4];
  const node = await PacketNode.load(OBJECTS[0]);
  const [first, second] = [at.outside, at.otherOutside].map((client) => masqueradedSteps(at, client));
  const connect = ({ syn, synAck, ack, close }) =>
    converse(node.runner, [...syn, ...synAck, ...ack, ...close], 40_000);
  await node.serve(['remote']);
  assert.equal(connect(first), 40_000);
  assert.deepEqual(
    node.flows().map(({ phase }) => phase),
    ['time_wait'],
  );
  const remapped = connect(second);
  assert.ok(![0, 40_000].includes(remapped), `the second client got port ${remapped}`);
  assert.deepEqual(
    [connect(first), connect(second)],
    [40_000, remapped],
    'each client may use its port again',
  );

  // The masquerade port stays reserved even after the client has reused its port for another backend.
  await node.serve(['otherRemote']);
  converse(node.runner, first.syn, 40_000);
  await node.serve(['remote']);
  const third = masqueradedSteps(at, at.router);
  assert.ok(![0, 40_000, remapped].includes(converse(node.runner, third.syn, 40_000)));

  for (const flow of node.flows()) backdate(node.table, flow, 121);
  assert.equal(connect(third), 40_000);
  node.audit();
});

packetTest(
  'a masqueraded flow follows a change of the address',
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    for (const fastForward of [false, true]) {
      node.configure({ fastForward });
      const request = opening(protocol, at.outside, at.loadBalancer, 80);
      const seenAs = (source) => {
        const masqueraded = { source, ...to(at.remote, 8080) };
        const steps = fastForward
          ? [['ingress', 'eth0', 'redirect', { ...masqueraded, ttl: 63 }]]
          : [
              ['ingress', 'eth0', 'next', to(at.remote, 8080)],
              ['egress', 'eth0', 'next', masqueraded],
            ];
        node.traverse(request, ...steps);
      };
      seenAs(at.node);
      node.setDevice('eth0', { own: 'narrowNode' });
      seenAs(at.node);
      node.entries.setAddress(at.node, undefined);
      seenAs(at.narrowNode);
      assert.equal(node.newEvents().source_changed, 1);
      node.setDevice('eth0');
      node.entries.setAddress(at.node, { servesNodePorts: true });
    }
  },
);

packetTest(
  'UDP takes the address of the device that its route moves to, and TCP keeps its own',
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const request = opening(protocol, at.outside, at.node, NODE_PORT);
    const leaves = (device, source) =>
      node.traverse(
        request,
        ['ingress', 'eth0', 'next', to(at.remote, 8080)],
        ['egress', device, 'next', { source }],
      );
    leaves('eth0', at.node);
    leaves('narrow', protocol === 'udp' ? at.narrowNode : at.node);
  },
);

packetTest(
  "UDP leaves another device's address once its own device has one, and TCP keeps it",
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    for (const fastForward of [false, true]) {
      node.configure({ fastForward });
      const request = opening(protocol, at.outside, at.node, NODE_PORT, { sourcePort: 41000 + fastForward });
      const sourceOfRequest = () => {
        const { frame, verdict, tag } = node.run('ingress', 'eth0', request);
        assert.equal(verdict, fastForward ? 'redirect' : 'next');
        if (!fastForward) node.run('egress', 'eth0', frame, { tag, cameBy: DEVICES.eth0.ifindex });
        return node.flowOf(request).masquerade;
      };
      node.setDevice('eth0', { own: 'narrowNode', borrows: true });
      assert.equal(sourceOfRequest(), at.narrowNode);
      node.setDevice('eth0');
      assert.equal(sourceOfRequest(), protocol === 'udp' ? at.node : at.narrowNode);
      // A flow keeps an address that was the device's own, even when the device comes to prefer another.
      node.setDevice('eth0', { own: 'narrowNode' });
      assert.equal(sourceOfRequest(), protocol === 'udp' ? at.node : at.narrowNode);
    }
  },
);
