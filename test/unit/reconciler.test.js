// Which map entries the reconciler writes for a change, and what it does when they do not fit.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { compileInSteps, compileService } from '../../dist/compile/compile.js';
import * as layout from '../../dist/layout/layout.generated.js';
import { planService } from '../../dist/model/service.js';
import { CONTEXT, Harness, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';

const { BackendFlag } = layout;

const addressOf = (prefix, number) => `${prefix}.${number >> 16}.${(number >> 8) & 255}.${number & 255}`;
const pods = (count, first = 0) => Array.from({ length: count }, (_, index) => addressOf(10, first + index));
const service = (name, number, fields) =>
  serviceRecord(name, { clusterIPs: [addressOf(11, number)], ...fields });

function frontendAt({ memory }, address, port = 80) {
  const value = memory.maps.frontends.get(layout.frontendKey.encode({ address, port, protocol: 6 }));
  return value && layout.frontend.read(value, 0);
}

async function harnessWith(records, sizes) {
  const harness = new Harness(sizes);
  harness.put(...records);
  await harness.settled();
  return harness;
}

test('a change writes only what differs, however many Services there are', async () => {
  const records = pods(500).flatMap((_, at) => [
    service(`s${at}`, at),
    sliceRecord(`s${at}`, pods(3, at * 3)),
  ]);
  const harness = await harnessWith(records);
  harness.put(sliceRecord('s7', pods(3, 21)), service('s7', 7));
  assert.equal(await harness.settled(), 0);
  // The writes are three new slots, a new member, the frontend, and the removal of three slots and a member.
  harness.put(sliceRecord('s7', pods(3, 22)));
  assert.equal(await harness.settled(), 9);
  harness.restart();
  assert.equal(await harness.settled(), 0, 'a restart');
});

test('a burst of changes to one Service is written once', async () => {
  const harness = await harnessWith([service('web', 1), sliceRecord('web', pods(1))]);
  for (let first = 1; first <= 100; first++) harness.put(sliceRecord('web', pods(1, first)));
  assert.equal(await harness.settled(), 5);
});

test('a large Service is written in batches between which the event loop runs', async () => {
  const harness = await harnessWith([service('web', 1)]);
  const seen = new Set();
  let watching = true;
  const poll = () => watching && seen.add(harness.memory.maps.backends.entries.size) && setImmediate(poll);
  poll();
  harness.put(sliceRecord('web', pods(30_000)));
  await harness.settled();
  watching = false;
  assert.equal(frontendAt(harness, '11.0.0.1').cluster.count, 30_000);
  assert.ok([...seen].some((size) => size > 0 && size < 30_000));
});

test('members tell which sets they are in, and the local set is written only for a Local policy', async () => {
  const endpoints = [
    { address: '10.0.0.1', nodeName: 'here' },
    { address: '10.0.0.2' },
    { address: '10.0.0.3', ready: false, terminating: true },
    { address: '10.0.0.4', ready: false, serving: false },
  ];
  const harness = await harnessWith([service('web', 1), sliceRecord('web', endpoints)]);
  const { backends, members } = harness.memory.maps;
  const flags = [...members.entries.values()].map((value) => layout.member.read(value, 0).flags);
  const { ON_NODE, IN_CLUSTER_SET, IN_LOCAL_SET } = BackendFlag;
  assert.deepEqual(flags, [ON_NODE | IN_CLUSTER_SET | IN_LOCAL_SET, IN_CLUSTER_SET, 0]);
  assert.deepEqual([frontendAt(harness, '11.0.0.1').local.count, backends.entries.size], [1, 2]);

  harness.put(service('web', 1, { internalLocal: true }));
  await harness.settled();
  assert.equal(backends.entries.size, 3);
  harness.put(sliceRecord('web', endpoints.slice(0, 1)));
  await harness.settled();
  assert.equal(backends.entries.size, 1, 'equal sets are one');
});

test('flows are asked to check again only when something went away', async () => {
  const harness = await harnessWith([service('web', 1), sliceRecord('web', pods(2))]);
  const after = async (...records) => {
    harness.put(...records);
    await harness.settled();
    return harness.tables.takeRecheck();
  };
  assert.equal(await after(), true, 'a start');
  assert.equal(await after(sliceRecord('web', pods(3))), false, 'a new backend');
  assert.equal(await after(sliceRecord('web', pods(2))), true, 'a backend less');
  assert.equal(await after(service('web', 1, { externalIPs: ['192.0.2.1'] })), false, 'a new frontend');
  const older = service('older', 2, { externalIPs: ['192.0.2.1'], createdAt: 0 });
  assert.equal(await after(older), true, 'a frontend changes its owner');
  assert.equal(
    await after(service('older', 3, { ...older, clusterIPs: ['11.0.0.3'] })),
    true,
    'a frontend less',
  );
});

test('a Service past a limit keeps its state, also across a restart, until it fits', async () => {
  const records = [
    service('big', 1),
    sliceRecord('big', pods(4)),
    service('other', 2),
    sliceRecord('other', pods(4)),
  ];
  const harness = await harnessWith([...records, service('filler', 3), sliceRecord('filler', pods(20))], {
    backends: 32,
  });
  const counts = () => ['11.0.0.1', '11.0.0.2'].map((address) => frontendAt(harness, address).cluster.count);
  harness.put(sliceRecord('big', pods(10)), sliceRecord('other', pods(3, 1)));
  await harness.settled();
  assert.deepEqual([[...harness.refusals], counts()], [[['default/big', 'TableFull']], [4, 3]]);
  harness.restart();
  assert.equal(await harness.settled(), 0);
  assert.deepEqual([[...harness.refusals], counts()], [[['default/big', 'TableFull']], [4, 3]]);
  harness.removeService('filler');
  await harness.settled();
  assert.deepEqual([[...harness.refusals], counts()], [[], [10, 3]]);
});

test('a backend set holds at most 65,535 backends', async () => {
  const harness = await harnessWith([service('web', 1), sliceRecord('web', pods(2))]);
  harness.put(sliceRecord('web', pods(65_536)));
  assert.equal(await harness.settled(), 0);
  assert.deepEqual([...harness.refusals], [['default/web', 'TooLarge']]);
});

test('a Maglev table counts toward what a Service may take', async () => {
  const maglev = service('web', 1, { annotations: { 'veer.io/algorithm': 'maglev' } });
  const harness = await harnessWith([maglev, sliceRecord('web', pods(2))], { backends: 800 });
  assert.deepEqual([...harness.refusals], [['default/web', 'TooLarge']]);
});

test('a start repairs entries that someone removed by hand', async () => {
  const harness = await harnessWith([service('web', 1), sliceRecord('web', pods(3))]);
  const expected = harness.memory.contents();
  for (const table of ['services', 'backends', 'members', 'frontends']) {
    const memory = harness.memory.copy();
    const { entries } = memory.maps[table];
    entries.delete([...entries.keys()][0]);
    harness.restart(memory);
    await harness.settled();
    assert.deepEqual(memory.contents(), expected, table);
  }
});

test('a Service whose writes fail has one retry waiting, however often it changes', async (t) => {
  const harness = await harnessWith([service('web', 1)]);
  const timers = t.mock.method(globalThis, 'setTimeout', () => ({ unref() {} }));
  harness.memory.isOutOfMemory = () => true;
  for (const count of [1, 2, 3]) {
    harness.put(sliceRecord('web', pods(count)));
    await harness.settled();
  }
  assert.equal(harness.refusals.get('default/web'), 'WriteFailed');
  assert.equal(timers.mock.callCount(), 1);
});

test('a large Service is compiled in many steps, which other compiles may come between', () => {
  const planOf = (name, count) => planService(service(name, 1), [sliceRecord(name, pods(count))], CONTEXT);
  const [large, small] = [planOf('large', 5000), planOf('small', 3)];
  const steps = compileInSteps('default/large', large);
  let step;
  let count = 0;
  for (; !(step = steps.next()).done; count++) compileService('default/small', small);
  assert.ok(count >= 50, `${count} steps`);
  assert.deepEqual(step.value, compileService('default/large', large));
});
