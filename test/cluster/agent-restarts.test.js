// The agent is killed, resized and removed from the node, under traffic. The tests build on each other.
import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { askAgent } from '../../dist/control/socket.js';
import { readConfig, updateConfig } from '../../dist/dataplane/config-map.js';
import { addon } from '../../dist/native/addon.js';
import { outcomeOf } from '../lab/index.js';
import { startLabWithOneAgent } from '../support/agent/one-agent.js';
import {
  pinsOf,
  countsAfterSync,
  tableCounts,
  untilFreed,
  withFlowTable,
  withMaps,
} from '../support/agent/pins.js';
import { PATIENT, startTraffic } from '../support/agent/traffic.js';
import { killAtEachWrite } from '../support/agent/kills.js';
import { assertProbeDropped, lostAtGateway } from '../support/agent/dropped.js';
import { droppedByVeer } from '../lab/drops.js';

const SIZES = ['--max-flows=50000', '--max-frontends=1000', '--max-backends=1000', '--max-affinity=1000'];

let lab;
let n1;
let web;

before(async () => {
  lab = await startLabWithOneAgent();
  ({ n1 } = lab);
  web = await lab.service('web', { type: 'NodePort', endpoints: [lab.a1, lab.b1, lab.b2] });
});
after(() => lab?.close());

async function underTraffic(action) {
  const traffic = await startTraffic(lab, web);
  try {
    await action(traffic);
    await traffic.assertUnharmed();
  } finally {
    await traffic.stop();
  }
}

/** The ids of the tcx programs on n1's devices, by device and direction. */
async function hooks() {
  const links = await n1.links();
  const query = ({ ifindex, ifname }) =>
    ['ingress', 'egress'].map((side) => [`${ifname} ${side}`, addon().queryTcx(ifindex, side)]);
  return Object.fromEntries(n1.within(() => links.flatMap(query)));
}

async function assertHookedOnce() {
  const all = await hooks();
  for (const device of [n1.uplink, lab.c1.veth]) assert.equal(all[`${device} ingress`].length, 1);
  assert.deepEqual(
    Object.values(all).filter((ids) => ids.length > 1),
    [],
  );
}

const flowTableId = () => withFlowTable(n1, (table) => table.info().id);
const idsOf = (...names) => withMaps(n1, (map) => names.map((name) => map(name).info().id));

test('a first start can be killed at any write, and harms no other traffic', async (t) => {
  const direct = await lab.c1.load(lab.b1.ip[4], 8080, { held: 2, interval: 50, ...PATIENT });
  t.after(() => direct.stop());
  const decisive = [/pin config/, /updateBatch backends/, /update config/, /attachTcx/, /pin links/];
  const writes = await killAtEachWrite(n1, 'first-start', {
    decisive,
    afterDeath() {
      const isHooked = pinsOf(n1, 'links').length > 0;
      if (isHooked)
        assert.notEqual(
          withMaps(n1, (map) => readConfig(map('config')).epoch),
          0,
        );
    },
  });
  t.diagnostic(`killed ${writes.split('\n').length - 1} times`);
  for (const step of decisive) assert.match(writes, step);
  assert.deepEqual((await direct.stop()).failures, {});
  await assertHookedOnce();
  await underTraffic(() => lab.settled());
});

test('an upgrade to other sizes can be killed at any write, and keeps flows and affinity', async (t) => {
  const backends = [lab.a1, lab.a2, lab.b1, lab.b2, lab.c2];
  const sticky = await lab.service('sticky', { sessionAffinity: 'ClientIP', endpoints: backends });
  const doomed = await lab.service('doomed', { endpoints: [lab.b1] });
  await lab.settled();
  const stuckTo = () =>
    Promise.all(
      [lab.c1, n1].flatMap((host) => [4, 6].map((family) => host.reach(sticky.clusterIP[family], 80))),
    );
  const [firstStuck, firstHooks, firstPins] = [await stuckTo(), await hooks(), pinsOf(n1, 'maps')];

  const firstFlowTable = flowTableId();
  const isShrunk = () =>
    withMaps(n1, (map) => ['backends', 'affinities'].every((name) => map(name).info().maxEntries === 1000));

  await underTraffic(async (traffic) => {
    await n1.proxy.kill();
    await Promise.all([web.setEndpoints([lab.a1, lab.a2, lab.b1, lab.b2]), doomed.delete()]);
    await lab.addPod('early', n1, { serve: false });
    const decisive = [
      /pin flow_table_1/,
      /pin next/,
      /setInnerMap/,
      /rename/,
      /update flow_config/,
      /delete previous_flow/,
      /update link/,
      /attachTcx/,
      /testRun move_flows/,
      /deleteBatch backends/,
    ];
    const writes = await killAtEachWrite(n1, 'upgrade', {
      decisive,
      flags: SIZES,
      afterDeath: () => traffic.advance(1),
      isDone: () => !pinsOf(n1, 'maps').some((pin) => /^flow_table_0|next/.test(pin)) && isShrunk(),
    });
    t.diagnostic(`killed ${writes.split('\n').length - 1} times`);
    for (const step of decisive) assert.match(writes, step);
  });

  assert.deepEqual(await stuckTo(), firstStuck);
  assert.deepEqual(
    pinsOf(n1, 'maps'),
    firstPins.map((pin) => pin.replace('flow_table_0', 'flow_table_1')),
  );
  await untilFreed([firstFlowTable]);
  const sizes = withMaps(n1, (map) =>
    ['flow_table_1', 'backends', 'affinities'].map((name) => map(name).info().maxEntries),
  );
  assert.deepEqual(sizes, [50_000 / 16, 1000, 1000]);
  await assertHookedOnce();
  const oldPrograms = Object.values(firstHooks).flat();
  assert.deepEqual(
    Object.values(await hooks())
      .flat()
      .filter((id) => oldPrograms.includes(id)),
    [],
  );

  assert.deepEqual(await lab.early.reach(web.clusterIP[4], 80, { count: 80 }), ['a1', 'a2', 'b1', 'b2']);
  await assertProbeDropped(droppedByVeer(n1, 'unallocated_address'), lab.c1, doomed.clusterIP[4], 80);
  for (const [table, count] of Object.entries(await countsAfterSync(n1))) {
    assert.equal(await n1.metric('veer_table_entries', { table }), count, table);
  }
});

