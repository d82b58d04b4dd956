// veer.io/port-ranges with real traffic, on the flavour whose overlay a range could capture.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { loadSettings } from '../../dist/config/load.js';
import { explain } from '../../dist/cli/explain/explain.js';
import { OfflineSource } from '../../dist/cli/explain/offline.js';
import { parseQuery } from '../../dist/cli/explain/query.js';
import { describe as sentences } from '../../dist/cli/explain/sentences.js';
import { parseSnapshot } from '../../dist/cli/explain/snapshot.js';
import { annotated } from '../lab/balancing.js';
import { assertDropped } from '../lab/drops.js';
import {
  bracketed,
  droppedByVeer,
  NODE_NETWORK,
  outcomeOf,
  REPOSITORY,
  startLab,
  until,
} from '../lab/index.js';
import { probe, withChains } from '../support/agent/probe.js';
import { portmap } from '../support/firewall/fixtures/portmap.js';

const RANGES = '10000-19999/udp, 10000-19999/tcp';
/** The pods a1 and b1 answer on these. */
const SERVED = [10_000, 10_001, 19_999];
const KINDS = [4, 6].flatMap((family) => ['tcp', 'udp'].map((protocol) => ({ family, protocol })));

let lab, media;

before(async () => {
  lab = await startLab({ flavour: 'vxlan', nodeCount: 2 });
  await Promise.all([lab.a1, lab.b1].flatMap((pod) => SERVED.map((port) => pod.serve(port))));
  media = await ranged('media', { type: 'LoadBalancer', externalIPs: true, endpoints: [lab.b1] });
  // An agent serves a range at such an address once it has listed the Nodes.
  for (const pod of [lab.c1, lab.c2]) {
    const isServed = async () =>
      (
        await pod.node.veer(['explain', '--from', pod.ip[4], `${media.externalIP[4]}:10000`], {
          check: false,
        })
      ).stdout.startsWith('Forwarded');
    await until(`${pod.node.name} to list the Nodes`, isServed);
  }
});
after(() => lab?.close());

async function ranged(name, { options, ...fields }) {
  const annotations = annotated({ 'port-ranges': RANGES, ...options });
  // No listed port has UDP.
  const service = await lab.service(name, {
    ports: [{ port: 80, targetPort: 8080 }],
    annotations,
    ...fields,
  });
  await lab.settled();
  return service;
}

/** `expected` is the backend's name and port, or a failure. Returns the answers. */
function assertReaches(client, addresses, port, expected, kinds = KINDS) {
  return Promise.all(
    kinds.map(async ({ family, protocol }) => {
      const answer = await client.probe(addresses[family], port, { protocol });
      const what = `${client.name} to ${addresses[family]} port ${port}/${protocol}`;
      assert.equal(
        `${what}: ${answer.backend ? `${answer.backend}:${answer.backendPort}` : answer}`,
        `${what}: ${expected}`,
      );
      return answer;
    }),
  );
}

async function assertEveryClientIsServed() {
  for (const port of [10_000, 19_999]) {
    for (const client of [lab.c1, lab.c2, lab.b1, lab.n1, lab.n2, lab.ext]) {
      const inside = client === lab.ext ? [] : [media.clusterIP];
      for (const addresses of [...inside, media.externalIP, media.loadBalancerIP])
        await assertReaches(client, addresses, port, `b1:${port}`);
    }
  }
}

const eventOf = (service, reason) =>
  until(`${reason} on ${service.name}`, async () =>
    (await lab.api.list('v1', 'Event')).find(
      (it) => it.involvedObject.name === service.name && it.reason === reason,
    ),
  );

/** Asks n1, and a saved file, about each `[from, to]`. */
async function explainBothWays(cases) {
  const command = [process.execPath, `${REPOSITORY}/test/support/agent/explain-many.js`, lab.n1.pinDir];
  const live = JSON.parse((await lab.n1.exec(command, { input: JSON.stringify(cases) })).stdout);
  const kinds = [
    ['v1', 'Service'],
    ['discovery.k8s.io/v1', 'EndpointSlice'],
    ['v1', 'Node'],
  ];
  const lists = kinds.map(async ([apiVersion, kind]) =>
    (await lab.api.list(apiVersion, kind)).map((item) => ({ ...item, apiVersion, kind })),
  );
  const snapshot = parseSnapshot(JSON.stringify((await Promise.all(lists)).flat()), 'the file');
  const assumptions = { ...(await loadSettings(new Map())), guessesClusterCidr: true, nodeName: 'n1' };
  const queries = cases.map((each) => parseQuery(...each));
  const source = new OfflineSource(snapshot, assumptions, queries[0]);
  return { live, offline: await Promise.all(queries.map((query) => explain(query, source))) };
}

