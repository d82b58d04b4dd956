// How long a silent flow is kept in each state. It expires with no agent and no timer.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { readFlowUsage } from '../../dist/dataplane/flow-walk.js';
import { readUsedPorts } from '../../dist/dataplane/service-counters.js';
import { backendOf, Connection } from '../support/packet/connection.js';
import { audit, backdate, flowsOf } from '../support/packet/flow-table.js';
import {
  ADDRESSES,
  DEVICES,
  NODE_PORT,
  OBJECTS,
  opening,
  packetTest,
  PacketNode,
  TcpFlag,
  to,
} from '../support/packet/harness.js';
import { masqueradedSteps } from '../support/packet/masqueraded.js';
import { converse } from '../support/packet/stream.js';

const { FIN, RST, ACK } = TcpFlag;
const [HOUR, DAY] = [3600, 86_400];
/** Seconds of slack, because the clock counts whole seconds and keeps running during a test. */
const MARGIN = 4;
const DATA = { payload: Buffer.alloc(10) };

const established = (it) => it.establish();
const later = (it) => (backdate(it.node.table, it.flow, 3), it);
const backendFin = (it) => it.establish().fromBackend({ flags: FIN | ACK });
const halfClosed = (it) => backendFin(it).fromClient(it.afterFins.client({ fin: false }));
const bothFins = (it) =>
  backendFin(it).fromClient({ ...it.afterFins.client({ fin: false }), flags: FIN | ACK });
const stream = (it) => later(it.establish()).fromClient();

/** Each case is [protocol, the packets so far, the seconds of silence for which the flow is kept]. */
const LIFETIMES = {
  'an unanswered SYN': ['tcp', (it) => it, 10],
  'an answered SYN': ['tcp', (it) => it.answer(), 60],
  'an idle connection': ['tcp', established, DAY],
  'data that a vanished client does not acknowledge': [
    'tcp',
    (it) => later(it.establish()).fromBackend(DATA),
    300,
  ],
  'data that is acknowledged': ['tcp', (it) => later(it.establish()).fromBackend(DATA).fromClient(), DAY],
  'a needless retransmission whose acknowledgement is lost': [
    'tcp',
    (it) => later(it.establish()).fromBackend({ ...DATA, seq: it.backendPacket.seq - DATA.payload.length }),
    DAY,
  ],
  'a FIN that a vanished client does not acknowledge': ['tcp', backendFin, 120],
  'a half-closed connection': ['tcp', halfClosed, HOUR],
  'a last FIN that is not acknowledged': ['tcp', bothFins, 30],
  'TIME-WAIT': ['tcp', (it) => bothFins(it).fromBackend(it.afterFins.backend()), 120],
  'a reset': ['tcp', (it) => it.establish().fromClient({ flags: RST }), 10],
  'a reset that may have been ignored': [
    'tcp',
    (it) => it.establish().fromBackend({ flags: RST, seq: it.backendPacket.seq + 2 ** 20 }),
    HOUR,
  ],
  'a FIN that may be forged': [
    'tcp',
    (it) => it.establish().fromBackend({ flags: FIN | ACK, seq: it.backendPacket.seq + 2 ** 20 }),
    HOUR,
  ],
  'an idle association': ['sctp', established, DAY],
  'datagrams that nobody answered': ['udp', (it) => later(it).fromClient(), 30],
  'an exchange': ['udp', established, 30],
  'a stream': ['udp', stream, 120],
};

packetTest('a flow is kept for the timeout of its state', { protocols: ['tcp'] }, async ({ node, at }) => {
  await node.serve(['remote']);
  for (const [name, [protocol, history, seconds]] of Object.entries(LIFETIMES)) {
    const outcomes = [seconds - MARGIN, seconds + 1].map((silence) => {
      const connection = history(new Connection(node, at, protocol));
      backdate(node.table, connection.flow, silence);
      return connection.isTranslated();
    });
    assert.deepEqual({ [name]: outcomes }, { [name]: [true, false] });
  }
});

packetTest(
  "a backend's repeated answer does not keep a half-open flow",
  { protocols: ['tcp'] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    const connection = new Connection(node, at, 'tcp').answer();
    backdate(node.table, connection.flow, 40);
    backdate(node.table, connection.answer().flow, 40);
    assert.equal(connection.isTranslated(), false);
  },
);

packetTest(
  'a sweep clears out expired flows of every path, and counts the unanswered',
  { protocols: ['tcp'] },
  async ({ node, at }) => {
    const open = (source, hook, device, ...next) => {
      const { verdict, frame, tag } = node.run(hook, device, opening('tcp', source, at.node, NODE_PORT));
      if (next.length > 0 && verdict === 'next') node.run(...next, frame, { tag });
    };
    await node.serve(['client']);
    for (const fastForward of [false, true]) {
      node.configure({ fastForward });
      open(at.outside, 'ingress', 'eth0');
      open(at.outside, 'ingress', 'eth0', 'egress', 'client');
      open(at.client, 'ingress', 'client');
      open(at.node, 'egress', 'lo');
    }
    assert.deepEqual(await readFlowUsage(node), { flows: 8, halfOpen: 8 });
    for (const flow of node.flows()) backdate(node.table, flow, 11);
    assert.deepEqual(await readFlowUsage(node), { flows: 0, halfOpen: 0 });
    assert.deepEqual([node.flows(), node.newEvents().flow_expired], [[], 8]);
    assert.deepEqual(
      [...(await readUsedPorts(node)).values()].map(({ unanswered }) => unanswered),
      [8],
    );
  },
);

packetTest('the flows of a pod that is gone end after ten silent seconds', async ({ node, at, protocol }) => {
  await node.serve(['remote']);
  const pods = ['client', 'client', 'otherPod'];
  const [, recent, others] = pods.map((pod, index) => {
    const connection = new Connection(node, at, protocol, pod).establish();
    backdate(node.table, connection.flow, index === 1 ? 0 : 10);
    return connection.flow.place;
  });
  node.entries.setDevice(DEVICES.client.ifindex, undefined);
  await node.sweep();
  assert.deepEqual(new Set(node.flows().map(({ place }) => place)), new Set([recent, others]));
});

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

test('flows are served from both tables during a resize, and all arrive in the new one', async () => {
  const node = await PacketNode.load(OBJECTS[1], { maxFlows: 256 });
  const open = () =>
    [4, 6].flatMap((family) =>
      ['tcp', 'udp', 'sctp'].map((protocol) => new Connection(node, ADDRESSES[family], protocol)),
    );
  await node.serve(['remote']);
  const old = open();
  const previous = node.table;
  await node.beginResize(64);
  await node.serve(['remote', 'otherRemote']);
  const early = open();
  assert.deepEqual([flowsOf(previous).length, node.flows().length], [12, 0]);
  node.openFlowsInOwnTable();
  const all = [...old, ...early, ...open()].map((connection) => connection.establish());
  assert.deepEqual([flowsOf(previous).length, node.flows().length], [12, 6]);
  assert.deepEqual(await readFlowUsage(node), { flows: 18, halfOpen: 0 });

  // A tuple that is reserved in the previous table is not available in the new one.
  const direct = { ...old[0].first, ...to(old[0].backend, 8080) };
  node.run('ingress', 'client', direct);
  assert.notEqual(node.flowOf(direct).innerPort, direct.sourcePort);

  await node.finishResize();
  assert.deepEqual(flowsOf(previous), []);
  for (const connection of all) {
    assert.equal(backendOf(node, connection.clientPacket), connection.backend);
    assert.ok(connection.isTranslated());
  }
  [previous, node.table].forEach(audit);
});
