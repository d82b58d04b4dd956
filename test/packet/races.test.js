// Two threads run the programs on the same maps at once. Whether a race occurs is a matter of chance, so
// VEER_RACE_ROUNDS can multiply each test's length.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { Worker } from 'node:worker_threads';
import { slotKey } from '../../dist/dataplane/counters.js';
import { decision } from '../../dist/layout/layout.generated.js';
import { BPFFS } from '../lab/sandbox.js';
import { until } from '../lab/wait.js';
import { Connection } from '../support/packet/connection.js';
import { ADDRESSES, DEVICES, frameOf, OBJECTS, PacketNode, TcpFlag } from '../support/packet/harness.js';
import { masqueradedSteps } from '../support/packet/masqueraded.js';
import { audit } from '../support/packet/flow-table.js';
import { converse } from '../support/packet/stream.js';

const at = ADDRESSES[4];
const LENGTH = Number(process.env.VEER_RACE_ROUNDS ?? 1);
const [STOP, ROUNDS] = [0, 1];

// The Service maps are small, so that their keys share hash buckets.
const node = await PacketNode.load(OBJECTS[0], { maxFrontends: 64, maxBackends: 128, maxFlows: 16_384 });

/** How many rounds the other thread did in the last race. */
let theirRounds;

/**
 * Repeats `step(round, theirRound)` while racer.js repeats a job, until both threads have done their rounds.
 * Resolves to the rounds in which the job failed.
 */
async function race(program, job, { ours, theirs }, step) {
  const pin = `${BPFFS}/racer`;
  program.pin(pin);
  const signals = new Int32Array(new SharedArrayBuffer(8));
  const worker = new Worker(new URL('../support/packet/racer.js', import.meta.url), {
    workerData: { pin, signals, ...job },
  });
  const finished = once(worker, 'message');
  try {
    await Promise.race([finished, until('the other thread', () => Atomics.load(signals, ROUNDS) > 0)]);
    for (let round = 0; round < ours * LENGTH || Atomics.load(signals, ROUNDS) < theirs * LENGTH; round++)
      await step(round, Atomics.load(signals, ROUNDS));
  } finally {
    Atomics.store(signals, STOP, 1);
    rmSync(pin);
  }
  const [failed] = await finished;
  theirRounds = Atomics.load(signals, ROUNDS);
  return failed;
}

test('while backend sets are replaced, no lookup misses or finds a wrong backend', async (t) => {
  const ports = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12].map((port) => ({ port, targetPort: 8000 + port }));
  const sets = [['remote'], ['remote', 'otherRemote', 'local'], ['local', 'client']];
  const versions = sets.map((backends) => node.compile(backends, { at: 'otherClusterIP', ports }));
  const queries = ports.map(({ port, targetPort }) => ({
    query: decision.encode({
      query: { client: at.client, destination: at.otherClusterIP, port, protocol: 6 },
    }),
    backendPort: targetPort,
  }));
  await node.apply(versions[0]);
  const job = { job: 'ask', queries, device: DEVICES.lo, repeat: 2000 };
  await race(node.harness.program('check_decision'), job, { ours: 1000, theirs: 500 }, (round) =>
    node.apply(versions[round % versions.length]),
  );

  const tally = node.harness.map('tallies').lookup(slotKey(0));
  const [asked, missed, wrong] = [0, 8, 16].map((offset) => Number(tally.readBigUInt64LE(offset)));
  t.diagnostic(`${asked} lookups`);
  assert.deepEqual({ asked, missed, wrong }, { asked: theirRounds * job.repeat, missed: 0, wrong: 0 });
});

const conversationOf = (client) => {
  const { syn, synAck, ack, reset } = masqueradedSteps(at, client);
  return [...syn, ...synAck, ...ack, ...reset];
};
const portsFrom = (first, count) => Array.from({ length: count }, (_, index) => first + index);

const clientPorts = () => node.flows().map(({ clientPort }) => clientPort);

