// Which flows a full table evicts, and what share of the table one source can take.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { readTimeouts } from '../../dist/dataplane/flow-tables.js';
import { lackOfSlots, sourceOf } from '../../dist/cli/state/flow-capacity.js';
import { sampleTable } from '../../dist/cli/state/flow-sources.js';
import { backendOf, Connection } from '../support/packet/connection.js';
import { backdate } from '../support/packet/flow-table.js';
import { ADDRESSES, NODE_PORT, OBJECTS, opening, PacketNode, TcpFlag } from '../support/packet/harness.js';
import { masqueradedSteps } from '../support/packet/masqueraded.js';
import { converse } from '../support/packet/stream.js';

const at = ADDRESSES[4];
const SLOTS = 256;
const node = await PacketNode.load(OBJECTS[0], { maxFlows: SLOTS });

function overloadTest(name, body) {
  test(name, async () => {
    await node.reset();
    await node.serve(['remote']);
    await body();
    node.audit();
  });
}

const times = (count, action) => Array.from({ length: count }, (_, index) => action(index));
const heldBy = (address) => node.flows().filter(({ client }) => client === address).length;
const evictions = () => Object.keys(node.newEvents()).filter((name) => name.startsWith('evicted'));

/** Opens connections until well after the first drop, and returns those that got a flow. */
function takeAll(pod) {
  const connections = [];
  for (let tries = 0; tries < 4 * SLOTS; tries++) {
    const first = opening('tcp', at[pod], at.clusterIP, 80);
    if (node.run('ingress', pod, first).verdict !== 'drop')
      connections.push(new Connection(node, at, 'tcp', pod, first).establish());
  }
  return connections;
}

function takeAllFromOutside(client) {
  const { syn, synAck, ack } = masqueradedSteps(at, client);
  times(4 * SLOTS, (index) => converse(node.runner, [...syn, ...synAck, ...ack], 2000 + index));
}

function assertAlive(connections) {
  for (const { clientPacket, backend, pod } of connections)
    assert.equal(backendOf(node, clientPacket, pod), backend);
}

overloadTest('a pod gets three quarters of what the others leave, and no connection is evicted', () => {
  const greedy = takeAll('client');
  assert.deepEqual([greedy.length, Object.keys(node.newDrops())], [192, ['source_limit']]);
  const [second, third] = [takeAll('local'), takeAll('otherPod')];
  assert.deepEqual([second.length, third.length], [48, 16]);
  node.newDrops();
  node.traverse(opening('udp', at.node, at.clusterIP, 80), ['egress', 'eth0', 'drop table_full']);
  assertAlive([...greedy, ...second, ...third]);
  assert.deepEqual(evictions(), []);

  greedy[0].fromClient({ flags: TcpFlag.RST });
  times(200, () => node.run('egress', 'eth0', opening('udp', at.node, at.clusterIP, 80)));
  assert.equal(heldBy(at.node), 1);
});

overloadTest(
  'the commands agree with the programs on which source gets no slot, whatever the others hold',
  () => {
    const clients = {
      client: 'pod',
      local: 'pod',
      otherPod: 'pod',
      outside: 'uplink',
      otherOutside: 'uplink',
    };
    const verdicts = () => {
      const sample = sampleTable(node.table, readTimeouts(node));
      return Object.entries(clients).map(([name, arrival]) =>
        lackOfSlots(sample, sourceOf(sample, { address: at[name], arrival })),
      );
    };
    times(70, () => new Connection(node, at, 'tcp').establish());
    assert.deepEqual(verdicts(), Array(5).fill(undefined));
    for (const [index, [name, arrival]] of [...Object.entries(clients).entries()].toReversed()) {
      if (arrival === 'pod') takeAll(name);
      else takeAllFromOutside(at[name]);
      node.newDrops();
      node.run('ingress', arrival === 'pod' ? name : 'eth0', opening('tcp', at[name], at.node, NODE_PORT));
      assert.deepEqual([verdicts()[index]], Object.keys(node.newDrops()), name);
      if (name === 'otherOutside') assert.deepEqual(verdicts().slice(0, 4), Array(4).fill(undefined));
    }
  },
);

overloadTest('a pod is known by its veth, whatever address it sends from', () => {
  times(10 * SLOTS, (index) =>
    node.run('ingress', 'client', opening('udp', `10.244.1.${index % 250}`, at.clusterIP, 80)),
  );
  assert.deepEqual([node.flows().length, node.newDrops(), evictions()], [192, {}, ['evicted_half_open']]);
});

overloadTest('outside clients share three quarters, and one address gets three quarters of that', () => {
  takeAllFromOutside(at.outside);
  assert.equal(heldBy(at.outside), 144);
  for (const host of [10, 11, 12, 13]) takeAllFromOutside(`203.0.113.${host}`);
  assert.deepEqual([node.flows().length, Object.keys(node.newDrops())], [192, ['source_limit']]);
  assert.equal(takeAll('client').length, 48);
});

