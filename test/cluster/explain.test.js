// `veer explain`, live and from a file, compared with real traffic.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { loadSettings } from '../../dist/config/load.js';
import { readDrops, readEvents } from '../../dist/dataplane/counters.js';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import { explain } from '../../dist/cli/explain/explain.js';
import { OfflineSource } from '../../dist/cli/explain/offline.js';
import { parseQuery } from '../../dist/cli/explain/query.js';
import { describe } from '../../dist/cli/explain/sentences.js';
import { parseSnapshot } from '../../dist/cli/explain/snapshot.js';
import { annotateSlice, balancedService, repeat, silence } from '../lab/balancing.js';
import { bracketed, CLUSTER_CIDR, exec, REPOSITORY, SCRATCH, tool } from '../lab/index.js';
import { Cluster } from '../support/parity/cluster.js';
import { decide, PLACEMENTS, questionsAbout, SERVICES } from '../support/parity/decisions.js';
import { frontendsOf } from '../support/parity/targets.js';
import { assertDropped, droppedByRules, droppedByVeer } from '../lab/drops.js';
import { assertProbeDropped } from '../support/agent/dropped.js';

const FAILURES = { refuse: 'refused', drop: 'dropped' };
const BACKENDS = { local: 'a1', remote: 'b1' };
const SILENCE = 1000;

let cluster, lab, table;

/** A case is `{ client, target, family, protocol }`, and for the table also its `question`. */
const inEveryKind = (base) =>
  lab.families.flatMap((family) => ['tcp', 'udp'].map((protocol) => ({ ...base, family, protocol })));

const argumentsOf = ({ client, target, family, protocol, sourcePort }) => [
  (client === lab.n1 ? 'node' : bracketed(client.ip[family])) + (sourcePort ? `:${sourcePort}` : ''),
  `${bracketed(target.ip[family])}:${target.port}/${protocol}`,
];

async function askLive(cases) {
  const command = [process.execPath, join(REPOSITORY, 'test/support/agent/explain-many.js'), lab.n1.pinDir];
  return JSON.parse((await lab.n1.exec(command, { input: JSON.stringify(cases.map(argumentsOf)) })).stdout);
}

async function saveCluster(format) {
  const kubectl = [
    tool('kubectl'),
    `--kubeconfig=${join(SCRATCH, 'admin.kubeconfig')}`,
    `--cache-dir=${SCRATCH}`,
  ];
  return (await exec([...kubectl, 'get', 'svc,endpointslices,nodes,servicecidrs', '-A', '-o', format]))
    .stdout;
}

async function askOffline(cases, format, flags = []) {
  const { settings } = await loadSettings(
    new Map([['cluster-cidr', Object.values(CLUSTER_CIDR).join()], ...flags]),
  );
  const queries = cases.map((each) => parseQuery(...argumentsOf(each)));
  const snapshot = parseSnapshot(await saveCluster(format), 'the file');
  const dataSource = new OfflineSource(
    snapshot,
    { settings, guessesClusterCidr: false, nodeName: 'n1' },
    queries[0],
  );
  return Promise.all(queries.map((query) => explain(query, dataSource)));
}

/** Sends each case for real, and compares both explanations with what happens. */
async function assertAgainstTraffic(cases, format, flags) {
  const [live, offline] = await Promise.all([askLive(cases), askOffline(cases, format, flags)]);
  const check = async (each, index) => {
    const { client, target, family, protocol } = each;
    const options = { protocol, ...(client.host && { source: client.ip[family] }) };
    const probe = (more) =>
      cluster.probe(client.host ?? client, target.ip[family], target.port, { ...options, ...more });
    let answer;
    if (live[index].outcome === 'drop') {
      const dropper = droppedByVeer(lab.n1, live[index].reason);
      await assertDropped(
        argumentsOf(each).join(' to '),
        dropper,
        { family, protocol },
        async () => (answer = await probe({ slow: true, timeout: SILENCE })),
      );
    } else answer = await probe();
    for (const [how, { outcome, backends }] of Object.entries({
      live: live[index],
      offline: offline[index],
    })) {
      const what = `${how}: ${argumentsOf(each).join(' to ')} (${target.name}) gave ${JSON.stringify(answer)}`;
      assert.equal(FAILURES[outcome] ?? outcome, answer.backend ? 'translate' : answer, what);
      if (!answer.backend) continue;
      const { sees } =
        backends.find(({ address }) => address === lab[answer.backend].ip[family]) ?? assert.fail(what);
      if (sees.cniMayMasquerade) continue;
      if (how === 'live' || sees.address) assert.equal(sees.address, answer.source, what);
      else assert.ok((await cluster.nodesWith(answer.source)).includes('n1'), what);
    }
  };
  await Promise.all(cases.map(check));
  return { live, offline };
}

