// A small flow table gets ten times as many flows as it holds. n1 and n2 each get a flood, at the same time.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readConfig } from '../../dist/dataplane/config-map.js';
import { readDrops, readEvents } from '../../dist/dataplane/counters.js';
import { OUTSIDE_NETWORK, outcomeOf, startLab, until } from '../lab/index.js';
import { sendRaw } from '../lab/raw.js';
import { audit } from '../support/packet/flow-table.js';
import { opening } from '../lab/packets.js';
import { flowUsageOf, withFlowTable, withMaps } from '../support/agent/pins.js';
import { PATIENT } from '../support/agent/traffic.js';

const MAX_FLOWS = 256;
const FLOOD = 10 * MAX_FLOWS;
const WAVE = 128;
const IDLE_SECONDS = 8;
const SMALL = [
  `--max-flows=${MAX_FLOWS}`,
  `--tcp-idle-timeout=${IDLE_SECONDS}s`,
  `--udp-idle-timeout=${IDLE_SECONDS}s`,
];

let lab, web, silent;

const dropsOf = (node, reason) => withMaps(node, (map) => Number(readDrops({ map }).get(reason)));
const eventsOf = (node, event) => withMaps(node, (map) => Number(readEvents({ map }).get(event)));
const flowsOn = async (node) => (await flowUsageOf(node)).flows;

function pathsThrough(node, pod) {
  return lab.families.flatMap((family) => [
    [pod, web.clusterIP[family], 80],
    [node, web.clusterIP[family], 80],
    [lab.ext, node.ip[family], web.nodePort],
  ]);
}

const overBoth = (paths, action) =>
  Promise.all(
    ['tcp', 'udp'].flatMap((protocol) =>
      paths.map(([host, ...to]) => action(host, to, { protocol, ...PATIENT })),
    ),
  );

/** Holds connections open through `flood`, opens new ones after each of its waves, and sees them all end. */
async function survives(node, pod, flood) {
  const paths = pathsThrough(node, pod);
  const held = await overBoth(paths, (host, to, options) => host.connect(...to, options));
  const outcomes = new Set();
  for (let sent = 0; sent < FLOOD; sent += WAVE) {
    await flood();
    const fresh = await overBoth(paths, (host, to, options) => host.probe(...to, options));
    const checked = await Promise.all(held.map((connection) => connection.check()));
    for (const result of [...fresh, ...checked]) outcomes.add(outcomeOf(result));
  }
  assert.deepEqual([...outcomes], ['n3']);
  assert.deepEqual(
    ['table_full', 'source_limit'].map((reason) => dropsOf(node, reason)),
    [0, 0],
  );

  await Promise.all(held.map((connection) => connection.close()));
  await until(`the flows of ${node.name} to end`, async () => (await flowsOn(node)) === 0, {
    timeout: 60_000,
    interval: 250,
  });
  await node.proxy.stop();
  withFlowTable(node, audit);
}

before(async () => {
  lab = await startLab({ proxy: 'none' });
  web = await lab.service('web', { type: 'NodePort', endpoints: [lab.n3] });
  silent = await lab.service('silent', { type: 'NodePort', endpoints: [OUTSIDE_NETWORK.host(98)[4]] });
  // Without socket hooks, the node's TCP needs the table too.
  await lab.useProxy('veer', { flags: SMALL, cgroupRoot: false });
});
after(() => lab.close());

describe('overload', { concurrency: true }, () => {
  test('forged SYNs evict only each other, also while the agent is down', async () => {
    const { n1, c1, ext } = lab;
    await n1.proxy.kill();
    const forged = () => opening('tcp', OUTSIDE_NETWORK.host(99)[4], n1.ip[4], silent.nodePort);
    await survives(n1, c1, () => sendRaw(ext, Array.from({ length: WAVE }, forged)));
    assert.ok(eventsOf(n1, 'evicted_half_open') >= FLOOD / 2);
  });

  test('short connections take the slots of closed ones', async () => {
    const { n2, c2 } = lab;
    await survives(n2, c2, async () => {
      for (let opened = 0; opened < WAVE; opened += 32)
        assert.deepEqual(await c2.reach(web.clusterIP[4], 80, { count: 32, ...PATIENT }), ['n3']);
    });
    assert.ok(eventsOf(n2, 'evicted_closed') >= FLOOD / 2);
  });

  test('an idle connection is reset past the timeout, unless conntrack translates it, and the default is a day', async () => {
    const { n3, ext } = lab;
    const remote = await lab.service('remote', { type: 'LoadBalancer', endpoints: [lab.b1] });
    await lab.routeTo(n3, remote.loadBalancerIP);
    await lab.settled({ nodes: [n3] });
    const [pod, ...beforeHook] = await n3.proxy.whilePaused(async () => {
      const added = await lab.addPod('c3', n3, { serve: false });
      const opening = lab.families.map((family) => added.connect(remote.clusterIP[family], 80, PATIENT));
      return [added, ...(await Promise.all(opening))];
    });
    await n3.hooked(pod);
    await n3.rulesRead();
    const paths = lab.families.flatMap((family) => [
      [pod, remote.clusterIP[family], 80],
      [n3, remote.clusterIP[family], 80],
      [ext, n3.ip[family], remote.nodePort],
      [ext, remote.loadBalancerIP[family], 80],
    ]);
    const idle = await Promise.all(paths.map(([host, ...to]) => host.connect(...to, PATIENT)));
    assert.deepEqual(new Set(idle.map(({ first }) => outcomeOf(first))), new Set(['b1']));
    await until('the flows to expire', async () => (await flowsOn(n3)) === 0, { timeout: 60_000 });
    assert.deepEqual(
      await Promise.all(idle.map((connection) => connection.check())),
      idle.map(() => 'reset'),
    );
    for (const connection of beforeHook) assert.equal(outcomeOf(await connection.check()), 'b1');

    await n3.restartProxy({ flags: [] });
    assert.equal(
      withMaps(n3, (map) => readConfig(map('config')).tcpIdleSeconds),
      24 * 3600,
    );
  });
});
