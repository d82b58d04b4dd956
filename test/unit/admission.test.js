// Admission of Services to the memory budget, with the real stores and reconciler, and the maps in memory.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Admission } from '../../dist/agent/admission.js';
import { Budget } from '../../dist/agent/budget.js';
import { fixedBytes } from '../../dist/agent/costs.js';
import { Reconciler } from '../../dist/agent/reconciler.js';
import { nameIn } from '../../dist/dataplane/service-counters.js';
import { frontend, Outside } from '../../dist/layout/layout.generated.js';
import { ServiceTables } from '../../dist/dataplane/service-tables.js';
import { limitsOf, MIB } from '../../dist/dataplane/sizes.js';
import { emptySurvey } from '../../dist/dataplane/survey.js';
import { Store } from '../../dist/kube/store.js';
import { MemoryTables } from '../support/unit/memory-map.js';
import { CONTEXT, serviceRecord, sliceRecord, STOPPED_CLOCK } from '../support/unit/reconciler-harness.js';

const LIMITS = limitsOf({ maxFlows: 16 }, 0);
const LIMIT = fixedBytes(LIMITS) + 5 * MIB;
const LATER = 3_600_000;

const addresses = (count) => Array.from({ length: count }, (_, index) => `10.1.${index >> 8}.${index & 255}`);
const serviceOf = (index, fields) =>
  serviceRecord(`s${index}`, { clusterIPs: [`10.96.${index >> 8}.${index & 255}`], ...fields });
const objectsOf = (count) =>
  Array.from({ length: count }, (_, index) => [
    serviceOf(index),
    sliceRecord(`s${index}`, addresses(20)),
  ]).flat();
const kindOf = (record) => ('endpoints' in record ? 'slice' : 'service');

class Node {
  refused = new Set();
  lists = 0;
  #objects = new Map();
  #busy = true;

