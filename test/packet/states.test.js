// How a flow tracks its connection's state, and when it keeps or changes its backend.
import assert from 'node:assert/strict';
import { affinity } from '../../dist/layout/layout.generated.js';
import { scanMap } from '../../dist/native/scan.js';
import { backendOf, Connection } from '../support/packet/connection.js';
import { opening, packetTest, SctpChunk, TcpFlag } from '../support/packet/harness.js';

const { FIN, RST, ACK } = TcpFlag;
const TCP = { protocols: ['tcp'] };
const BOTH = ['remote', 'otherRemote'];
const OPEN = ['answered', 'established'];
const stateOf = ({ flow }) => [flow.phase, ...flow.states];
/** So many fair choices between two backends are all the same only once in 2 ** 40. */
const TRIES = 41;

const distinct = (choose) => new Set(Array.from({ length: TRIES }, (_, index) => choose(index)));
const fromClient =
  (flags, ahead = 0) =>
  (it) =>
    it.fromClient({ flags, seq: it.clientPacket.seq + ahead });
const fromBackend =
  (flags, ahead = 0) =>
  (it) =>
    it.fromBackend({ flags, seq: it.backendPacket.seq + ahead });
const answered = (it) => it.answer();
const established = (it) => it.establish();

const acknowledging = (end, changes) => (it) =>
  end === 'client'
    ? it.fromClient({ ...it.afterFins.client(changes), ...changes })
    : it.fromBackend({ ...it.afterFins.backend(changes), ...changes });

/** Each case is [the packets after the SYN, the flow's phase and state flags]. */
const TCP_STATES = {
  'a SYN': [[], ['syn_sent']],
  'a blind ACK': [[fromClient(ACK)], ['syn_sent']],
  'an answer to another SYN': [[(it) => it.fromBackend({ ...it.reply, ack: 5 })], ['syn_sent']],
  'a refusal': [[fromBackend(RST | ACK)], ['reset', 'answered']],
  'a wrong acknowledgement': [
    [answered, (it) => it.fromClient({ ack: 5 })],
    ['syn_received', 'answered'],
  ],
  'a reset of the answer': [
    [answered, fromClient(RST)],
    ['reset', 'answered'],
  ],
  'a blind reset in the handshake': [
    [fromClient(RST, 2 ** 29), answered, fromClient(RST, 2 ** 29), fromClient(ACK)],
    ['established', ...OPEN],
  ],
  'a handshake': [[established], ['established', ...OPEN]],
  'one FIN': [
    [established, fromClient(FIN | ACK)],
    ['fin_wait', ...OPEN, 'client_fin'],
  ],
  'an acknowledged FIN': [
    [established, fromClient(FIN | ACK), acknowledging('backend', { fin: false })],
    ['half_closed', ...OPEN, 'client_fin', 'client_fin_acked'],
  ],
  'two FINs, of which the last is lost': [
    [established, fromClient(FIN | ACK), acknowledging('backend', { fin: false, flags: FIN | ACK })],
    ['last_ack', ...OPEN, 'client_fin', 'backend_fin', 'client_fin_acked'],
  ],
  'two FINs that cross, and their acknowledgements': [
    [
      established,
      fromBackend(FIN | ACK),
      fromClient(FIN | ACK),
      acknowledging('client'),
      acknowledging('backend'),
    ],
    ['time_wait', ...OPEN, 'client_fin', 'backend_fin', 'client_fin_acked', 'backend_fin_acked'],
  ],
  'a backend that is done before the handshake is': [
    [answered, fromBackend(FIN | ACK), acknowledging('client', { fin: false })],
    ['half_closed', ...OPEN, 'backend_fin', 'backend_fin_acked'],
  ],
  "the client's reset": [
    [established, fromClient(RST)],
    ['reset', ...OPEN],
  ],
  "the backend's reset, after data": [
    [established, fromBackend(RST | ACK, 3000)],
    ['reset', ...OPEN],
  ],
  'a reset far ahead': [
    [established, fromBackend(RST, 2 ** 20)],
    ['half_closed', ...OPEN, 'maybe_reset'],
  ],
  'resets and FINs out of the window': [
    [
      established,
      ...[RST, FIN | ACK].flatMap((flags) => [fromClient(flags, 2 ** 29), fromBackend(flags, 2 ** 29)]),
    ],
    ['established', ...OPEN],
  ],
};

