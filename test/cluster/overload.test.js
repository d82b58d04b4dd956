// A small flow table under ten times what it holds. n1 and n2 each get a flood, at the same time.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readConfig } from '../../dist/dataplane/config-map.js';
import { readDrops } from '../../dist/dataplane/counters.js';
import { OUTSIDE_NETWORK, outcomeOf, startLab, until } from '../lab/index.js';
import { sendRaw } from '../lab/raw.js';
import { countEntries, usageOf } from '../packet/flow-table.js';
import { opening } from '../packet/packets.js';
import { PATIENT, withMaps } from './agent-helpers.js';

const MAX_FLOWS = 256;
const FLOOD = 10 * MAX_FLOWS;
const WAVE = 128;
const IDLE_SECONDS = 8;
const SMALL = [
  `--max-flows=${MAX_FLOWS}`,
  `--tcp-idle-timeout=${IDLE_SECONDS}s`,
  `--udp-idle-timeout=${IDLE_SECONDS}s`,
];

let lab, web;

const dropsOf = (node, reason) => withMaps(node, (map) => Number(readDrops({ map }).get(reason)));
const tableOf = (node) =>
  withMaps(node, (map) => ({ ...usageOf({ map }), entries: countEntries(map('flows')) }));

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

/** Holds connections open through `flood`, and then sees the node recover and its table empty. */
async function survives(node, pod, flood) {
  const paths = pathsThrough(node, pod);
  const held = await overBoth(paths, (host, to, options) => host.connect(...to, options));
  const outcomes = new Set();
  const checkAll = async () => {
    for (const result of await Promise.all(held.map((connection) => connection.check())))
      outcomes.add(outcomeOf(result));
  };
  const { flows: before } = tableOf(node);
  assert.ok(before >= held.length);

  await flood(checkAll);
  const isOver = async () => (await checkAll(), tableOf(node).flows <= before);
  await until(`the flood's flows on ${node.name} to expire`, isOver, { interval: 250, timeout: 60_000 });
  const fresh = await overBoth(paths, (host, to, options) => host.probe(...to, options));
  await checkAll();
  assert.deepEqual([...outcomes, ...new Set(fresh.map(outcomeOf))], ['n3', 'n3']);

  await Promise.all(held.map((connection) => connection.close()));
  await until(`the table of ${node.name} to empty`, () => tableOf(node).entries === 0, { timeout: 60_000 });
  assert.deepEqual(tableOf(node), { flows: 0, halfOpen: 0, entries: 0 });
}

before(async () => {
  lab = await startLab({ proxy: 'none' });
  web = await lab.service('web', { type: 'NodePort', endpoints: [lab.n3] });
  // Without socket hooks, the node's TCP needs the table too.
  await lab.useProxy('veer', { flags: SMALL, cgroupRoot: false });
});
after(() => lab.close());

describe('overload', { concurrency: true }, () => {
  test('half-open flows get only their own budget, and expire while the agent is down', async () => {
    const { n1, c1, ext } = lab;
    await n1.proxy.kill();
    // Nobody has this address, so the backend's answers are never acknowledged.
    const absent = OUTSIDE_NETWORK.host(99)[4];
    await survives(n1, c1, async (checkAll) => {
      for (let sent = 0; sent < FLOOD; sent += WAVE) {
        sendRaw(
          ext,
          Array.from({ length: WAVE }, () => opening('tcp', absent, n1.ip[4], web.nodePort)),
        );
        assert.ok(tableOf(n1).halfOpen <= MAX_FLOWS / 2 + 1);
        await checkAll();
      }
      assert.ok(dropsOf(n1, 'half_open_limit') >= FLOOD / 2);
      assert.equal(dropsOf(n1, 'table_full'), 0);
    });
  });

  test('short flows fill the table, and are refused until there is room', async () => {
    const { n2, c2 } = lab;
    await survives(n2, c2, async (checkAll) => {
      for (let sent = 0; sent < FLOOD; sent += WAVE) {
        await c2.reach(web.clusterIP[4], 80, { count: WAVE, timeout: 150 });
        assert.ok(tableOf(n2).flows <= MAX_FLOWS + 1);
        await checkAll();
      }
      assert.ok((await n2.metric('veer_drops_total', { reason: 'table_full' })) >= MAX_FLOWS);
    });
  });

  test('a connection that was idle past the timeout is reset at once, and the default is a day', async () => {
    const { n3, ext } = lab;
    const remote = await lab.service('remote', { type: 'LoadBalancer', endpoints: [lab.b1] });
    await lab.routeTo(n3, remote.loadBalancerIP);
    await lab.settled({ nodes: [n3] });
    const pod = await lab.addPod('c3', n3, { serve: false });
    const paths = lab.families.flatMap((family) => [
      [pod, remote.clusterIP[family], 80],
      [n3, remote.clusterIP[family], 80],
      [ext, n3.ip[family], remote.nodePort],
      [ext, remote.loadBalancerIP[family], 80],
    ]);
    const idle = await Promise.all(paths.map(([host, ...to]) => host.connect(...to, PATIENT)));
    assert.deepEqual(new Set(idle.map(({ first }) => outcomeOf(first))), new Set(['b1']));
    await until('the flows to expire', () => tableOf(n3).entries === 0, { timeout: 60_000 });
    assert.deepEqual(
      await Promise.all(idle.map((connection) => connection.check())),
      idle.map(() => 'reset'),
    );

    await n3.restartProxy({ flags: [] });
    assert.equal(
      withMaps(n3, (map) => readConfig(map('config')).tcpIdleSeconds),
      24 * 3600,
    );
  });
});