function assertAgainstTable(cases, explanations, options) {
  cases.forEach(({ question, family }, index) => {
    const { outcome, backends } = explanations[index];
    const expected = decide(question, options);
    assert.deepEqual(
      FAILURES[outcome] ?? backends.map(({ address, sees }) => [address, sees.rule !== 'kept']),
      expected.map?.(({ place, masquerade }) => [
        lab[BACKENDS[place]].ip[family],
        masquerade || question.source === 'node',
      ]) ?? expected,
      JSON.stringify(question),
    );
  });
}

const says = async (...args) => (await lab.n1.veer(['explain', '--from', ...args])).stdout;

before(async () => {
  cluster = await Cluster.start({ proxy: 'none', flavour: 'vxlan' });
  ({ lab } = cluster);
  const clients = {
    'local pod': lab.c1,
    'remote pod': cluster.remotePod,
    node: lab.n1,
    outside: cluster.routedOutsider,
  };
  const casesOf = async (shape) => {
    const service = await lab.service(Object.values(shape).join('-').toLowerCase().replaceAll(' ', '-'), {
      type: 'LoadBalancer',
      externalIPs: true,
      internalTrafficPolicy: shape.internal,
      externalTrafficPolicy: shape.external,
      endpoints: PLACEMENTS[shape.placement].map((place) => lab[BACKENDS[place]]),
    });
    return questionsAbout(shape).flatMap((question) =>
      inEveryKind({
        question,
        client: clients[question.source],
        target: frontendsOf(service, lab.n1)[question.frontend],
      }),
    );
  };
  table = (await Promise.all(SERVICES.map(casesOf))).flat();
  await lab.useProxy('veer', { nodes: [lab.n1] });
});
after(() => lab?.close());

test('explain makes no flow, remembers no client and counts nothing', async () => {
  const { c1, n1, a1, b1 } = lab;
  const sticky = await lab.service('sticky', { sessionAffinity: 'ClientIP', endpoints: [a1, b1] });
  await lab.settled();
  const dataplane = openPinned(n1.pinDir);
  const traces = () => ({
    opened: readEvents(dataplane).get('flow_opened'),
    connected: readEvents(dataplane).get('socket_connected'),
    drops: readDrops(dataplane),
    affinity: dataplane.map('affinities').nextKey(),
  });
  const untouched = traces();
  const toSticky = inEveryKind({ client: c1, target: frontendsOf(sticky, n1).clusterIP });
  const answers = await askLive([...toSticky, ...table.filter((_, index) => index % 7 === 0)]);
  assert.deepEqual(traces(), untouched);
  assert.equal(answers[0].chosenBy, undefined);

  const { backend } = await c1.probe(sticky.clusterIP[4], 80);
  assert.notEqual(traces().opened, untouched.opened);
  assert.notEqual(traces().affinity, untouched.affinity);
  assert.match(
    await says(c1.ip[4], 'default/sticky'),
    RegExp(`^Forwarded: .* to ${lab[backend].ip[4]}:8080 on n., by session affinity`),
  );
  dataplane.close();
});

test('the live and offline verdicts hold over the whole decision table', async () => {
  const { live, offline } = await assertAgainstTraffic(table, 'yaml');
  for (const explanations of [live, offline]) assertAgainstTable(table, explanations);
});

