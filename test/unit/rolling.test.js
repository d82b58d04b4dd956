// Throttling of a Service whose writes are costly, on a clock that only the test moves.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Reconciler } from '../../dist/agent/reconciler.js';
import { Reporter } from '../../dist/agent/reporter.js';
import { ServiceTables } from '../../dist/dataplane/service-tables.js';
import { Metrics } from '../../dist/metrics/kube-proxy.js';
import { ProxyHealth } from '../../dist/health/proxy-health.js';
import { recordingLog } from '../lab/recording-log.js';
import { MemoryTables } from '../support/unit/memory-map.js';
import { CONTEXT, NO_BUDGET, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';

const WRITE_MS = 20;

class FakeClock {
  time = 0;
  cpu = 0;
  timers = new Set();
  now = () => this.time;
  cpuTime = () => this.cpu;

  callAfter(delay, callback) {
    const timer = { at: this.time + delay, callback };
    this.timers.add(timer);
    return () => this.timers.delete(timer);
  }

  advance(ms) {
    this.time += ms;
    for (const timer of this.timers) if (timer.at <= this.time && this.timers.delete(timer)) timer.callback();
  }
}

/** The Services `big` and `small`, wired as in the agent. A write of `big` takes `writeMs` of CPU time. */
class Node {
  clock = new FakeClock();
  memory = new MemoryTables();
  metrics = new Metrics(recordingLog());
  health = new ProxyHealth(this.clock.now);
  reporter = new Reporter(this.health, this.metrics, { set() {} });
  writeMs = WRITE_MS;
  #slices = new Map();
  #served = new Map();
  #updates = 0;

  static async start() {
    const node = new Node();
    node.reconciler.setContext(CONTEXT);
    for (const [index, name] of ['big', 'small'].entries()) {
      node.reconciler.upsertService(serviceRecord(name, { clusterIPs: [`11.0.0.${index + 1}`] }));
      node.update(name);
    }
    node.reconciler.start(new ServiceTables((name) => node.memory.maps[name]));
    await node.pass(0);
    return node;
  }

  reconciler = new Reconciler(
    {
      applied: (fullName, _, plan) => {
        this.#served.set(fullName, plan?.ports[0].cluster[0].address);
        if (fullName === 'default/big') this.clock.cpu += this.writeMs;
      },
      refused: assert.fail,
      batchDone: ({ scope, seconds, moreQueued }) => this.reporter.batchDone(scope, seconds, moreQueued),
      failed: assert.ifError,
    },
    NO_BUDGET,
    this.clock,
  );

  /** Moves the Service's only endpoint. */
  update(name) {
    const address = `10.0.${++this.#updates >> 8}.${this.#updates & 255}`;
    const slice = sliceRecord(name, [address], { triggeredAt: performance.timeOrigin + this.#updates });
    this.reporter.sliceChanged(slice, this.#slices.get(name));
    this.reconciler.upsertSlice(slice, this.#slices.get(name));
    this.#slices.set(name, slice);
  }

  isCurrent(name) {
    return this.#served.get(`default/${name}`) === this.#slices.get(name).endpoints[0].address;
  }

  /**
   * Advances the clock and lets the reconciler run. A starved process pauses at each step of a write, so this
   * allows more turns of the event loop than two writes have steps.
   */
  async pass(ms) {
    this.clock.advance(ms);
    for (let turn = 0; turn < 30; turn++) await nextTurn();
  }

  /** Updates `big` until it is throttled, with one update waiting. */
  async rollUntilThrottled() {
    for (let count = 0; this.isCurrent('big'); count++) {
      assert.ok(count < 100, 'the Service is never throttled');
      this.update('big');
      await this.pass(0);
    }
  }

  async metric(name) {
    const lines = (await this.metrics.scrape()).split('\n');
    return Number(lines.find((line) => line.startsWith(`kubeproxy_${name}`)).split(' ')[1]);
  }
}

test('a few changes in a row are written at once, and so is a lone one after the costliest write', async () => {
  const node = await Node.start();
  for (const writeMs of [WRITE_MS, WRITE_MS, WRITE_MS, 60_000]) {
    node.writeMs = writeMs;
    node.update('big');
    await node.pass(0);
    assert.ok(node.isCurrent('big'));
  }
  await node.pass(1000);
  node.update('big');
  await node.pass(0);
  assert.ok(node.isCurrent('big'));
});

for (const gapMs of [10, 50]) {
  test(`with an update every ${gapMs} ms, a Service takes a tenth of a core`, async () => {
    const node = await Node.start();
    const roll = async (ms) => {
      const before = node.clock.cpu;
      for (let passed = 0; passed < ms; passed += 10) {
        if (passed % gapMs === 0) node.update('big');
        await node.pass(10);
      }
      return node.clock.cpu - before;
    };
    await node.rollUntilThrottled();
    await roll(600);
    const cpuMs = await roll(2000);
    assert.ok(Math.abs(cpuMs - 200) <= WRITE_MS, `${cpuMs} ms`);
  });
}

test('the last update of a roll does not wait for the end of the back-off', async () => {
  const node = await Node.start();
  await node.rollUntilThrottled();
  assert.ok(node.reconciler.queued.waitedMs > 0);
  await node.pass(25);
  assert.ok(node.isCurrent('big'));
  assert.equal(node.reconciler.queued.waitedMs, 0);
  assert.equal(node.clock.timers.size, 0);
});

test('an update that comes during a write waits for the back-off, and is not lost', async () => {
  const node = await Node.start();
  await node.rollUntilThrottled();
  node.memory.afterWrite = () => {
    node.memory.afterWrite = () => {};
    node.update('big');
  };
  await node.pass(25);
  assert.equal(node.isCurrent('big'), false);
  await node.pass(25);
  assert.ok(node.isCurrent('big'));
});

const WITHOUT_WAITING = {
  'a change to the Service itself': (reconciler) =>
    reconciler.upsertService(serviceRecord('big', { clusterIPs: ['11.0.0.9'] })),
  'a change to the Node': (reconciler) => reconciler.setContext({ ...CONTEXT, zone: 'other' }),
};

for (const [name, change] of Object.entries(WITHOUT_WAITING)) {
  test(`${name} is not throttled`, async () => {
    const node = await Node.start();
    await node.rollUntilThrottled();
    change(node.reconciler);
    await node.pass(0);
    assert.ok(node.isCurrent('big'));
  });
}

test('another Service is written while one is throttled, and health and metrics still show what waits', async () => {
  const node = await Node.start();
  const state = async () => ({
    pending: await node.metric('sync_proxy_rules_endpoint_changes_pending'),
    unprogrammed:
      (await node.metric('sync_proxy_rules_endpoint_changes_total')) -
      (await node.metric('network_programming_duration_seconds_count')),
    settled:
      (await node.metric('sync_proxy_rules_last_timestamp')) >=
      (await node.metric('sync_proxy_rules_last_queued_timestamp')),
  });
  await node.rollUntilThrottled();
  node.update('big');
  node.update('small');
  await node.pass(0);
  assert.deepEqual([node.isCurrent('small'), node.isCurrent('big')], [true, false]);
  assert.deepEqual(await state(), { pending: 2, unprogrammed: 2, settled: false });

  node.clock.time += 60_000;
  assert.equal(node.health.healthy, false, 'a back-off that never ends');
  await node.pass(0);
  assert.deepEqual(await state(), { pending: 0, unprogrammed: 0, settled: true });
  assert.equal(node.health.healthy, true);
});