test('two cores that open the same flow at once make only one', async () => {
  await node.reset();
  await node.serve(['remote']);
  const [steps, ports] = [masqueradedSteps(at, at.outside).syn, portsFrom(40_000, 4000)];
  // No port is closed and used again, because the next connection would clear a duplicate away.
  let joined;
  const rounds = { ours: 0, theirs: 2 * ports.length };
  await race(node.runner, { job: 'converse', steps, ports }, rounds, (_, theirRound) => {
    // Send each SYN just as the other thread starts on the same port.
    if (theirRound !== joined) converse(node.runner, steps, ports[theirRound % ports.length]);
    joined = theirRound;
  });
  const opened = clientPorts();
  assert.deepEqual(
    { flows: opened.length, ports: new Set(opened).size },
    { flows: ports.length, ports: ports.length },
  );
  node.audit();
});

test('two cores that open and close the same flows leave the ports usable, and leak no flow', async () => {
  await node.reset();
  await node.serve(['remote']);
  const [steps, ports] = [conversationOf(at.outside), [50_000, 50_001]];
  await race(node.runner, { job: 'converse', steps, ports }, { ours: 5000, theirs: 5000 }, (round) =>
    converse(node.runner, steps, ports[round % 2]),
  );
  assert.ok(node.flows().length <= ports.length, 'a port has several flows');
  node.audit();
  // In the race, one thread may reset the other's connection. Without the race, each must succeed.
  for (const port of ports) assert.notEqual(converse(node.runner, steps, port), 0);
  assert.deepEqual(clientPorts().sort(), ports);
});

test('two clients that race for the same masquerade ports never share one', async () => {
  await node.reset();
  await node.serve(['remote']);
  const [ours, theirs] = [at.outside, at.otherOutside].map(conversationOf);
  const ports = portsFrom(50_000, 4);
  let lost = 0;
  const failed = await race(
    node.runner,
    { job: 'converse', steps: theirs, ports },
    { ours: 5000, theirs: 5000 },
    (round) => {
      if (!converse(node.runner, ours, ports[round % ports.length])) lost++;
    },
  );
  assert.deepEqual([lost, failed], [0, []]);
  node.audit();
});

test('when two cores change one flow at once, both changes hold', async () => {
  await node.reset();
  await node.serve(['remote']);
  const connection = new Connection(node, at, 'tcp').establish();
  const { requests, replies } = connection.flow;
  // The other thread repeats the client's FIN. This thread sends the client's ACKs, and once the backend's FIN.
  const frames = [{ flags: TcpFlag.FIN | TcpFlag.ACK }, {}].map((changes) =>
    frameOf('ingress', 'client', { ...connection.clientPacket, ...changes }),
  );
  const steps = [['ingress', DEVICES.client, frames[0], true]];
  let ours = 0;
  const job = { job: 'converse', steps, ports: [connection.first.sourcePort] };
  await race(node.runner, job, { ours: 20_000, theirs: 20_000 }, (round) => {
    node.run('ingress', 'client', frames[1]);
    if (round === 10_000) connection.fromBackend({ flags: TcpFlag.FIN | TcpFlag.ACK });
    ours++;
  });
  const { flow } = connection;
  const length = frames[0].length - 14;
  const sent = ours + theirRounds - (node.newDrops().update_race ?? 0);
  assert.equal(Number(flow.requests.bytes - requests.bytes), sent * length);
  assert.equal(Number(flow.replies.bytes - replies.bytes), length);
  assert.deepEqual(flow.states, ['answered', 'established', 'client_fin', 'backend_fin']);
});

test('connections that open and close during resizes lose no packet', async () => {
  await node.reset();
  await node.serve(['remote']);
  const job = { job: 'converse', steps: conversationOf(at.outside), ports: portsFrom(50_000, 8) };
  const tables = [];
  const failed = await race(node.runner, job, { ours: 4, theirs: 2000 }, async (round) => {
    tables.push(node.table);
    await node.beginResize(64 << (round % 3));
    node.openFlowsInOwnTable();
    await node.finishResize();
  });
  assert.deepEqual([failed, node.newDrops()], [[], {}]);
  [...tables, node.table].forEach(audit);
});
