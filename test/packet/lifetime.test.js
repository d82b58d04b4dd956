// How long a silent flow is kept in each state. It expires with no agent and no timer.
import assert from 'node:assert/strict';
import { readFlowUsage } from '../../dist/dataplane/flow-walk.js';
import { readUsedPorts } from '../../dist/dataplane/service-counters.js';
import { Connection } from '../support/packet/connection.js';
import { backdate } from '../support/packet/flow-table.js';
import { DEVICES, NODE_PORT, opening, packetTest, TcpFlag } from '../support/packet/harness.js';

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
    return connection.flow.slot;
  });
  node.entries.setDevice(DEVICES.client.ifindex, undefined);
  await node.sweep();
  assert.deepEqual(new Set(node.flows().map(({ slot }) => slot)), new Set([recent, others]));
});
