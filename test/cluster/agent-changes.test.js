// Churn, limits, hostile objects and draining, with one agent that keeps running.
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { objects, outcomeOf, until } from '../lab/index.js';
import { eventsAbout, startLabWithOneAgent } from '../support/agent/one-agent.js';
import { flowUsageOf, countsAfterSync } from '../support/agent/pins.js';
import { startTraffic } from '../support/agent/traffic.js';
import { assertProbeDropped, lostAtGateway } from '../support/agent/dropped.js';

const FLAGS = [
  '--max-backends=256',
  '--udp-idle-timeout=3s',
  '--allowed-external-ips=0.0.0.0/1,192.0.0.0/2,::/0',
];

let lab;
let n1;

before(async () => {
  lab = await startLabWithOneAgent({ flags: FLAGS });
  ({ n1 } = lab);
});
after(() => lab?.close());

const unreachablePods = (count) => Array.from({ length: count }, (_, index) => `10.250.0.${index + 1}`);
const problemsOf = (name, reason) => n1.metric('veer_service_problems', { name, reason });

function reported(name, reason) {
  return n1.proxy.until(`${reason} of ${name} in the log, an Event and a metric`, async () => {
    const logged = n1.proxy.logs.includes(`"service":"default/${name}","reason":"${reason}"`);
    const events = await eventsAbout(lab, name);
    return logged && events.some((event) => event.reason === reason) && problemsOf(name, reason);
  });
}

test('1,000 endpoint changes and a flip of every field harm no connection, and leak nothing', async (t) => {
  const empty = await countsAfterSync(n1);
  const pods = [lab.a1, lab.a2, lab.b1, lab.b2];
  const web = await lab.service('web', { type: 'LoadBalancer', endpoints: pods });
  await lab.settled();
  const first = await countsAfterSync(n1);
  const traffic = await startTraffic(lab, web);
  t.after(() => traffic.stop());

  const batches = await n1.metric('kubeproxy_sync_partial_proxy_rules_duration_seconds_count', {
    ip_family: 'IPv4',
  });
  // Each change writes two slices. A pod that is not ready is terminating but still serves, so its flows stay.
  for (let change = 0; change < 500; change++) {
    const ready = 1 + (change % 15);
    await web.setEndpoints(pods.map((host, index) => ({ host, terminating: !((ready >> index) & 1) })));
  }
  await web.setEndpoints(pods);
  const total = await n1.metric('kubeproxy_sync_partial_proxy_rules_duration_seconds_count', {
    ip_family: 'IPv4',
  });
  t.diagnostic(`applied in ${total - batches} batches`);

  const { ports } = web.object.spec;
  const flips = [
    [{ sessionAffinity: 'ClientIP' }, { sessionAffinityConfig: { clientIP: { timeoutSeconds: 5 } } }],
    [{ sessionAffinity: 'None', sessionAffinityConfig: null }],
    [{ externalIPs: ['192.0.2.7', '2001:db8:e1::7'] }, { externalIPs: null }],
    [{ loadBalancerSourceRanges: ['203.0.113.0/24'] }, { loadBalancerSourceRanges: ['2001:db8::/32'] }],
    [{ loadBalancerSourceRanges: null }],
    [{ ports: [...ports, { name: 'more', port: 81, targetPort: 8080 }] }, { ports }],
    [{ trafficDistribution: 'PreferClose' }, { trafficDistribution: null }],
    [{ publishNotReadyAddresses: true }, { allocateLoadBalancerNodePorts: false }],
    [{ externalTrafficPolicy: 'Local' }, { externalTrafficPolicy: 'Cluster' }],
    [{ internalTrafficPolicy: 'Local' }, { internalTrafficPolicy: 'Cluster' }],
    [{ type: 'NodePort', allocateLoadBalancerNodePorts: null }, { type: 'LoadBalancer' }],
  ];
  const ingress = Object.values(web.loadBalancerIP);
  for (const spec of flips.flat()) {
    await web.patch({ spec });
    await lab.settled();
    await traffic.advance(1);
  }
  await web.setIngress(ingress);
  await lab.settled();
  await traffic.assertUnharmed();
  assert.deepEqual(await countsAfterSync(n1), first);

  await web.patch({ spec: { type: 'ClusterIP', ports: [{ name: 'tcp-80', port: 90, targetPort: 8080 }] } });
  await lab.settled();
  assert.match(outcomeOf(await lab.c1.probe(web.clusterIP[4], 90)), /^[ab]\d$/);
  assert.equal(await lab.c1.probe(web.clusterIP[4], 80), 'refused');
  await web.delete();
  await lab.settled();
  assert.deepEqual(await countsAfterSync(n1), empty);
});

