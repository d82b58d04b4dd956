// The balancing options under real traffic: sidelining, slow start, the drain deadline, Maglev, least
// connections and weights.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import {
  annotateSlice,
  balancedService,
  manyBackends,
  mixLongAndShort,
  repeat,
  silence,
  tally,
} from '../lab/balancing.js';
import { startLab } from '../lab/index.js';
import { until } from '../lab/wait.js';
import { assertProbeDropped } from '../support/agent/dropped.js';
import { droppedByRules, ruleCounter } from '../lab/drops.js';

let lab;
before(async () => (lab = await startLab()));
after(() => lab.close());

const events = (node, event) => node.metric('veer_events_total', { event });
const probes = async (client, address, port, count, options) =>
  tally(await repeat(count, 30, () => client.probe(address, port, { timeout: 10_000, ...options })));
const names = (counts) => Object.keys(counts).sort();

// These tests mostly wait for timers, so they run together. The sideline tests silence port 8080 of the backends and
// block c1, so the other two use other ports and the client a2.
describe('options with timers', { concurrency: true }, () => {
  describe('sideline', { concurrency: false }, () => {
    test('no connection fails while one of three backends is silent, and it is tried again', async (t) => {
      const web = await balancedService(
        lab,
        'sideline',
        { sideline: true },
        { endpoints: [lab.a1, lab.b1, lab.b2] },
      );
      const restore = await silence(lab.b2);
      const clients = [
        [lab.c1, web.clusterIP[4], 80],
        [lab.ext, lab.n3.ip[6], web.nodePort],
        [lab.n2, web.clusterIP[4], 80],
      ];
      const results = await Promise.all(clients.map((client) => probes(...client, 300))).finally(restore);
      for (const counts of results) assert.deepEqual(names(counts), ['a1', 'b1']);
      for (const node of lab.nodes) {
        assert.equal(await events(node, 'backend_sidelined'), 1);
        // Without sidelining, 100 SYNs would be redirected. At most 30 are in flight before it, and retries of
        // b2 add a few.
        assert.ok((await events(node, 'syn_redirected')) < 60);
      }
      await until('b2 gets flows again', async () => 'b2' in (await probes(...clients[0], 20)), {
        timeout: 40_000,
        signal: t.signal,
      });
      assert.equal(await lab.n1.metric('veer_balanced_services', { option: 'sideline' }), 1);
    });

    test('never more than half of the backends are sidelined', async () => {
      const web = await balancedService(
        lab,
        'half',
        { sideline: true },
        { endpoints: [lab.a1, lab.b1, lab.b2] },
      );
      const before = await events(lab.n1, 'backend_sidelined');
      const restores = await Promise.all([silence(lab.b1), silence(lab.b2)]);
      const counts = await probes(lab.c1, web.clusterIP[4], 80, 60, { timeout: 4000 });
      await Promise.all(restores.map((restore) => restore()));
      assert.ok(counts.a1 > 30);
      assert.equal((await events(lab.n1, 'backend_sidelined')) - before, 1);
    });

    test('a client whose SYNs get no answer anywhere sidelines nobody', async () => {
      const web = await balancedService(
        lab,
        'denied',
        { sideline: true },
        { endpoints: [lab.a1, lab.b1, lab.b2] },
      );
      const before = await Promise.all([
        events(lab.n1, 'backend_sidelined'),
        events(lab.n1, 'syn_redirected'),
      ]);
      const deny = `table ip deny { chain forward { type filter hook forward priority 0; ip saddr ${lab.c1.ip[4]} counter drop; }; }`;
      await lab.n1.exec(['nft', '-f', '-'], { input: deny });
      const counts = await probes(lab.c1, web.clusterIP[4], 80, 30, { timeout: 2500 });
      const denied = await ruleCounter(lab.n1, 'ip deny').read();
      await lab.n1.exec(['nft', 'delete', 'table', 'ip', 'deny']);
      assert.deepEqual(counts, { dropped: 30 });
      assert.ok(denied >= 30, `the rule counted ${denied} packets`);
      assert.ok((await events(lab.n1, 'syn_redirected')) > before[1]);
      assert.equal(await events(lab.n1, 'backend_sidelined'), before[0]);
      assert.deepEqual(names(await probes(lab.c1, web.clusterIP[4], 80, 60)), ['a1', 'b1', 'b2']);
    });

    test('under the Local policy a silent backend is not replaced by a remote one', async (t) => {
      const fields = { endpoints: [lab.a1, lab.b2], externalTrafficPolicy: 'Local' };
      const web = await balancedService(lab, 'local', { sideline: true }, fields);
      const deaf =
        'table ip deaf { chain input { type filter hook input priority 0; tcp dport 8080 counter drop; }; }';
      await lab.b2.exec(['nft', '-f', '-'], { input: deaf });
      t.after(() => lab.b2.exec(['nft', 'delete table ip deaf']));
      const dropper = droppedByRules(lab.b2, 'ip deaf');
      await repeat(10, 10, () =>
        assertProbeDropped(dropper, lab.ext, lab.n2.ip[4], web.nodePort, { timeout: 1500 }),
      );
    });
  });

  test('slow start gives a new backend a small share, then a full one', async () => {
    await Promise.all([lab.a1, lab.b1, lab.b2].map((pod) => pod.serve(8082)));
    const fields = { ports: [{ port: 80, targetPort: 8082 }], endpoints: [lab.a1] };
    const web = await balancedService(lab, 'slow', { 'slow-start': '2s' }, fields);
    const shareOfNew = async () => (await probes(lab.a2, web.clusterIP[4], 80, 300)).b1 / 300;
    await probes(lab.a2, web.clusterIP[4], 80, 1);
    await web.setEndpoints([lab.a1, lab.b1]);
    await lab.settled();
    await until('b1 has its share', async () => (await shareOfNew()) > 0.4);

    // a1 and b1 must be older than the longer period, so that only b2 is in slow start.
    const since = Date.now();
    await web.patch({ metadata: { annotations: { 'veer.io/slow-start': '6s' } } });
    await until('the period has passed', () => Date.now() - since > 6000);
    await web.setEndpoints([lab.a1, lab.b1, lab.b2]);
    await lab.settled();
    const { b2 = 0 } = await probes(lab.a2, web.clusterIP[4], 80, 200);
    assert.ok(b2 < 45, `b2 got ${b2} of 200, where a third is 67`);
  });

  test("past the drain deadline, a removed endpoint's connections are reset, and no others", async () => {
    const backend = await lab.b1.serve(8081);
    await lab.a1.serve(8081);
    const fields = { ports: [{ port: 80, targetPort: 8081 }] };
    const web = await balancedService(
      lab,
      'deadline',
      { 'drain-deadline': '3s' },
      { ...fields, endpoints: [lab.a1] },
    );
    const plain = await balancedService(lab, 'no-deadline', {}, { ...fields, endpoints: [lab.b1] });
    const kept = [await lab.a2.connect(web.clusterIP[4], 80), await lab.a2.connect(plain.clusterIP[4], 80)];
    const terminating = { host: lab.a1, ready: false, terminating: true };
    await web.setEndpoints([terminating, lab.b1]);
    await lab.settled();
    const doomed = await Promise.all(
      [4, 6].flatMap((family) => [
        lab.a2.connect(web.clusterIP[family], 80),
        lab.n3.connect(web.clusterIP[family], 80),
        lab.ext.connect(lab.n3.ip[family], web.nodePort),
      ]),
    );
    const removedAt = Date.now();
    await Promise.all([web.setEndpoints([terminating]), plain.setEndpoints([])]);

    // The clients send nothing, so veer has to send the resets on its own.
    await until('every client is reset', () => doomed.every(({ failure }) => failure === 'reset'));
    assert.ok(Date.now() - removedAt >= 3000);
    await until('the backend is told too', () => backend.connections.size === 1);
    assert.deepEqual(tally(await Promise.all(kept.map((connection) => connection.check()))), {
      a1: 1,
      b1: 1,
    });
    assert.equal(await events(lab.n3, 'flow_cut'), 4);
  });
});