describe('port ranges', { concurrency: true }, () => {
  test('serve every client at every address, and the listed ports come first', async () => {
    await assertEveryClientIsServed();
    await assertReaches(lab.c1, media.clusterIP, 9999, 'refused');
    const ports = [
      { port: 10_001, targetPort: 8080, protocol: 'TCP' },
      { port: 10_001, targetPort: 8080, protocol: 'UDP' },
    ];
    const listed = await ranged('listed', { ports, endpoints: [lab.a1] });
    await assertReaches(lab.c1, listed.clusterIP, 10_001, 'a1:8080');
    await assertReaches(lab.c1, listed.clusterIP, 10_000, 'a1:10000');
  });

  test('keep a client on one backend, for every port and protocol', async () => {
    const sticky = await ranged('sticky', { sessionAffinity: 'ClientIP', endpoints: [lab.a1, lab.b1] });
    for (const client of [lab.c1, lab.c2, lab.n1]) {
      for (const family of [4, 6]) {
        const { backend } = await client.probe(sticky.clusterIP[family], 80);
        const kinds = KINDS.filter((kind) => kind.family === family);
        for (const port of SERVED)
          await assertReaches(client, sticky.clusterIP, port, `${backend}:${port}`, kinds);
      }
    }
  });

  test('follow the traffic policy and the source ranges', async () => {
    const local = await ranged('local', {
      type: 'LoadBalancer',
      externalTrafficPolicy: 'Local',
      loadBalancerSourceRanges: [`${lab.ext.ip[4]}/32`, `${lab.ext.ip[6]}/128`],
      endpoints: [lab.a1, lab.b1],
    });
    const answers = await assertReaches(lab.ext, local.loadBalancerIP, 10_001, 'a1:10001');
    assert.deepEqual(new Set(answers.map(({ source }) => source)), new Set(Object.values(lab.ext.ip)));
    const options = { protocol: 'udp', source: lab.ext.otherIp[4], timeout: 300 };
    await assertDropped(
      'another source',
      droppedByVeer(lab.n1, 'source_range'),
      { family: 4, protocol: 'udp' },
      () => lab.ext.probe(local.loadBalancerIP[4], 10_001, options),
    );
  });

  test("move UDP and reset TCP when a backend goes, but spare the others' connections", async () => {
    const service = await ranged('drained', { options: { 'drain-deadline': '1s' }, endpoints: [lab.a1] });
    const open = (protocol) => lab.c1.connect(service.clusterIP[4], 10_001, { protocol });
    const [doomed, flow] = [await open('tcp'), await open('udp')];
    await service.setEndpoints([{ host: lab.a1, terminating: true }, lab.b1]);
    await lab.settled();
    const kept = await open('tcp');
    assert.deepEqual([await flow.check(), kept.first].map(outcomeOf), ['a1', 'b1']);
    await service.setEndpoints([lab.b1]);
    await until('the reset', () => doomed.failure === 'reset');
    assert.deepEqual([await flow.check(), await kept.check()].map(outcomeOf), ['b1', 'b1']);
  });

  test('share an address with other Services, and report what is not served', async () => {
    const externalIPs = Object.values(media.externalIP);
    // Of two Services made in the same second, the first by name wins.
    const rival = await ranged('rival', {
      options: { 'port-ranges': '8000-10000/udp, 8000-10000/tcp' },
      ports: ['TCP', 'UDP'].map((protocol) => ({ port: 12_345, targetPort: 8080, protocol })),
      externalIPs,
      endpoints: [lab.a1],
    });
    for (const client of [lab.ext, lab.c2]) {
      await assertReaches(client, media.externalIP, 10_000, 'b1:10000');
      await assertReaches(client, media.externalIP, 8080, 'a1:8080');
      await assertReaches(client, media.externalIP, 12_345, 'a1:8080');
    }
    assert.match(
      (await eventOf(rival, 'FrontendConflict')).message,
      /^the range 10000\/.* taken by default\/media$/,
    );

    const bad = await ranged('bad', { options: { 'port-ranges': '19999-10000/udp' }, endpoints: [lab.a1] });
    assert.match(
      (await eventOf(bad, 'InvalidAnnotation')).message,
      /veer.io\/port-ranges: "19999-10000\/udp" is ignored/,
    );
    await assertReaches(lab.c1, bad.clusterIP, 10_000, 'refused');
  });

  test('show in explain, probe, services and the metrics', async () => {
    const { live, offline } = await explainBothWays([
      [lab.c1.ip[4], 'default/media:10001/udp'],
      [lab.ext.ip[6], 'default/media:10001'],
    ]);
    for (const [inside, outside] of [live, offline]) {
      assert.match(
        sentences(inside).join('\n'),
        /sends it to [\d.]+:10001 on n2.*cluster IP of default\/media, in its port range 10000-19999/s,
      );
      assert.deepEqual(
        [inside.backends[0].state, outside.destination],
        ['ready', { address: media.loadBalancerIP[6], port: 10_001, protocol: 'TCP' }],
      );
    }

    const answered = await probe(lab.n1, lab.c1, media, { port: 10_001 });
    assert.deepEqual(
      [answered.ok, answered.portRange, answered.backends[0].port],
      [true, '10000-19999', 10_001],
    );
    const refused = await probe(lab.n1, lab.c1, media, { port: 10_002 });
    assert.equal(refused.backends[0].cause, 'not_listening');

    await assertReaches(lab.c1, media.clusterIP, 10_001, 'b1:10001');
    const { stdout } = await lab.n1.veer(['services', 'media']);
    assert.match(stdout, /default\/media +10000-19999\/UDP +10\.[\d.]+,192\.0\.2\.\d+,198\.51\.100\.\d+ +1 /);
    assert.match(stdout, new RegExp(`10000-19999/TCP +${lab.b1.ip[4]}:\\* `));
    const labels = { name: 'media', port: 'ranges', backend: `${lab.b1.ip[4]}:*`, result: 'answered' };
    assert.ok((await lab.n1.metric('veer_backend_handshakes_total', labels)) > 0);
  });
});

