// The commands and metrics that monitor a node, compared with traffic that the test sends.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { parse } from 'yaml';
import { DropReason, Event, traceFilter } from '../../dist/layout/layout.generated.js';
import { FIRST_SLOT } from '../../dist/dataplane/pins.js';
import { startLab } from '../lab/index.js';
import { REPOSITORY } from '../lab/tools.js';
import { until } from '../lab/wait.js';
import { withMaps } from '../support/agent/pins.js';
import { describeEvidence } from './watch/evidence.js';

const PATIENCE = { timeout: 120_000 };
const UDP = { protocol: 'udp' };
const NO_ANSWER = { ...UDP, timeout: 50 };

let lab, n1, c1, ext, web, webapp, empty, remote, tuned;

const read = (path) => readFileSync(join(REPOSITORY, path), 'utf8');
const json = async (...args) => JSON.parse((await n1.veer([...args, '-o', 'json'])).stdout);
const end = ({ address, port }) => `${address} ${port}`;
const command = (...args) => [
  process.execPath,
  join(REPOSITORY, 'dist/cli/main.js'),
  ...args,
  `--pin-dir=${n1.pinDir}`,
];
const lease = () =>
  withMaps(n1, (map) => traceFilter.read(map('trace_filter').lookup(FIRST_SLOT), 0).leaseUntil);