test('with Maglev all nodes choose alike, and few flows move when a backend goes', async () => {
  const service = await manyBackends(lab, 'maglev', { algorithm: 'maglev' }, 100);
  const first = await service.choices(lab.n1, 1000);
  assert.ok(new Set(first).size > 95 && first.every(Number.isInteger));
  assert.deepEqual(await service.choices(lab.n2, 1000), first);
  const removed = await service.removeFirst();
  const second = await service.choices(lab.n3, 1000);
  service.close();
  assert.ok(!second.includes(removed));
  assert.ok(first.filter((port, flow) => port !== removed && port !== second[flow]).length < 30);
});

test('least connections fills up an idle backend, and evens out long connections among short ones', async () => {
  const web = await balancedService(
    lab,
    'least',
    { algorithm: 'least-connections' },
    { endpoints: [lab.a1] },
  );
  const held = await repeat(200, 20, () => lab.c1.connect(web.clusterIP[4], 80));
  await web.setEndpoints([lab.a1, lab.b1]);
  await lab.settled();
  // The busy backend wins only when it is drawn twice: a quarter of 400, where random gives half.
  assert.ok((await probes(lab.c1, web.clusterIP[4], 80, 400)).a1 < 150);
  await Promise.all(held.map((connection) => connection.close()));
  const { a1, b1 } = await mixLongAndShort(lab.c1, web.clusterIP[4], 200);
  assert.ok(Math.abs(a1 - b1) <= 16, `a1 holds ${a1} and b1 ${b1}`);
});

test('weights share out new flows, and zero keeps only the old ones', async () => {
  const pods = [lab.a1, lab.b1, lab.b2];
  const web = await balancedService(lab, 'weights', { weights: true }, { endpoints: [lab.b2] });
  const old = await lab.c1.connect(web.clusterIP[4], 80);
  await annotateSlice(lab, web, pods, {
    weight: 10,
    'endpoint-weights': `${lab.b1.ip[4]}=90, ${lab.b2.ip[4]}=0`,
  });
  for (const client of [lab.c1, lab.n3]) {
    const counts = await probes(client, web.clusterIP[4], 80, 400);
    assert.deepEqual(names(counts), ['a1', 'b1']);
    assert.ok(counts.a1 > 10 && counts.a1 < 80, `a1 got ${counts.a1} of 400`);
  }
  assert.equal((await old.check()).backend, 'b2');
});

test('a flag sets the default, and a bad annotation raises an Event and leaves it in force', async () => {
  await lab.n3.restartProxy({ flags: ['--algorithm=maglev'] });
  const web = await balancedService(
    lab,
    'misspelt',
    { algorithm: 'fastest' },
    { endpoints: [lab.a1, lab.a2, lab.b1] },
  );
  const again = () => lab.ext.probe(lab.n3.ip[4], web.nodePort, { sourcePort: 4000, reset: true });
  assert.equal(names(tally(await repeat(20, 1, again))).length, 1);
  await until('the Event', async () =>
    (await lab.api.list('v1', 'Event')).some(
      ({ reason, message }) => reason === 'InvalidAnnotation' && /"fastest"/.test(message),
    ),
  );
});