test('a second agent and a cleanup refuse to run beside the first', () =>
  underTraffic(async () => {
    const second = n1.veer(['run', `--kubeconfig=${lab.kubeconfig}`], { check: false });
    const [run, cleanup] = await Promise.all([second, n1.veer(['cleanup'], { check: false })]);
    assert.deepEqual([run.code, cleanup.code], [1, 1]);
    assert.match(run.stderr, /^veer: another veer is running on .*another --pin-dir\n$/m);
    assert.match(cleanup.stderr, /^veer: another veer is running on .*stop the agent first\n$/);
    assert.equal((await n1.health()).status, 200);
  }));

test('only root can read the status', async () => {
  const status = await n1.within(() => askAgent(n1.pinDir, { command: 'status' }));
  assert.deepEqual([status.nodeName, status.unready, status.limits.maxFlows], ['n1', [], 50_000]);
  assert.ok(status.backlogSeconds >= 0);
  assert.ok(status.devices.some(({ name, tc }) => name === n1.uplink && tc === 'tcx'));
  await assert.rejects(
    n1.within(() => askAgent(n1.pinDir, { command: 'toString' })),
    /no such command/,
  );
  await assert.rejects(
    n1.within(() => askAgent(n1.pinDir, { command: 'drain' })),
    /write access to the pin directory/,
  );
  assert.equal(await askAgent(n1.pinDir, { command: 'status' }), undefined, 'from another namespace');

  // The kernel records the peer's user at connect(), which askAgent calls before its first await.
  const asNobody = n1.within(() => {
    const { connectAbstract } = addon();
    addon().connectAbstract = (name) => {
      process.seteuid(65534);
      try {
        return connectAbstract(name);
      } finally {
        process.seteuid(0);
        addon().connectAbstract = connectAbstract;
      }
    };
    return askAgent(n1.pinDir, { command: 'status' });
  });
  await assert.rejects(asNobody, /cannot ask the agent/);
});

test('without an agent, or with one that has no API server, old and new pods are served', () =>
  underTraffic(async (traffic) => {
    const [counts, attached] = [await countsAfterSync(n1), await hooks()];
    assert.deepEqual(await n1.proxy.stop(), { code: 0, signal: null });
    assert.deepEqual(await hooks(), attached);
    const orphan = await lab.addPod('orphan', n1, { serve: false });
    for (const protocol of ['tcp', 'udp']) {
      for (const family of [4, 6]) {
        assert.match(outcomeOf(await orphan.probe(web.clusterIP[family], 80, { protocol })), /^[ab]\d$/);
      }
    }

    const kubeconfig = lab.controlPlane.kubeconfig({ server: 'https://127.0.0.1:1' });
    await n1.startVeer({ flags: SIZES, kubeconfig, ready: false });
    await n1.proxy.until(
      'the new pod to be hooked',
      async () => (await hooks())[`${orphan.veth} ingress`].length,
    );
    await traffic.advance();
    assert.equal((await n1.health()).status, 503);
    assert.ok((await n1.metric('veer_api_staleness_seconds', { resource: 'services' })) > 0);
    assert.deepEqual(tableCounts(n1), counts);
  }));

test('the state of a newer version is refused and left untouched', () =>
  underTraffic(async () => {
    await n1.proxy.stop();
    const state = async () => [await hooks(), pinsOf(n1, 'maps'), pinsOf(n1, 'links')];
    const config = addon().openPinnedMap(join(n1.pinDir, 'maps/config'));
    const [stored, before] = [readConfig(config), await state()];
    updateConfig(config, { layoutVersion: 99 });
    const agent = await n1.startVeer({ ready: false });
    assert.equal((await agent.exited).code, 1);
    assert.match(agent.logs, /^veer: .* layout 99 from a newer veer/m);
    assert.deepEqual([readConfig(config), await state()], [{ ...stored, layoutVersion: 99 }, before]);
    updateConfig(config, stored);
    config.close();
  }));

test('cleanup leaves nothing of veer, spares the rest, and can be repeated', async () => {
  const foreign = addon().createMap({
    name: 'theirs',
    type: 'array',
    keySize: 4,
    valueSize: 4,
    maxEntries: 1,
    flags: 0,
  });
  foreign.pin(join(n1.pinDir, 'maps/theirs'));
  foreign.close();
  const maps = [...idsOf('config', 'backends'), flowTableId()];
  await n1.veer(['cleanup']);
  await untilFreed(maps);
  assert.deepEqual(Object.values(await hooks()).flat(), []);
  assert.deepEqual([pinsOf(n1, ''), pinsOf(n1, 'maps')], [['maps'], ['theirs']]);
  await assertProbeDropped(await lostAtGateway(lab), n1, web.clusterIP[4], 80);

  await n1.exec(['rm', join(n1.pinDir, 'maps/theirs')]);
  await n1.veer(['cleanup']);
  assert.equal(existsSync(n1.pinDir), false);
  await Promise.all([n1.veer(['cleanup']), n1.veer(['drain'])]);
  assert.equal(existsSync(n1.pinDir), false);
});