overloadTest('half-open flows count towards a share, so they cannot be finished past it', () => {
  const opened = times(4 * SLOTS, () => new Connection(node, at, 'tcp'));
  for (const connection of opened) connection.establish();
  assert.equal(node.flows().filter(({ phase }) => phase === 'established').length, 192);
});

overloadTest("floods evict their own flows, and leave other sources' handshakes and queries alone", () => {
  const held = times(32, () => new Connection(node, at, 'tcp', 'local').establish());
  const flood = (count) =>
    times(count, (index) => {
      const query = new Connection(node, at, 'udp');
      if (index % 2) query.answer();
      node.run('ingress', 'eth0', opening('tcp', `198.18.${index % 200}.1`, at.node, NODE_PORT));
    });
  flood(2 * SLOTS);
  for (const protocol of ['tcp', 'udp', 'tcp', 'udp']) {
    const victim = new Connection(node, at, protocol, 'otherPod');
    flood(2 * SLOTS);
    assert.ok(victim.establish().flow.states.includes('answered'));
    backdate(node.table, victim.flow, 100_000);
  }
  assertAlive(held);
  assert.deepEqual([node.newDrops(), evictions()], [{}, ['evicted_half_open', 'evicted_udp']]);
});

overloadTest('two floods that grow side by side and become streams leave slots for a third source', () => {
  const queries = times(2 * SLOTS, () =>
    ['client', 'local'].map((pod) => new Connection(node, at, 'udp', pod).answer()),
  ).flat();
  for (const flow of node.flows()) backdate(node.table, flow, 3);
  for (const query of queries) query.answer();
  assert.equal(node.flows().filter(({ phase }) => phase === 'udp_stream').length, 240);
  assert.equal(takeAll('otherPod').length, 16);
});

test('a flood that holds every masquerade port evicts its own flows, and other sources still get ports', async () => {
  const large = await PacketNode.load(OBJECTS[0], { maxFlows: 131_072 });
  await large.serve(['remote']);
  const floods = [at.outside, at.otherOutside].map((client) => masqueradedSteps(at, client).syn);
  const flood = (from, count) =>
    times(count, (index) => converse(large.runner, floods[index % 2], from + (index >> 1)));
  flood(1024, 64_000);
  const queries = times(50, () => opening('tcp', at.node, at.clusterIP, 80));
  for (const query of queries) large.run('egress', 'eth0', query);
  flood(40_000, 4000);
  assert.deepEqual(large.newDrops(), {});
  assert.equal(large.flows().filter(({ client }) => client === at.node).length, queries.length);
  large.audit();
});

test("closed flows stay while there are free slots, even if their frontend's port is above their client's", async () => {
  const large = await PacketNode.load(OBJECTS[0], { maxFlows: 16_384 });
  await large.serve(['local']);
  for (let sourcePort = 10_000; sourcePort < 10_200; sourcePort++) {
    const first = opening('tcp', at.client, at.node, NODE_PORT, { sourcePort });
    new Connection(large, at, 'tcp', 'client', first).establish().fromClient({ flags: TcpFlag.RST });
  }
  assert.deepEqual([large.newEvents(), large.flows().length], [{ flow_opened: 200 }, 200]);
  large.audit();
});

test('a full page reuses the slots of expired flows, then of closed ones, then of the oldest evictable ones', async () => {
  const page = await PacketNode.load(OBJECTS[1], { maxFlows: 16 });
  await page.serve(['remote']);
  const open = (protocol, pod = 'client') => new Connection(page, at, protocol, pod);
  const evictable = {
    flow_expired: open('tcp').establish(),
    evicted_closed: open('tcp').establish().fromClient({ flags: TcpFlag.RST }),
    evicted_udp: open('udp').establish(),
    evicted_half_open: open('tcp'),
  };
  const stream = open('udp').establish();
  backdate(page.table, stream.flow, 3);
  stream.fromClient();
  times(5, () => open('tcp').establish());
  times(5, () => open('tcp', 'local').establish());
  new Connection(page, at, 'tcp', 'eth0', opening('tcp', at.outside, at.clusterIP, 80)).establish();
  backdate(page.table, evictable.flow_expired.flow, 100_000);
  backdate(page.table, evictable.evicted_udp.flow, 5);
  backdate(page.table, stream.flow, 100);
  page.newEvents();
  const pods = ['otherPod', 'bridgedClient', 'bridgedLocal', 'bridgedOther'];
  for (const [event, connection] of Object.entries(evictable)) {
    open('tcp', pods.pop()).establish();
    assert.deepEqual([page.newEvents(), connection.flow], [{ flow_opened: 1, [event]: 1 }, undefined]);
  }
  page.traverse(opening('udp', at.node, at.clusterIP, 80), ['egress', 'eth0', 'drop table_full']);
  page.audit();
});