const recordsOf = ({ logs }) => logs.match(/^\{.*/gm)?.map((line) => JSON.parse(line)) ?? [];

async function startTrace(...args) {
  const tracer = n1.spawn(command('trace', ...args));
  await tracer.logged(/Tracing\./, PATIENCE);
  return tracer;
}

/** What a trace with these arguments prints while `send` runs. */
async function traced(args, send) {
  const tracer = await startTrace('-o', 'json', ...args);
  await send();
  assert.equal((await tracer.stop('SIGINT')).code, 0, tracer.logs);
  assert.equal(lease(), 0);
  return recordsOf(tracer);
}

before(async () => {
  lab = await startLab({ proxy: 'none' });
  ({ n1, c1, ext } = lab);
  web = await lab.service('web', { type: 'NodePort', endpoints: [lab.b1] });
  webapp = await lab.service('webapp', { endpoints: [lab.a1] });
  empty = await lab.service('empty');
  remote = await lab.service('remote', {
    type: 'NodePort',
    externalTrafficPolicy: 'Local',
    endpoints: [lab.b1],
  });
  const options = {
    algorithm: 'least-connections',
    sideline: 'true',
    weights: 'true',
    'drain-deadline': '90s',
    'slow-strat': '5s',
  };
  tuned = await lab.service('tuned', {
    ports: [{ port: 80, targetPort: 8080 }],
    ipFamilies: ['IPv4'],
    annotations: Object.fromEntries(Object.entries(options).map(([key, value]) => [`veer.io/${key}`, value])),
    endpoints: [lab.a1, lab.b2, { host: lab.b1, ready: false, serving: true, terminating: true }],
  });
  await lab.useProxy('veer', { nodes: [n1], flags: ['--xdp=native'] });
});
after(() => lab.close());

describe('veer trace', () => {
  async function sendOneOfEach() {
    await c1.probe(web.clusterIP[4], 80);
    await c1.probe(webapp.clusterIP[6], 80, UDP);
    await ext.probe(n1.ip[4], web.nodePort, UDP);
    await n1.probe(web.clusterIP[6], 80);
    await c1.probe(empty.clusterIP[4], 80);
    // One SYN, which XDP drops.
    await ext.probe(n1.ip[4], remote.nodePort, { timeout: 50 });
  }
  const summaryOf = ({ verdict, service, protocol, reason, path }) =>
    `${verdict} ${service} ${protocol} ${reason ?? path}`;
  const ALL = [
    'opened default/web TCP stack',
    'opened default/webapp UDP stack',
    'opened default/web UDP bypass',
    'opened default/web TCP socket',
    'refused default/empty TCP no_backend',
    'dropped default/remote TCP no_local_backend',
  ];
  const summaries = (records) => [...new Set(records.map(summaryOf))];

  test('reports flows, connects, refusals and drops', async () => {
    const records = await traced([], sendOneOfEach);
    assert.deepEqual(summaries(records), ALL);
    const [pod, , outside, socket] = records;
    assert.deepEqual(
      [pod.source.address, end(pod.destination), end(pod.backend), pod.snat, outside.snat],
      [c1.ip[4], `${web.clusterIP[4]} 80`, `${lab.b1.ip[4]} 8080`, false, true],
    );
    assert.deepEqual([socket.source, end(socket.backend)], [undefined, `${lab.b1.ip[6]} 8080`]);
    assert.ok(Math.abs(Date.parse(pod.time) - Date.now()) < PATIENCE.timeout);
  });

  const filters = [
    ['a Service, and not one whose name starts alike', () => ['web'], [0, 2, 3]],
    ['verdicts in a namespace', () => ['-n', 'default', '--verdict=refused,dropped'], [4, 5]],
    ['a range of clients', () => [`--address=${ext.ip[4]}/30`], [2, 5]],
    ["a backend's address and port", () => [`--address=${lab.b1.ip[6]}`, '--port=8080'], [3]],
  ];
  for (const [what, args, wanted] of filters) {
    test(`filters by ${what}`, async () => {
      assert.deepEqual(
        summaries(await traced(args(), sendOneOfEach)),
        wanted.map((index) => ALL[index]),
      );
    });
  }

  test('counts every record that it does not show', async () => {
    const flood = () =>
      Promise.all(Array.from({ length: 60 }, () => c1.probe(empty.clusterIP[4], 80, NO_ANSWER)));
    const records = await traced(['empty', '--rate=2'], flood);
    const lost = records.reduce((sum, record) => sum + (record.lost?.overRate ?? 0), 0);
    assert.ok(lost > 0);
    assert.equal(records.filter(({ verdict }) => verdict).length + lost, 60);
  });

  test('has one listener, and switches itself off when that is killed', async () => {
    const tracer = await startTrace();
    const second = await n1.veer(['trace'], { check: false });
    assert.equal(second.code, 1);
    assert.match(second.stderr, /^veer: another "veer trace" is running on this node; /);
    await c1.probe(empty.clusterIP[4], 80);
    await tracer.logged(/^[\d:.]+ +refused +default\/empty +TCP +\S+ +\S+:80 +no_backend$/m, PATIENCE);
    await tracer.kill();
    const lapsed = async () => (await c1.probe(empty.clusterIP[4], 80)) && lease() === 0;
    await until('the lease to end', lapsed, { interval: 250 });
    // The ring still holds those refusals, and the next listener must not show them.
    assert.deepEqual(summaries(await traced([], () => c1.probe(web.clusterIP[4], 80))), [ALL[0]]);
  });
});

test('veer flows shows the ends, SNAT, state and path of each flow', async (t) => {
  const held = await Promise.all([
    c1.connect(web.clusterIP[6], 80),
    ext.connect(n1.ip[4], web.nodePort),
    n1.connect(web.clusterIP[4], 80, UDP),
  ]);
  // A pod's connection to an external IP goes through the stack, and gets its SNAT on the way out.
  const far = await lab.service('far', { externalIPs: true, endpoints: [lab.b2] });
  await lab.settled();
  held.push(await c1.connect(far.externalIP[4], 80));
  t.after(() => Promise.all(held.map((connection) => connection.close())));

  const flows = await json('flows', '--state=established');
  const seen = held.map(({ first }) => {
    const flow = flows.find(
      ({ client, frontend }) => client.port === first.localPort && frontend.address === first.peer,
    );
    assert.equal(end(flow.snat ?? flow.client), `${first.source} ${first.sourcePort}`);
    assert.ok(flow.bytesToBackend > 0 && flow.bytesFromBackend > 0);
    return [flow.service, flow.path, flow.backend.address, flow.shortcut];
  });
  assert.deepEqual(seen, [
    ['default/web', 'stack', lab.b1.ip[6], false],
    ['default/web', 'bypass', lab.b1.ip[4], false],
    ['default/web', 'node', lab.b1.ip[4], false],
    ['default/far', 'stack', lab.b2.ip[4], false],
  ]);
  const { source, sourcePort, localPort } = held[1].first;
  const { stdout } = await n1.veer(['flows', 'web', `--address=${source}`, `--port=${sourcePort}`]);
  assert.match(
    stdout,
    new RegExp(`^SERVICE .*\ndefault/web +TCP +${ext.ip[4]}:${localPort} .* established +bypass +no .*\n$`),
  );
  assert.equal((await json('flows', '--limit=2')).length, 2);
  const masqueraded = await json('flows', `--address=${source}/23`, `--port=${held[3].first.sourcePort}`);
  assert.deepEqual(
    masqueraded.map(({ service }) => service),
    ['default/far'],
  );

  await until('a shortcut', async () => {
    for (let round = 0; round < 10; round++) await held[0].check({ size: 100_000, timeout: 10_000 });
    return (await n1.metric('veer_events_total', { event: 'shortcut_granted' })) > 0;
  });
  const [busy] = await json('flows', `--address=${c1.ip[6]}`, `--port=${held[0].first.localPort}`);
  assert.equal(busy.shortcut, true);
});

test('veer services and the metrics show balancing options and a sidelined backend', async (t) => {
  const [slice] = (await lab.api.list('discovery.k8s.io/v1', 'EndpointSlice')).filter(({ metadata }) =>
    metadata.name.startsWith('tuned'),
  );
  const weights = { 'veer.io/endpoint-weights': `${lab.b2.ip[4]}=300` };
  await lab.api.patch(slice, { metadata: { annotations: weights } });
  await lab.settled();
  await lab.b2.exec(['iptables', '-A', 'INPUT', '-p', 'tcp', '-j', 'DROP']);
  t.after(() => lab.b2.exec(['iptables', '-F', 'INPUT']));
  await until(
    'a backend to be sidelined',
    async () => {
      await c1.reach(tuned.clusterIP[4], 80, { count: 12, timeout: 5000 });
      return (await n1.metric('veer_sidelined_backends')) === 1;
    },
    PATIENCE,
  );

  const { stdout } = await n1.veer(['services', 'tuned']);
  const rows = stdout.split('\n').map((line) => line.split(/ {2,}/));
  assert.deepEqual(rows[1].slice(0, 7), [
    'default/tuned',
    '80/TCP',
    tuned.clusterIP[4],
    '2',
    '1',
    '1',
    'least-connections,sideline,weights,drain-deadline=90s',
  ]);
  assert.deepEqual(
    rows
      .slice(4, 7)
      .map(([, , backend, onNode, , weight, , state]) => [backend, onNode, weight, state.split(',')[0]]),
    [
      [`${lab.a1.ip[4]}:8080`, 'yes', '100', 'active'],
      [`${lab.b1.ip[4]}:8080`, 'no', '-', 'no new flows'],
      [`${lab.b2.ip[4]}:8080`, 'no', '300', 'sidelined'],
    ],
  );
  assert.match(stdout, /^default\/tuned: .*did you mean veer.io\/slow-start/m);
  const typo = await n1.veer(['services', 'default/tunde'], { check: false });
  assert.equal(typo.stderr, 'veer: this node serves no Service default/tunde; did you mean default/tuned?\n');
});

test('veer top and the metrics count what was sent', async () => {
  const labels = { name: 'webapp', protocol: 'UDP', ip_family: 'IPv4' };
  const watcher = n1.spawn(command('top', 'webapp', '--interval=100ms', '-o', 'json'));
  await watcher.logged(/\n/, PATIENCE);
  const totals = () => recordsOf({ logs: watcher.logs.replace(/.*$/, '') }).at(-1).services[0].total;
  const earlier = totals().connections;
  await c1.reach(webapp.clusterIP[4], 80, { ...UDP, count: 7, size: 1000 });
  await watcher.until('7 connections', () => totals().connections === earlier + 7, PATIENCE);
  await watcher.stop();
  assert.ok(recordsOf(watcher).some(({ services }) => services[0].perSecond.connections > 0));

  const metric = (name, more) => n1.metric(`veer_service_${name}_total`, { ...labels, ...more });
  assert.equal(await metric('connections'), 7);
  await until(
    'the bytes to be counted',
    async () => (await metric('bytes', { direction: 'to_backends' })) >= 7000,
    { interval: 250 },
  );
  assert.equal(await n1.metric('veer_service_ports_omitted'), 0);
  assert.ok((await n1.metric('veer_service_turned_away_total', { name: 'empty' })) >= 60);
  assert.ok((await n1.metric('veer_service_unanswered_total', { name: 'tuned' })) > 0);
});

describeEvidence(() => lab);

describe('the metrics', () => {
  test('have all that the dashboard and the alerts use', async () => {
    const exported = await n1.metrics();
    const { panels, templating } = JSON.parse(read('deploy/chart/monitoring/dashboard.json'));
    const queries = [
      ...parse(read('deploy/chart/monitoring/alerts.yaml')).groups.flatMap(({ rules }) =>
        rules.map(({ expr }) => expr),
      ),
      ...panels.flatMap(({ targets }) => targets.map(({ expr }) => expr)),
      ...templating.list.map(({ query }) => query),
    ].join('\n');
    const selectors = [...queries.matchAll(/\b((?:veer|kubeproxy|process)_\w+)(?:\{(.*?)\})?/g)];
    assert.ok(selectors.length > 30);
    for (const [, name, matchers = ''] of selectors) {
      assert.match(exported, new RegExp(`^${name}[{ ]`, 'm'));
      for (const [, label, values] of matchers.matchAll(/(\w+)=~?"([\w|]+)"/g))
        for (const value of values.split('|'))
          assert.match(exported, new RegExp(`^${name}\\{.*${label}="${value}"`, 'm'));
    }
  });

  test('are all in the manual, with every drop reason and event', async () => {
    const manual = read('docs/metrics.md');
    const exported = [...(await n1.metrics()).matchAll(/^# TYPE (veer_\w+)/gm)].map(([, name]) => name);
    assert.deepEqual([...new Set(manual.match(/(?<=`)veer_\w+(?=`)/g))].sort(), exported.sort());
    const words = [...Object.keys(DropReason).slice(1), ...Object.keys(Event)].map((name) =>
      name.toLowerCase(),
    );
    assert.deepEqual(
      words.filter((word) => !manual.includes(`| \`${word}\``)),
      [],
    );
  });

  test('count hooks by mode, and keep to the cap', async () => {
    const hooks = await Promise.all(
      ['xdp_native', 'xdp_generic', 'socket'].map((mode) => n1.metric('veer_hooks', { mode })),
    );
    assert.deepEqual(hooks, [1, 0, 1]);
    await n1.restartProxy({ flags: ['--xdp=native', '--max-service-metrics=2'] });
    assert.equal((await n1.metrics()).match(/^veer_service_connections_total/gm).length, 2);
    assert.ok((await n1.metric('veer_service_ports_omitted')) > 0);
    assert.equal((await n1.metrics()).match(/^veer_backend_failing/gm).length, 2);
    assert.ok((await n1.metric('veer_backends_omitted')) > 0);
    // The evidence outlives the agent, and a failing backend has series although others are busier.
    assert.equal(
      await n1.metric('veer_backend_failing', { name: 'tuned', backend: `${lab.b2.ip[4]}:8080` }),
      1,
    );
  });
});

test('veer status adds what the agent knows, and every command works without it', async () => {
  const { stdout } = await n1.veer(['status']);
  assert.match(
    stdout,
    /^Health: +ready$.*^Hooks: +\w+ on 1 uplink and 3 pods, native XDP on 1, socket hooks$.*^no_backend +\d+$/ms,
  );
  assert.ok(!stdout.includes('\x1b'));

  await n1.proxy.kill();
  const records = await traced(['--count=5'], () => c1.probe(web.clusterIP[4], 80, UDP));
  assert.deepEqual(
    records.map(({ service }) => service),
    ['default/web'],
  );
  const [status, ports, flows, sample] = await Promise.all([
    json('status'),
    json('services'),
    json('flows', 'web'),
    json('top', '--count=1', '--interval=100ms'),
  ]);
  assert.deepEqual([status.agent.state, status.programmed], ['not running', true]);
  assert.equal(status.services, new Set(ports.map(({ service }) => service)).size);
  assert.deepEqual(
    ports
      .find(({ service }) => service === 'default/remote')
      .frontends.map(({ kind, policy }) => `${kind} ${policy}`),
    ['clusterIP Cluster', 'nodePort Local'],
  );
  assert.ok(flows.some(({ client }) => client.port === records[0].source.port));
  assert.ok(sample.services.some(({ service }) => service === 'default/web'));
});

test('veer drain and veer cleanup print their results, and a trace ends with veer', async () => {
  const tracer = await startTrace();
  assert.equal((await json('drain', '--timeout=1ms')).state, 'timed out');
  assert.equal((await json('cleanup')).removed, true);
  assert.equal((await tracer.exited).code, 1);
  assert.match(tracer.logs, /veer was removed from this node/);
});
