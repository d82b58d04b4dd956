// Two cores at the same maps. A race is a matter of chance, so VEER_RACE_ROUNDS multiplies each test's length.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { Worker } from 'node:worker_threads';
import { slotKey } from '../../dist/dataplane/counters.js';
import { decision } from '../../dist/dataplane/layout.generated.js';
import { BPFFS } from '../lab/sandbox.js';
import { until } from '../lab/wait.js';
import { ADDRESSES, DEVICES, OBJECTS, PacketNode } from './harness.js';
import { masqueradedSteps } from './masqueraded.js';
import { converse } from './stream.js';

const at = ADDRESSES[4];
const LENGTH = Number(process.env.VEER_RACE_ROUNDS ?? 1);
const [STOP, ROUNDS] = [0, 1];

// Small tables, so that keys share hash buckets.
const node = await PacketNode.load(OBJECTS[0], { maxFrontends: 64, maxBackends: 128 });

/** Repeats `step` beside a job of racer.js until both have done their rounds. Resolves to the job's failed rounds. */
async function race(program, job, { ours, theirs }, step) {
  const pin = `${BPFFS}/racer`;
  program.pin(pin);
  const signals = new Int32Array(new SharedArrayBuffer(8));
  const worker = new Worker(new URL('racer.js', import.meta.url), { workerData: { pin, signals, ...job } });
  const finished = once(worker, 'message');
  try {
    await Promise.race([finished, until('the other thread', () => Atomics.load(signals, ROUNDS) > 0)]);
    for (let round = 0; round < ours * LENGTH || Atomics.load(signals, ROUNDS) < theirs * LENGTH; round++)
      await step(round);
  } finally {
    Atomics.store(signals, STOP, 1);
    rmSync(pin);
  }
  return (await finished)[0];
}

test('while backend sets are replaced, no lookup misses or finds a wrong backend', async (t) => {
  const ports = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12].map((port) => ({ port, targetPort: 8000 + port }));
  const sets = [['remote'], ['remote', 'otherRemote', 'local'], ['local', 'client']];
  const versions = sets.map((backends) => node.compile(backends, { at: 'otherClusterIP', ports }));
  const questions = ports.map(({ port, targetPort }) => ({
    question: decision.encode({
      question: { client: at.client, destination: at.otherClusterIP, port, protocol: 6 },
    }),
    backendPort: targetPort,
  }));
  await node.apply(versions[0]);
  const job = { job: 'ask', questions, device: DEVICES.lo };
  await race(node.harness.program('check_decision'), job, { ours: 1000, theirs: 500 }, (round) =>
    node.apply(versions[round % versions.length]),
  );

  const tally = node.harness.map('tallies').lookup(slotKey(0));
  const [asked, missed, wrong] = [0, 8, 16].map((offset) => Number(tally.readBigUInt64LE(offset)));
  t.diagnostic(`${asked} lookups`);
  assert.ok(asked >= 1_000_000);
  assert.deepEqual({ missed, wrong }, { missed: 0, wrong: 0 });
});

test('two cores that open and close the same flows leak no entry and no budget', async () => {
  await node.reset();
  await node.serve(['remote']);
  const steps = Object.values(masqueradedSteps(at, at.outside)).flat();
  const ports = [50_000, 50_001];
  await race(node.runner, { job: 'converse', steps, ports }, { ours: 5000, theirs: 5000 }, (round) =>
    converse(node.runner, steps, ports[round % 2]),
  );
  assert.ok(node.flows().length <= ports.length);
  await until('a consistent flow table', () => node.audit() ?? true, { timeout: 1000 });
});

test('flows that open, talk and close while the table is switched stay whole', async () => {
  await node.reset();
  await node.serve(['remote']);
  const tables = [await node.newTable(), node.table];
  const steps = Object.values(masqueradedSteps(at, at.outside)).flat();
  const ports = Array.from({ length: 8 }, (_, index) => 50_000 + index);
  const failed = await race(
    node.runner,
    { job: 'converse', steps, ports },
    { ours: 10, theirs: 2000 },
    (round) => {
      node.beginMove(tables[round % 2]);
      node.finishMove();
    },
  );
  // A SYN is dropped if it replaces a closed flow in the instant in which that flow moves.
  const { update_race: repeatedSyns = 0, ...otherDrops } = node.newDrops();
  assert.deepEqual([failed.length, otherDrops], [repeatedSyns, {}]);
  await until('a consistent flow table', () => node.audit() ?? true, { timeout: 1000 });
});
