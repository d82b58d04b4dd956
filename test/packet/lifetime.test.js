// Flows end by the kernel's timers, with no agent, and survive a move to another table.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { flowKey, flowValue } from '../../dist/dataplane/layout.generated.js';
import { until } from '../lab/wait.js';
import { backendOf, Connection } from './connection.js';
import { countEntries, entriesOf, isHead, usageOf } from './flow-table.js';
import { ADDRESSES, NODE_PORT, OBJECTS, opening, packetTest, PacketNode, TcpFlag } from './harness.js';
import { masqueradedSteps } from './masqueraded.js';
import { converse } from './stream.js';

const { FIN, RST, ACK } = TcpFlag;
const [HOUR, DAY] = [3600, 86_400];
/** A timer first looks at its flow after five seconds. This allows for that and for a slow machine. */
const MARGIN = 20;

const established = (it) => it.establish();
const oneFin = (it) => it.establish().fromClient({ flags: FIN | ACK });

/** [protocol, what happens, the seconds it has been silent, whether it stays, its age, the entries that were silent] */
const LIVES = {
  'idle for almost a day': ['tcp', established, DAY - MARGIN, true],
  'idle for a day': ['tcp', established, DAY, false],
  'a year old and in use': ['tcp', established, 0, true, 365 * DAY],
  'half closed for almost an hour': ['tcp', oneFin, HOUR - MARGIN, true],
  'half closed for an hour': ['tcp', oneFin, HOUR, false],
  closed: ['tcp', (it) => oneFin(it).fromBackend({ flags: FIN | ACK }), 0, false],
  reset: ['tcp', (it) => it.establish().fromClient({ flags: RST }), 0, false],
  'half open for ten seconds': ['tcp', (it) => it.answer(), 10, false],
  'half open, with a backend that still answers': ['tcp', (it) => it.answer(), 10, false, 10, isHead],
  'kept by the backend alone': ['tcp', established, DAY, true, DAY, isHead],
  'an association idle for almost a day': ['sctp', established, DAY - MARGIN, true],
  'a recent exchange': ['udp', established, 30 - MARGIN, true],
  'an old exchange': ['udp', established, 30, false],
  'a paused stream': ['udp', established, 120 - MARGIN, true, HOUR],
  'an ended stream': ['udp', established, 120, false, HOUR],
  'datagrams that nobody answered': ['udp', (it) => it, 30, false, HOUR],
};

/** A write from here cancels an entry's timer. Moving the flow starts it again. */
function backdate(node, id, silence, age = silence, which = () => true) {
  for (const entry of entriesOf(node.table).filter((each) => each.id === id && which(each))) {
    const times = { lastSeen: (entry.lastSeen - silence) >>> 0, created: (entry.created - age) >>> 0 };
    node.table.update(flowKey.encode(entry.key), flowValue.encode({ entry: { ...entry, ...times } }));
  }
}

async function eachFlowLivesItsTime(node, at) {
  await node.serve(['remote']);
  const names = new Map();
  for (const [name, [protocol, history, silence, , age, which]] of Object.entries(LIVES)) {
    const { id } = history(new Connection(node, at, protocol)).flow;
    backdate(node, id, silence, age, which);
    names.set(id, name);
  }
  node.beginMove(await node.newTable());
  node.finishMove();
  const staying = Object.keys(LIVES).filter((name) => LIVES[name][3]);
  await until('flows to expire', () => usageOf(node).flows <= staying.length && (node.audit() ?? true));
  assert.deepEqual(
    node
      .flows()
      .map(({ id }) => names.get(id))
      .sort(),
    staying.sort(),
  );
}