packetTest(
  "a TCP flow's state follows only packets that its two ends would accept",
  TCP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    for (const [name, [steps, states]] of Object.entries(TCP_STATES)) {
      const connection = new Connection(node, at, 'tcp');
      for (const step of steps) step(connection);
      assert.deepEqual({ [name]: stateOf(connection) }, { [name]: states });
    }
  },
);

packetTest(
  'an SCTP flow is closed only by an abort with one of its tags',
  { protocols: ['sctp'] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    for (const end of ['fromClient', 'fromBackend']) {
      const association = new Connection(node, at, 'sctp').establish();
      assert.equal(association[end]({ chunk: SctpChunk.ABORT, tag: 0x9999 }).flow.phase, 'established');
      assert.equal(association[end]({ chunk: SctpChunk.ABORT }).flow.phase, 'reset');
    }
  },
);

packetTest('a repeated opening packet keeps its backend', async ({ node, at, protocol }) => {
  await node.serve(BOTH);
  const connection = new Connection(node, at, protocol);
  const repeat = () => backendOf(node, connection.first);
  assert.deepEqual(distinct(repeat), new Set([connection.backend]));
  connection.establish();
  assert.deepEqual(distinct(repeat), new Set([connection.backend]));
  assert.deepEqual(node.newEvents(), { flow_opened: 1 });
});

packetTest('a new SYN chooses again, unless the connection is open', TCP, async ({ node, at }) => {
  await node.serve(BOTH);
  const connection = new Connection(node, at, 'tcp').establish();
  const newSyn = (index) => backendOf(node, { ...connection.first, seq: index });
  assert.deepEqual(distinct(newSyn), new Set([connection.backend]));
  assert.deepEqual(node.newEvents(), { flow_opened: 1 });
  connection.fromClient({ flags: RST });
  assert.equal(distinct(newSyn).size, 2);
  assert.equal(node.flows().length, 1);
});

packetTest(
  'when its backend leaves, an open connection stays, and all else moves',
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const [opening, open] = [
      new Connection(node, at, protocol),
      new Connection(node, at, protocol).establish(),
    ];
    await node.serve(['otherRemote']);
    assert.equal(backendOf(node, opening.first), at.otherRemote);
    assert.equal(backendOf(node, open.clientPacket), protocol === 'udp' ? at.otherRemote : at.remote);
    assert.equal(backendOf(node, { ...open.first, seq: 9, initiateTag: 9 }), at.otherRemote);
    assert.equal(node.newEvents().flow_moved, protocol === 'udp' ? 2 : undefined);
  },
);

packetTest('a UDP flow stays when another backend leaves', { protocols: ['udp'] }, async ({ node, at }) => {
  await node.serve(['remote']);
  const flow = new Connection(node, at, 'udp').establish();
  await node.serve([...BOTH, 'local']);
  await node.serve(BOTH);
  assert.equal(backendOf(node, flow.first), at.remote);
  assert.deepEqual(node.newEvents(), { flow_opened: 1 });
});

packetTest('affinity holds until its backend leaves or it times out', TCP, async ({ node, at }) => {
  const sticky = { sessionAffinity: 'ClientIP', sessionAffinityConfig: { clientIP: { timeoutSeconds: 60 } } };
  const connect = () => backendOf(node, opening('tcp', at.client, at.clusterIP, 80));
  const age = (seconds) => {
    const [{ keys, values }] = scanMap(node.map('affinities'));
    const stored = affinity.read(values, 0);
    node
      .map('affinities')
      .update(keys, affinity.encode({ ...stored, lastUsed: (stored.lastUsed - seconds) >>> 0 }));
  };
  await node.serve(['local'], sticky);
  connect();
  await node.serve([...BOTH, 'local'], sticky);
  assert.deepEqual(
    distinct(() => (age(50), connect())),
    new Set([at.local]),
  );
  await node.serve(BOTH, sticky);
  const [moved, ...others] = distinct(connect);
  assert.deepEqual([moved === at.local, others], [false, []]);
  assert.equal(distinct(() => (age(62), connect())).size, 2);
});
