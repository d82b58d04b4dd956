// The agent with no more capabilities than the chart grants. It runs in a guest; see oldest.test.js.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { AFTER_LOADING, privilegesOfThreads } from '../lab/capabilities.js';
import { outcomeOf } from '../lab/client.js';
import { assertPaths } from '../lab/paths.js';
import { exec } from '../lab/process.js';
import { untrackedFlows, OUTLAST_MS } from '../lab/shortcuts.js';
import { releasedVeer } from '../lab/tools.js';
import { until } from '../lab/wait.js';
import { assertNothingInvalid, denyByDefault } from '../support/firewall/strict.js';
import { buildStar, CONFINED, pathsTo, PROTOCOLS, TIMEOUT, WITHOUT_SYS_ADMIN } from '../support/vm/star.js';

/** The loaded netfilter modules. Each is listed before the modules that it depends on. */
const netfilterModules = () =>
  readFileSync('/proc/modules', 'utf8').match(/^(nf|x_tables|ip6?_?table)\w*/gm) ?? [];

/** A connection begins under a cached verdict, and goes on although conntrack picks up none by itself. */
async function assertHandOver({ node, client, pod }) {
  await denyByDefault(node);
  const connect = () => client.connect(pod.service.clusterIP[4], 80, { timeout: TIMEOUT });
  // An emulated CPU is too slow to open the second connection after the first has answered. Opening both at once
  // works, because the first handshake is over when its system call returns.
  const connections = await until(
    'an untracked connection',
    async () => {
      const before = untrackedFlows(node);
      const pair = await Promise.all([connect(), connect()]);
      if (untrackedFlows(node) > before) return pair;
      for (const connection of pair) await connection.close({ reset: true });
    },
    { timeout: 3 * TIMEOUT, interval: 1 },
  );
  await sleep(OUTLAST_MS);
  for (const connection of connections)
    assert.equal(outcomeOf(await connection.check({ size: 5000 })), pod.name);
  assert.ok((await node.metric('veer_events_total', { event: 'flow_tracked' })) > 0);
  await assertNothingInvalid(node);
}

test('a confined agent takes over from the first release, and serves a pod, the node and outside', async (t) => {
  const star = await buildStar(['veth']);
  t.after(star.close);
  const {
    node,
    client,
    pod,
    machines: [outside],
  } = star;
  await star.startVeer({ wrapper: WITHOUT_SYS_ADMIN, command: releasedVeer('0a21970') });
  const paths = [
    pathsTo(pod, client),
    pathsTo(outside, client),
    pathsTo(pod, node),
    pathsTo(pod, outside, node.ip),
  ];
  const held = await Promise.all(
    paths.flat().map(({ from, to, port }) => from.connect(Object.values(to)[0], port, { timeout: TIMEOUT })),
  );
  // The first release loads nf_tables when it looks for kube-proxy's rules.
  await node.proxy.stop();
  for (const name of netfilterModules()) await exec(['rmmod', name]);
  assert.deepEqual(netfilterModules(), []);

  await star.startVeer({ wrapper: CONFINED });
  assert.equal(await node.metric('veer_conntrack_lookups'), 1, node.proxy.logs);
  for (const name of ['nf_conntrack', 'nf_conntrack_netlink', 'nf_nat'])
    assert.ok(netfilterModules().includes(name), name);
  assert.equal((await node.exec(['nft', 'list', 'ruleset'])).stdout, '');
  assert.deepEqual(privilegesOfThreads(node.proxy.pid), AFTER_LOADING);
  assert.deepEqual(
    await Promise.all(held.map(async (connection) => outcomeOf(await connection.check()))),
    paths.flat().map(({ reaches }) => reaches.name),
  );
  await assertPaths(paths.flat(), { protocols: PROTOCOLS });
  assert.equal(await node.metric('veer_hooked_devices'), 4);
  for (const connection of held) await connection.close({ reset: true });
  await assertHandOver(star);
});
