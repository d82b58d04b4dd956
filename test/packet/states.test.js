// What a flow remembers: how far its connection has come, and which backend it has.
import assert from 'node:assert/strict';
import { affinity } from '../../dist/dataplane/layout.generated.js';
import { scanMap } from '../../dist/native/scan.js';
import { backendOf, Connection } from './connection.js';
import { opening, packetTest, SctpChunk, TcpFlag } from './harness.js';

const { FIN, RST, ACK } = TcpFlag;
const TCP = { protocols: ['tcp'] };
const BOTH = ['remote', 'otherRemote'];
const OPEN = ['answered', 'established'];
/** Enough for a fair choice between two backends to differ, but once in 2 ** 40. */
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

const TCP_STATES = {
  'a SYN': [[], []],
  'a blind ACK': [[fromClient(ACK)], []],
  'an answer to another SYN': [[(it) => it.fromBackend({ ...it.reply, ack: 5 })], []],
  'a refusal': [[fromBackend(RST | ACK)], ['answered', 'reset']],
  'a wrong acknowledgement': [[answered, (it) => it.fromClient({ ack: 5 })], ['answered']],
  'a reset of the answer': [
    [answered, fromClient(RST)],
    ['answered', 'reset'],
  ],
  'a blind reset in the handshake': [
    [fromClient(RST, 2 ** 29), answered, fromClient(RST, 2 ** 29), fromClient(ACK)],
    OPEN,
  ],
  'a handshake': [[established], OPEN],
  'one FIN': [
    [established, fromClient(FIN | ACK)],
    [...OPEN, 'client_fin'],
  ],
  'both FINs': [
    [established, fromBackend(FIN | ACK), fromClient(FIN | ACK)],
    [...OPEN, 'client_fin', 'backend_fin'],
  ],
  "the client's reset": [
    [established, fromClient(RST)],
    [...OPEN, 'reset'],
  ],
  "the backend's reset, after data": [
    [established, fromBackend(RST | ACK, 3000)],
    [...OPEN, 'reset'],
  ],
  'a reset far ahead': [
    [established, fromBackend(RST, 2 ** 20)],
    [...OPEN, 'maybe_reset'],
  ],
  'resets and FINs out of the window': [
    [
      established,
      ...[RST, FIN | ACK].flatMap((flags) => [fromClient(flags, 2 ** 29), fromBackend(flags, 2 ** 29)]),
    ],
    OPEN,
  ],
};

packetTest("a TCP flow's state follows only what the ends would believe", TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  for (const [name, [steps, states]] of Object.entries(TCP_STATES)) {
    const connection = new Connection(node, at, 'tcp');
    for (const step of steps) step(connection);
    assert.deepEqual({ [name]: connection.flow.states }, { [name]: states });
  }
});

packetTest(
  'an SCTP flow is closed only by an abort with one of its tags',
  { protocols: ['sctp'] },
  async ({ node, at }) => {
    await node.serve(['remote']);
    for (const end of ['fromClient', 'fromBackend']) {
      const association = new Connection(node, at, 'sctp').establish();
      assert.deepEqual(association[end]({ chunk: SctpChunk.ABORT, tag: 0x9999 }).flow.states, OPEN);
      assert.deepEqual(association[end]({ chunk: SctpChunk.ABORT }).flow.states, [...OPEN, 'reset']);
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
  const { id } = connection.flow;
  const newSyn = (index) => backendOf(node, { ...connection.first, seq: index });
  assert.deepEqual(distinct(newSyn), new Set([connection.backend]));
  assert.equal(connection.flow.id, id);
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

packetTest('affinity holds until its backend leaves or its time is up', TCP, async ({ node, at }) => {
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