test('both verdicts hold for hairpins, host-network backends, source ranges and unmatched packets', async () => {
  const { a1, c1, n1, n2, ext } = lab;
  const served = (name, endpoints, spec) => lab.service(name, { type: 'LoadBalancer', endpoints, ...spec });
  const services = await Promise.all([
    served('self', [c1]),
    served('host-here', [n1]),
    served('host-there', [n2]),
    served('ranged', [a1], { loadBalancerSourceRanges: ['203.0.113.0/24', '2001:db8:e::/64'] }),
  ]);
  await lab.settled();
  const cases = services.flatMap((service) => {
    const { clusterIP, nodePort, loadBalancerIP } = frontendsOf(service, n1);
    const paths = [
      [c1, clusterIP],
      [c1, loadBalancerIP],
      [n1, clusterIP],
      [n1, nodePort],
      [ext, nodePort],
      [ext, loadBalancerIP],
    ];
    return paths.flatMap(([client, target]) => inEveryKind({ client, target }));
  });
  const unmatched = [
    { name: 'an undefined port', ip: services[0].clusterIP, port: 81 },
    { name: 'an unallocated address', ip: { 4: '10.96.0.7', 6: 'fd00:96::7' }, port: 80 },
  ];
  const { live } = await assertAgainstTraffic(
    [...cases, ...unmatched.flatMap((target) => inEveryKind({ client: c1, target }))],
    'json',
  );
  const reasons = new Set(live.map(({ reason }) => reason));
  assert.deepEqual(reasons, new Set(['none', 'source_range', 'undefined_port', 'unallocated_address']));
});

test('explain says why in plain sentences', async () => {
  const { a1, a2, b1, b2, c1, n1, n2, ext } = lab;
  const [web] = await Promise.all([
    lab.service('web', { type: 'NodePort', externalTrafficPolicy: 'Local', endpoints: [b1] }),
    lab.service('mixed', {
      endpoints: [a1, b1, { host: a2, ready: false }, { host: b2, terminating: true }],
    }),
  ]);
  await lab.settled();
  const [dropped, mixed, elsewhere] = await Promise.all([
    says(ext.ip[4], 'default/web'),
    says(c1.ip[4], 'default/mixed:udp-80'),
    says(c1.ip[4], `${n2.ip[4]}:${web.nodePort}`),
  ]);
  assert.equal(
    dropped,
    `Dropped: default/web has externalTrafficPolicy Local and this node (n1) has no endpoint. Ready endpoints are on n2.

Service    ${n1.ip[4]}:${web.nodePort} (TCP) is a node port of default/web.
Source     ${ext.ip[4]} counts as outside: it is not in 10.244.0.0/16. It arrives on eth1.
Policy     externalTrafficPolicy is Local, so only endpoints on this node count.
Excluded   ENDPOINT           NODE   WHY NOT
           ${b1.ip[4]}:8080   n2     on node n2
`,
  );
  assert.match(mixed, /\(UDP\) is the cluster IP of default\/mixed/);
  assert.match(mixed, RegExp(`${a1.ip[4]}:8080 +n1 +ready +${c1.ip[4]} +cni0\n`));
  assert.match(mixed, RegExp(`${b1.ip[4]}:8080 +n2 +ready +${c1.ip[4]} +flannel.1 via 10.244.2.0\n`));
  assert.match(
    mixed,
    RegExp(`${a2.ip[4]}:8080 +n1 +not ready\n.*${b2.ip[4]}:8080 +n2 +terminating, and others are ready\n`),
  );
  assert.match(
    elsewhere,
    /^Passed on: .* is a node port of default\/web, but this node does not serve it at/,
  );
});

test("explain names Maglev's choice for a client port", async () => {
  const { c1, n1, a1, a2, b1, b2 } = lab;
  const service = await balancedService(
    lab,
    'hashed',
    { algorithm: 'maglev' },
    { endpoints: [a1, a2, b1, b2] },
  );
  const target = frontendsOf(service, n1).clusterIP;
  const cases = [c1, n1].flatMap((client) =>
    [...Array(10).keys()].map((index) => ({
      client,
      target,
      family: 4,
      protocol: 'tcp',
      sourcePort: 9000 + index,
    })),
  );
  const predicted = (await askLive(cases)).map(({ chosenBy, backends }) => chosenBy && backends[0].address);
  const answers = await Promise.all(
    cases.map(({ client, sourcePort }) => client.probe(target.ip[4], 80, { sourcePort })),
  );
  assert.deepEqual(
    predicted,
    answers.map(({ backend }) => lab[backend].ip[4]),
  );
  assert.ok(new Set(predicted).size > 1);
});