test('port ranges are served through conntrack, where a rule looks at the frontend', async () => {
  const opened = () => lab.n1.metric('veer_events_total', { event: 'conntrack_flow_opened' });
  const earlier = await opened();
  const chain = 'chain in { type filter hook prerouting priority -150; th dport 10001 drop; }';
  await withChains(
    lab.n1,
    `${chain}\nchain on { type filter hook forward priority 0; ct status dnat counter accept; th dport 19999 drop; }`,
    async () => {
      await assertReaches(lab.ext, media.loadBalancerIP, 19_999, 'b1:19999');
      await assertReaches(lab.c1, media.clusterIP, 19_999, 'b1:19999');
    },
  );
  assert.ok((await opened()) >= earlier + 2 * KINDS.length);
});

test("port ranges go through the tunnel, which keeps the client's address", async () => {
  const tunnelled = await ranged('tunnelled', {
    options: { forwarding: 'tunnel' },
    type: 'LoadBalancer',
    endpoints: [lab.b1],
  });
  for (const port of [10_000, 19_999]) {
    await until('the tunnel to be used', async () => {
      const answers = await assertReaches(lab.ext, tunnelled.loadBalancerIP, port, `b1:${port}`);
      return answers.every(({ source }) => Object.values(lab.ext.ip).includes(source));
    });
  }
});