/** The kernel gives no timer to a table that user space has let go of, as when it is out of memory. */
async function moveWithoutTimers(node, at) {
  await node.serve(['remote']);
  const open = new Connection(node, at, 'tcp').establish();
  const halfOpen = new Connection(node, at, 'tcp').flow;
  // When this one is gone, the others have left the queue of new flows, so only the move can put them there.
  new Connection(node, at, 'tcp').establish().fromClient({ flags: RST });
  await until('the first look', () => usageOf(node).flows < 3);
  backdate(node, halfOpen.id, 10);
  node.beginMove(await node.newTable());
  node.table.close();
  node.finishMove();
  assert.equal(backendOf(node, open.clientPacket), open.backend);
  await until('the half-open flow to expire', () => usageOf(node).halfOpen === 0);
  assert.deepEqual(usageOf(node), { flows: 1, halfOpen: 0 });
}

async function everyPathLeavesNothing(node, at) {
  const open = (source, hook, device, ...later) => {
    const { verdict, frame, tag } = node.run(hook, device, opening('udp', source, at.node, NODE_PORT));
    if (later.length > 0 && verdict === 'next') node.run(...later, frame, { tag });
  };
  await node.serve(['client']);
  for (const fastForward of [false, true]) {
    node.configure({ fastForward, udpIdleTimeoutMs: 1000 });
    open(at.outside, 'ingress', 'eth0');
    open(at.outside, 'ingress', 'eth0', 'egress', 'client');
    open(at.client, 'ingress', 'client');
    open(at.node, 'egress', 'lo');
  }
  assert.deepEqual(usageOf(node), { flows: 8, halfOpen: 8 });
  await until('an empty table', () => entriesOf(node.table).length === 0);
  assert.deepEqual(usageOf(node), { flows: 0, halfOpen: 0 });
}

/** Half-open flows outlive their first look, so both those in the queue and those past it need a timer. */
async function moreThanTheQueueHolds(node, at) {
  const flows = node.map('young_flows').info().maxEntries + 2000;
  const syns = [at.outside, at.otherOutside].map((client) => masqueradedSteps(at, client).syn.slice(0, 1));
  await node.serve(['local'], { externalTrafficPolicy: 'Local' });
  for (let index = 0; index < flows; index++) converse(node.runner, syns[index % 2], 2000 + (index >> 1));
  assert.equal(node.newEvents().flow_opened, flows);
  await until('an empty table', () => countEntries(node.table) === 0, { interval: 500, timeout: 60_000 });
  assert.deepEqual(usageOf(node), { flows: 0, halfOpen: 0 });
}

packetTest(
  'flows are served from both tables during a move',
  { objects: [OBJECTS[0]] },
  async ({ node, at, protocol }) => {
    await node.serve(['remote']);
    const old = new Connection(node, at, protocol);
    const previous = node.table;
    node.spareTable ??= await node.newTable();
    node.beginMove(node.spareTable);
    await node.serve(['remote', 'otherRemote']);
    old.establish();
    const fresh = new Connection(node, at, protocol).establish();
    assert.deepEqual([entriesOf(previous).length, entriesOf(node.table).length], [2, 2]);
    node.finishMove();
    node.spareTable = previous;

    assert.deepEqual(entriesOf(previous), []);
    for (const connection of [old, fresh]) {
      assert.equal(backendOf(node, connection.clientPacket), connection.backend);
      assert.deepEqual(connection.flow.states, ['answered', 'established']);
    }
  },
);

test('flows expire by themselves', { concurrency: true }, async (t) => {
  await Promise.all([
    t.test('each after its own time', async () =>
      eachFlowLivesItsTime(await PacketNode.load(OBJECTS[0]), ADDRESSES[6]),
    ),
    t.test('leaving nothing, on every path', async () =>
      everyPathLeavesNothing(await PacketNode.load(OBJECTS[1]), ADDRESSES[4]),
    ),
    t.test('also after a move that could start no timer, which open connections survive', async () =>
      moveWithoutTimers(await PacketNode.load(OBJECTS[1]), ADDRESSES[4]),
    ),
    t.test('also when more are new than the queue holds', async () =>
      moreThanTheQueueHolds(await PacketNode.load(OBJECTS[0], { maxFlows: 70_000 }), ADDRESSES[4]),
    ),
  ]);
});