  constructor(records, memory = new MemoryTables()) {
    this.memory = memory;
    const survey = { ...emptySurvey(), served: new Set(this.served()) };
    for (const table in survey.entries) survey.entries[table] = memory.maps[table].entries.size;
    this.budget = new Budget(LIMIT, LIMITS, survey);
    const report = (name, isRefused) => this.refused[isRefused ? 'add' : 'delete'](name);
    this.admission = new Admission({
      budget: this.budget,
      inherited: survey.served,
      reconciler: () => reconciler,
      forget: (record) => this.stores[kindOf(record)].delete(record.namespace, record.name),
      relist: async () => (this.lists++, this.put(...this.#objects.values())),
      report,
    });
    const listener = {
      applied: (name) => report(name, false),
      refused: (name) => report(name, true),
      closed() {},
      batchDone: ({ moreQueued }) => (this.#busy = moreQueued),
      failed: assert.ifError,
    };
    const reconciler = (this.reconciler = new Reconciler(listener, this.admission, STOPPED_CLOCK));
    const guard = (kind, upsert, remove) =>
      this.admission.guard(kind, { upsert: upsert.bind(reconciler), remove: remove.bind(reconciler) });
    this.handlers = {
      service: guard('service', reconciler.upsertService, reconciler.removeService),
      slice: guard('slice', reconciler.upsertSlice, reconciler.removeSlice),
    };
    this.stores = {
      service: new Store({}, this.handlers.service),
      slice: new Store({}, this.handlers.slice),
    };
    this.put(...records);
    reconciler.setContext(CONTEXT);
    reconciler.start(new ServiceTables((table) => memory.maps[table]));
  }

  put(...records) {
    for (const record of records) {
      this.#objects.set(kindOf(record) + record.name, record);
      if (this.handlers[kindOf(record)].ignores(record, false)) continue;
      this.stores[kindOf(record)].put({ record: () => record }, { ...record, version: record });
    }
  }

  delete(...records) {
    for (const record of records) {
      this.#objects.delete(kindOf(record) + record.name);
      this.handlers[kindOf(record)].ignores(record, true);
      this.stores[kindOf(record)].delete(record.namespace, record.name);
    }
  }

  async settled() {
    this.#busy = true;
    this.reconciler.recheck('none/none');
    while (this.#busy) await nextTurn();
    return this;
  }

  served() {
    return [...this.memory.maps.services.entries.values()].map((value) => nameIn(value)).sort();
  }

  get backends() {
    return this.memory.maps.backends.entries.size;
  }
}

test('in any order of the lists, each Service is served in full or refused, and a restart keeps those served', async () => {
  const objects = objectsOf(600);
  const [services, slices] = ['service', 'slice'].map((kind) =>
    objects.filter((each) => kindOf(each) === kind),
  );
  const orders = [objects, [...services, ...slices], [...slices.toReversed(), ...services]];
  for (const order of orders) {
    const node = await new Node(order).settled();
    const served = node.served();
    assert.ok(served.length > 200 && node.refused.size > 200, `${served.length} are served`);
    assert.deepEqual([served.length + node.refused.size, node.backends], [600, served.length * 20]);
    assert.ok(node.budget.status().used <= LIMIT);

    const restarted = await new Node(order.toReversed(), node.memory.copy()).settled();
    const now = new Set(restarted.served());
    assert.deepEqual(
      served.filter((name) => !now.has(name) || restarted.refused.has(name)),
      [],
    );
  }
});

test("freed memory brings refused Services back with one list, and the budget's use returns to where it began", async () => {
  const node = await new Node([]).settled();
  const empty = node.budget.status().services;
  const objects = objectsOf(400);
  node.put(...objects);
  await node.settled();
  await node.admission.retryIfDue();
  const lists = node.lists;
  await (await node.settled()).admission.retryIfDue();
  assert.ok(node.refused.size > 0 && node.lists === lists);

  node.delete(...objects.slice(0, 400));
  await (await node.settled()).admission.retryIfDue();
  await node.settled();
  assert.deepEqual([node.lists, node.refused.size, node.backends], [lists + 1, 0, 200 * 20]);
  node.delete(...objects);
  assert.equal((await node.settled()).budget.status().services, empty);
});

test('a served Service that outgrows the budget keeps its state until it shrinks or goes, and others go on', async () => {
  const objects = objectsOf(3);
  const node = await new Node(objects).settled();
  const empty = (await new Node([]).settled()).budget.status().services;
  const huge = (name) => sliceRecord(name, addresses(40_000), { name: `${name}-huge` });
  node.put(huge('s0'), huge('s1'), sliceRecord('s2', addresses(21)));
  await node.settled();
  assert.deepEqual([[...node.refused], node.backends], [['default/s0', 'default/s1'], 61]);

  node.delete(huge('s0'), serviceOf(1));
  node.put(sliceRecord('s0', addresses(5)));
  assert.deepEqual([[...(await node.settled()).refused], node.backends], [['default/s0'], 41]);
  node.delete(huge('s1'));
  await node.admission.retryIfDue(performance.now() + LATER);
  assert.deepEqual([[...(await node.settled()).refused], node.backends], [[], 26]);
  node.delete(...objects);
  assert.equal((await node.settled()).budget.status().services, empty);
});

test('a Service whose records were dropped is closed to outside clients once it gets source ranges', async () => {
  const limited = { externalIPs: ['192.0.2.1'], annotations: { 'veer.io/source-ranges': '203.0.113.0/24' } };
  const huge = sliceRecord('s0', addresses(40_000), { name: 'huge' });
  const closed = ({ memory }) =>
    [...memory.maps.frontends.entries.values()].filter(
      (row) => frontend.read(row, 0).outside === Outside.CLOSED,
    ).length;
  for (const changes of [
    [huge, serviceOf(0, limited)],
    [serviceOf(0, limited), huge],
  ]) {
    const node = await new Node([
      serviceOf(0, { ...limited, annotations: {} }),
      sliceRecord('s0', addresses(2)),
    ]).settled();
    const memory = node.memory.copy();
    node.put(...changes);
    assert.deepEqual([[...(await node.settled()).refused], closed(node)], [['default/s0'], 1]);
    assert.equal(closed(await new Node(changes, memory).settled()), 1, 'after a restart');
  }
});

test('a Service whose records fit but whose Maglev tables do not is refused', async () => {
  const ports = Array.from({ length: 30 }, (_, index) => ({
    name: `p${index}`,
    protocol: 'TCP',
    port: index + 1,
  }));
  const maglev = serviceOf(0, { ports, annotations: { 'veer.io/algorithm': 'maglev' } });
  const node = await new Node([maglev, sliceRecord('s0', addresses(2), { ports })]).settled();
  assert.deepEqual([[...node.refused], node.backends], [['default/s0'], 0]);
  node.put({ ...maglev, annotations: {} });
  assert.deepEqual([[...(await node.settled()).refused], node.backends], [[], 60]);
});