test("a range of every port at the nodes' addresses leaves the nodes their own", async () => {
  const { n1, n2, c1, c2, ext } = lab;
  const web = await lab.service('web', {
    type: 'LoadBalancer',
    externalTrafficPolicy: 'Local',
    endpoints: [lab.a2],
  });
  const all = await ranged('all', {
    options: { 'port-ranges': '1-65535/tcp, 1-65535/udp' },
    type: 'LoadBalancer',
    ingress: lab.nodes.flatMap((node) => Object.values(node.ip)),
    endpoints: [lab.b1],
  });
  const { pod, hostPort } = await portmap(n1);
  await n1.rulesRead();

  for (const client of [ext, n1, n2, c1, c2]) {
    await assertReaches(client, n1.ip, hostPort, `${pod.name}:8080`);
    await assertReaches(client, n1.ip, 10_000, 'b1:10000');
    await assertReaches(client, n1.ip, 8080, 'n1:8080');
    await assertReaches(client, n1.ip, web.nodePort, 'a2:8080');
    assert.equal((await client.get(n1.ip[4], web.healthCheckNodePort)).status, 200);
  }
  // The replies come back to ephemeral ports: the node's own, the CNI's masquerade's, and veer's.
  await assertReaches(n1, ext.ip, 8080, 'ext:8080');
  await assertReaches(n1, n2.ip, 8080, 'n2:8080');
  await assertReaches(c1, ext.ip, 8080, 'ext:8080');
  await assertReaches(ext, media.loadBalancerIP, 10_000, 'b1:10000');
  await assertReaches(c1, lab.b2.ip, 8080, 'b2:8080');

  await all.patch({ metadata: { annotations: annotated({ forwarding: 'tunnel' }) } });
  await lab.settled();
  const answers = await assertReaches(ext, n1.ip, 10_001, 'b1:10001');
  assert.deepEqual(new Set(answers.map(({ source }) => source)), new Set(Object.values(ext.ip)));

  // A connection in TIME-WAIT must not hide the listener from the next one with the same ports.
  const server = await n1.serve(9000, { protocols: ['tcp'] });
  for (let round = 0; round < 2; round++) {
    const connection = await ext.connect(n1.ip[4], 9000, { sourcePort: 20_000 });
    assert.equal(outcomeOf(connection.first), 'n1');
    for (const socket of server.connections) socket.end();
    await until(
      'TIME-WAIT',
      async () => (await n1.exec(['ss', '-Htn', 'state', 'time-wait', 'sport = :9000'])).stdout,
    );
  }

  const to = (node, port) => [c1.ip[4], `${bracketed(node.ip[4])}:${port}`];
  const { live, offline } = await explainBothWays([to(n1, 10_000), to(n1, 22), to(n2, 10_000), to(n1, 8080)]);
  assert.deepEqual(
    live.map(({ outcome }) => outcome),
    ['translate', 'pass', 'pass', 'pass'],
  );
  // A file does not show the node's sockets.
  assert.deepEqual(
    offline.map(({ outcome }) => outcome),
    ['translate', 'pass', 'pass', 'translate'],
  );
  assert.match(
    sentences(live[1])[0],
    /in the port range 1-65535\/tcp of default\/all, but a range never takes/,
  );
  await all.delete();
});

test("a range at a virtual IP on a node's device leaves that node its ports and its replies", async () => {
  const { n1, n2, c1, ext } = lab;
  const vip = NODE_NETWORK.host(200);
  await n2.configure(Object.values(vip).map((address) => `address add ${address} dev ${n2.uplink}`));
  await n2.serve(6443, { protocols: ['tcp'] });
  const options = { 'port-ranges': '1-65535/tcp, 1-65535/udp' };
  const service = await ranged('virtual', { options, externalIPs: Object.values(vip), endpoints: [lab.a1] });
  const tcp = KINDS.filter(({ protocol }) => protocol === 'tcp');
  for (const client of [ext, n1, n2, c1]) {
    await assertReaches(client, vip, 10_000, 'a1:10000');
    await assertReaches(client, vip, 6443, 'n2:6443', tcp);
  }
  for (const { family, protocol } of KINDS) {
    for (const server of [n1, ext]) {
      const answer = await n2.probe(server.ip[family], 8080, { protocol, source: vip[family] });
      assert.equal(outcomeOf(answer), server.name);
    }
  }
  await service.delete();
});

test('no connection fails while a range is edited and the agent restarts', async () => {
  const loads = await Promise.all(
    ['tcp', 'udp'].map((protocol) => lab.c1.load(media.loadBalancerIP[4], 10_000, { protocol, interval: 5 })),
  );
  for (const last of [12_000, 30_000, 19_999]) {
    await media.patch({
      metadata: { annotations: annotated({ 'port-ranges': RANGES.replaceAll('19999', last) }) },
    });
    await lab.settled();
  }
  await lab.n1.restartProxy();
  await lab.settled();
  for (const load of loads) assert.deepEqual((await load.stop()).failures, {});
  const { stdout } = await lab.n1.veer(['doctor'], { check: false });
  assert.match(stdout, /^0 errors/m);
});