test('explain shows the other balancing options, and their effect on each backend', async (t) => {
  const { c1, n1, a1, a2, b1, b2 } = lab;
  const options = {
    algorithm: 'least-connections',
    weights: true,
    'slow-start': '1h',
    'drain-deadline': '30s',
  };
  const tuned = await balancedService(lab, 'tuned', options, { endpoints: [a1] });
  const held = await c1.connect(tuned.clusterIP[4], 80);
  t.after(() => held.close());
  await annotateSlice(lab, tuned, [a1, a2, b1], { 'endpoint-weights': `${a2.ip[4]}=30, ${b1.ip[4]}=0` });
  const toTuned = [{ client: n1, target: frontendsOf(tuned, n1).clusterIP, family: 4, protocol: 'tcp' }];
  const [[live], [offline]] = await Promise.all([askLive(toTuned), askOffline(toTuned, 'json')]);
  for (const explanation of [live, offline]) {
    const text = describe(explanation).join('\n');
    assert.match(
      text,
      /fewer connections from this node, in proportion to its weight.*over 3600 s.*reset after 30 s/s,
    );
    assert.match(text, RegExp(`${a2.ip[4]}:8080 .* 30\\b.*\n.*\n.*${b1.ip[4]}:8080 +n2 +its weight is 0`));
  }
  assert.equal(live.atConnect, false);
  assert.deepEqual(
    live.backends.map(({ connections, rampPercent }) => [connections, rampPercent]),
    [
      [1, 10],
      [0, 10],
    ],
  );

  const guarded = await balancedService(lab, 'guarded', { sideline: true }, { endpoints: [a1, b1, b2] });
  t.after(await silence(b2));
  await repeat(40, 40, () => cluster.probe(c1, guarded.clusterIP[4], 80, {}));
  assert.match(
    await says(c1.ip[4], 'default/guarded'),
    RegExp(`HELD BACK\n +${b2.ip[4]}:8080 .* sidelined.*\n.* -\n.* -\n`),
  );
  const { findings } = JSON.parse((await n1.veer(['doctor', '-o', 'json'])).stdout);
  assert.deepEqual(
    findings.map(({ check, problem }) => `${check} ${problem.split(' did not answer')[0]}`),
    [`backends default/guarded:80: ${lab.b2.ip[4]}:8080 on n2`],
  );
});

test('explain sees that no route leads to the backend', async (t) => {
  const { c1, n1, b1 } = lab;
  await n1.configure(`route add blackhole ${b1.ip[4]}`);
  t.after(() => n1.configure(`route delete blackhole ${b1.ip[4]}`));
  const { outcome, reason, destination } = JSON.parse(await says(c1.ip[4], 'default/web', '-o', 'json'));
  assert.deepEqual([outcome, reason], ['drop', 'no_route']);
  // veer translates the packet, and then the blackhole route drops it without counting. A rule counts it just before.
  const input = `table ip routed { chain prerouting { type filter hook prerouting priority 0; ip daddr ${b1.ip[4]} counter; }; }`;
  await n1.exec(['nft', '-f', '-'], { input });
  t.after(() => n1.exec(['nft', 'delete table ip routed']));
  await n1.rulesRead();
  await assertProbeDropped(droppedByRules(n1, 'ip routed'), c1, destination.address, 80);
});

test('with the agent down, explain answers from the pins, and says what it cannot know', async () => {
  await lab.n1.proxy.kill();
  const [dropped, forwarded] = await Promise.all([
    says(lab.ext.ip[6], 'default/web:tcp-80'),
    says('node', 'default/mixed'),
  ]);
  assert.match(
    dropped,
    /^Dropped: default\/web has externalTrafficPolicy Local and this node has no ready endpoint/,
  );
  assert.match(dropped, /No agent is running.*\n.*not eligible, are unknown/);
  assert.match(forwarded, /^Forwarded: default\/mixed sends it to one of 2 backends/);
});

test('both verdicts follow other flags, and tc in place of the socket hooks', async () => {
  const flags = [
    ['masquerade-all', 'true'],
    ['detect-local-mode', 'NodeCIDR'],
  ];
  await lab.useProxy('veer', {
    nodes: [lab.n1],
    cgroupRoot: false,
    flags: flags.map((flag) => `--${flag.join('=')}`),
  });
  const cases = table.filter(
    ({ question: { internal, external, placement }, protocol }) =>
      internal === external && placement !== 'nowhere' && protocol === 'tcp',
  );
  const { live, offline } = await assertAgainstTraffic(cases, 'json', flags);
  for (const explanations of [live, offline])
    assertAgainstTable(cases, explanations, { masqueradeAll: true, detectLocal: 'NodeCIDR' });
});