test('a Service past a limit keeps its last state and is named, and the others go on', async () => {
  const options = { ports: [{ port: 80, targetPort: 8080 }], ipFamilies: ['IPv4'] };
  const [big, other, filler] = await Promise.all([
    lab.service('big', {
      ...options,
      type: 'LoadBalancer',
      externalTrafficPolicy: 'Local',
      endpoints: [lab.a1],
    }),
    lab.service('other', { ...options, endpoints: [lab.b1] }),
    lab.service('filler', { ...options, endpoints: unreachablePods(150) }),
  ]);
  await lab.settled();
  await big.setEndpoints([lab.a1, lab.b2, ...unreachablePods(100)]);
  await other.setEndpoints([lab.b2]);
  await lab.settled();
  await reported('big', 'TableFull');
  await n1.restartProxy();
  await reported('big', 'TableFull');
  assert.deepEqual(await lab.c1.reach(big.clusterIP[4], 80, { count: 5 }), ['a1']);
  assert.equal((await lab.ext.get(n1.ip[4], big.healthCheckNodePort)).status, 200);
  assert.deepEqual(await lab.c1.reach(other.clusterIP[4], 80), ['b2']);
  assert.equal((await n1.health()).status, 200);

  const { backends } = await countsAfterSync(n1);
  await filler.delete();
  await until(
    'the Service to be tried again',
    async () => (await problemsOf('big', 'TableFull')) === undefined,
  );
  assert.equal((await countsAfterSync(n1)).backends, backends - 150 + 102);
  await Promise.all([big.delete(), other.delete()]);
});

test("an external IP captures no port of a cluster IP, nor the API server's, nor what is not allowed", async () => {
  const victim = await lab.service('victim', { endpoints: [lab.b1] });
  const apiPort = lab.controlPlane.port;
  await lab.service('thief', {
    externalIPs: [victim.clusterIP[4], lab.switch.ip[4], '172.16.0.1'],
    ports: [80, 81, apiPort].map((port) => ({ port, targetPort: 8080 })),
    endpoints: [lab.b2],
  });
  await reported('thief', 'ForbiddenAddress');
  await lab.settled();
  assert.deepEqual(await lab.c1.reach(victim.clusterIP[4], 80), ['b1']);
  assert.equal(await lab.c1.probe(victim.clusterIP[4], 81), 'refused');
  assert.deepEqual(await lab.c1.reach(lab.switch.ip[4], 80), ['b2']);
  for (const address of [lab.switch.ip[4], '172.16.0.1']) {
    assert.notEqual(outcomeOf(await lab.c1.probe(address, apiPort, { timeout: 300 })), 'b2');
  }
});

test('of two Services with one external IP the older wins, and the other takes over when it goes', async () => {
  const externalIPs = ['192.0.2.99'];
  const older = await lab.service('claim-a', { externalIPs, endpoints: [lab.b1] });
  await lab.service('claim-b', { externalIPs, endpoints: [lab.b2] });
  await reported('claim-b', 'FrontendConflict');
  await lab.settled();
  assert.deepEqual(await lab.ext.reach(externalIPs[0], 80, { count: 5 }), ['b1']);
  await older.delete();
  await lab.settled();
  assert.deepEqual(await lab.ext.reach(externalIPs[0], 80, { count: 5 }), ['b2']);
  assert.equal(await problemsOf('claim-b', 'FrontendConflict'), undefined);
});

test('a UDP flow follows its cluster IP to another Service', async () => {
  const leaving = await lab.service('leaving', { endpoints: [lab.b1] });
  await lab.settled();
  const flow = await lab.c1.connect(leaving.clusterIP[4], 80, { protocol: 'udp' });
  assert.equal(outcomeOf(flow.first), 'b1');
  await lab.api.create(objects.endpointSlice('heir', { endpoints: [lab.b2.ip[4]] }));
  await leaving.delete();
  await lab.api.create(objects.service('heir', { clusterIP: leaving.clusterIP[4] }));
  await lab.settled();
  assert.equal(outcomeOf(await flow.check()), 'b2');
  await flow.close();
});

test('a drain serves the old flows, takes no new one, and ends with the last flow or at its deadline', async () => {
  const web = await lab.service('drained', { endpoints: [lab.b1] });
  await lab.settled();
  const held = await lab.c1.connect(web.clusterIP[4], 80);
  const impatient = await n1.veer(['drain', '--timeout=100ms']);
  assert.match(impatient.stderr, /the time to drain is up/);
  await until('the state in the metrics', () => n1.metric('veer_drain_state', { state: 'timed out' }));
  // New flows are neither translated nor refused. They are left for another proxy, and this lab has none.
  const lost = await lostAtGateway(lab);
  await Promise.all(
    [80, 81].map((port) => assertProbeDropped(lost, lab.c1, web.clusterIP[4], port, { timeout: 200 })),
  );

  await n1.proxy.stop();
  const patient = n1.veer(['drain']);
  assert.equal(outcomeOf(await held.check()), 'b1');
  await held.close();
  assert.match((await patient).stderr, /no flow is left/);
  assert.deepEqual(await flowUsageOf(n1), { flows: 0, halfOpen: 0 });

  await n1.startVeer({ flags: [...FLAGS, '--drain'] });
  await until('--drain to find no flow', () => n1.metric('veer_drain_state', { state: 'drained' }));
});
