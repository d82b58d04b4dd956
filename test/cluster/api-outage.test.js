// The whole agent under traffic while its API servers fail.
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { startLab, until } from '../lab/index.js';
import { faults } from '../lab/relay.js';
import { openRelay } from '../support/agent/api.js';

test('no connection fails while the API server does', async (t) => {
  const lab = await startLab({ proxy: 'none', families: [4] });
  t.after(() => lab.close());
  const { n1, controlPlane } = lab;
  const relays = await Promise.all(
    [0, 1].map(() => openRelay(t, controlPlane, { address: lab.switch.ip[4] })),
  );
  const [first, second] = relays;
  const tokenFile = join(controlPlane.directory, 'token');
  writeFileSync(tokenFile, controlPlane.tokens.proxy);

  // Each load has its own backend, because on a busy machine one backend cannot accept for several.
  const pods = [lab.b1, lab.c2, lab.a1];
  const [forPod, forNode, forOutside] = await Promise.all(
    pods.map((pod) => lab.service(pod.name, { type: 'NodePort', endpoints: [pod] })),
  );
  const moving = await lab.service('moving', { endpoints: [lab.b1] });
  await lab.useProxy('veer', {
    nodes: [n1],
    kubeconfig: controlPlane.kubeconfig({ user: { tokenFile } }),
    flags: [`--api-servers=${relays.map(({ url }) => url)}`],
  });
  const loads = await Promise.all([
    lab.c1.load(forPod.clusterIP[4], 80),
    n1.load(forNode.clusterIP[4], 80),
    lab.ext.load(n1.ip[4], forOutside.object.spec.ports[0].nodePort),
  ]);

  const staleness = () => n1.metric('veer_api_staleness_seconds', { resource: 'endpointslices' });
  const backend = async () => (await lab.c1.probe(moving.clusterIP[4], 80)).backend;
  async function catchesUpWith(pod) {
    await until(`${pod.name} to answer`, async () => (await backend()) === pod.name);
    await until('a current watch', async () => (await staleness()) === 0);
    await Promise.all(loads.map((load) => load.advance(10)));
  }

  await t.test('it fails over to the next server', async () => {
    assert.equal(second.requests.length, 0);
    first.stop();
    await moving.setEndpoints([lab.b2]);
    await catchesUpWith(lab.b2);
  });

  await t.test('it takes up a rotated token after a 401', async () => {
    second.inject(faults.status(401), { when: ({ token }) => token === controlPlane.tokens.proxy });
    second.disconnect();
    await until('a 401', () => n1.metric('rest_client_requests_total', { code: '401' }));
    await moving.setEndpoints([lab.a1]);
    writeFileSync(tokenFile, controlPlane.tokens.rotated);
    await catchesUpWith(lab.a1);
  });

  await t.test('it shows staleness while every server is down, and keeps the last state', async () => {
    second.stop();
    await moving.setEndpoints([lab.a2]);
    await until('staleness', async () => (await staleness()) > 1);
    assert.equal(await backend(), 'a1');
    assert.equal((await n1.health()).status, 200);
  });

  await t.test('it starts while every server is down, and catches up when one is back', async () => {
    await n1.restartProxy({ ready: false });
    await n1.proxy.logged(/the watch failed/);
    await until('staleness', async () => (await staleness()) > 1);
    assert.equal(await backend(), 'a1');
    await first.start();
    await catchesUpWith(lab.a2);
    await n1.ready();
  });

  const reports = await Promise.all(loads.map((load) => load.stop()));
  const outcomes = reports.map(({ failures, backends }) => [failures, Object.keys(backends)]);
  assert.deepEqual(
    outcomes,
    pods.map(({ name }) => [{}, [name]]),
  );
});
