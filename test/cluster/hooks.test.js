// The agent's hooks under traffic: beside other programs, removed by others, and moved between tcx and clsact.
import assert from 'node:assert/strict';
import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { addon } from '../../dist/native/addon.js';
import { withPrefix } from '../lab/addresses.js';
import { startLab } from '../lab/index.js';
import { assertPaths } from '../lab/paths.js';
import { cable } from '../lab/topology.js';
import { until } from '../lab/wait.js';
import { loadForeignPrograms } from '../support/foreign-program.js';

let lab, n1, web, shop, earlier, later;

const indexOf = async (name) => (await n1.links()).find(({ ifname }) => ifname === name).ifindex;
const repairs = (kind) => n1.metric('veer_repairs_total', { kind });
const startVeer = (mode) => lab.useProxy('veer', { nodes: [n1], flags: [`--tc-attach=${mode}`] });
const reachesWeb = (from) => assertPaths([{ from, to: web.clusterIP, port: 80, reaches: lab.b1 }]);

/** Asserts that no connection from a pod, the node or outside fails while `action` runs. */
async function underTraffic(action) {
  const loads = await Promise.all([
    lab.c1.load(web.clusterIP[4], 80),
    n1.load(web.clusterIP[6], 80, { protocol: 'udp' }),
    // Node.js accepts one connection per turn of the event loop, so on a busy machine two loads would overrun
    // one backend.
    lab.ext.load(n1.ip[4], shop.nodePort),
  ]);
  try {
    await action();
    await Promise.all(loads.map((load) => load.advance(5)));
  } finally {
    await Promise.all(loads.map((load) => load.stop()));
  }
  assert.deepEqual(
    loads.map(({ report }) => report.failures),
    [{}, {}, {}],
  );
}

async function assertOtherProgramsSee(from) {
  const counts = [earlier, later].map((program) => program.seen());
  await reachesWeb(from);
  assert.deepEqual(
    [earlier, later].map((program, index) => program.seen() > counts[index]),
    [true, true],
  );
}

before(async () => {
  [lab, earlier, later] = await Promise.all([
    startLab({ proxy: 'none' }),
    loadForeignPrograms(),
    loadForeignPrograms(),
  ]);
  ({ n1 } = lab);
  web = await lab.service('web', { type: 'NodePort', endpoints: [lab.b1] });
  shop = await lab.service('shop', { type: 'NodePort', endpoints: [lab.b2] });
  // The kernel stops a device for a moment when it gets a qdisc, which would cost a datagram.
  await n1.exec(['tc', 'qdisc', 'add', 'dev', n1.uplink, 'clsact']);
});
after(() => lab.close());

test('programs attached before and after veer still see packets', async () => {
  const ifindex = await indexOf(lab.a1.veth);
  n1.within(() => {
    addon().ensureClsact(ifindex);
    addon().attachFilter(earlier.program('ingress'), {
      ifindex,
      direction: 'ingress',
      priority: 1,
      handle: 1,
    });
  });
  await startVeer('tcx');
  const link = n1.within(() => addon().attachTcx(later.program('ingress'), ifindex, 'ingress'));
  link.pin(join(n1.pinDir, '../other-tool'));
  link.close();
  await assertOtherProgramsSee(lab.a1);
});

const REMOVALS = {
  tcx: async () => rmSync(join(n1.pinDir, `links/tc-${await indexOf(lab.a2.veth)}-ingress`)),
  clsact: () => n1.exec(['tc', 'filter', 'delete', 'dev', lab.a2.veth, 'ingress']),
};

for (const [mode, other] of [
  ['tcx', 'clsact'],
  ['clsact', 'tcx'],
]) {
  describe(mode, () => {
    test("a pod's removed hook comes back", () =>
      underTraffic(async () => {
        await REMOVALS[mode]();
        await until('the repair', async () => (await repairs('hook')) === 1);
        await reachesWeb(lab.a2);
        await assertOtherProgramsSee(lab.a1);
      }));

    test('no connection fails while the hooks get back in front of a program', async () => {
      const intruder = await loadForeignPrograms();
      const removals = [];
      const firstOn = async (device, ifindex, direction) => {
        if (mode === 'tcx') return n1.within(() => addon().queryTcx(ifindex, direction))[0];
        const { stdout } = await n1.exec(['tc', 'filter', 'show', 'dev', device, direction]);
        return Number(/ id (\d+)/.exec(stdout)[1]);
      };
      const intrude = (ifindex, direction) => {
        const program = intruder.program(direction);
        const slot = { ifindex, direction, priority: 1, handle: 1 };
        const link = mode === 'tcx' && addon().attachTcx(program, ifindex, direction, { first: true });
        if (!link) addon().attachFilter(program, slot);
        removals.push(() => (link ? link.close() : addon().detachFilter(slot)));
      };
      await underTraffic(async () => {
        for (const device of [n1.uplink, lab.c1.veth]) {
          const ifindex = await indexOf(device);
          for (const direction of ['ingress', 'egress']) {
            const hook = await firstOn(device, ifindex, direction);
            n1.within(() => intrude(ifindex, direction));
            await until(
              'the hook to be first',
              async () => (await firstOn(device, ifindex, direction)) === hook,
            );
          }
        }
      }).finally(() => n1.within(() => removals.forEach((remove) => remove())));
      assert.ok(intruder.seen() > 0);
    });

    test('an uplink that is made again is hooked again', async () => {
      const host = await lab.addHost(`beside-${mode}`);
      const [near, far] = ['172.30.0.1', '172.30.0.2'];
      for (let round = 0; round < 2; round++) {
        await n1.configure(
          cable('eth9', 'eth0', host),
          `address add ${withPrefix(near)} dev eth9`,
          'link set eth9 up',
        );
        await host.configure(`address add ${withPrefix(far)} dev eth0`, 'link set eth0 up');
        await until('the node port', async () => (await host.probe(near, web.nodePort)).backend === 'b1');
        await until('the count', async () => (await repairs('device')) === round);
        await n1.configure('link delete eth9');
      }
    });

    test('a pod that came during a netlink overflow is hooked', () =>
      underTraffic(async () => {
        const hooked = () => n1.metric('veer_hooked_devices', { kind: 'pod' });
        const podsBefore = await hooked();
        const pod = await n1.proxy.whilePaused(async () => {
          await n1.configure(Array.from({ length: 5000 }, (_, n) => `link set lo mtu ${65535 + (n % 2)}`));
          return lab.addPod(`late-${mode}`, n1);
        });
        await until('the hook', async () => (await hooked()) === podsBefore + 1);
        assert.ok((await repairs('netlink')) >= 1);
        await reachesWeb(pod);
      }));

    test(`no connection fails during the move to ${other}`, () => underTraffic(() => startVeer(other)));
  });
}

test('hooks of the other mode do nothing while a device has both', async () => {
  const ifindex = await indexOf(n1.uplink);
  const former = [];
  for (const direction of ['ingress', 'egress']) {
    const [id] = n1.within(() => addon().queryTcx(ifindex, direction));
    const path = join(n1.pinDir, `../former-${direction}`);
    await n1.exec(['bpftool', 'prog', 'pin', 'id', id, path]);
    former.push([addon().openPinnedProgram(path), ifindex, direction]);
  }
  await startVeer('clsact');
  const links = n1.within(() => former.map((hook) => addon().attachTcx(...hook)));
  await assertPaths([{ from: lab.ext, to: n1.ip, port: web.nodePort, reaches: lab.b1 }]);
  for (const link of links) link.close();
});

test('cleanup removes only what veer added', async () => {
  await n1.removeProxy();
  const { stdout: qdiscs } = await n1.exec(['tc', 'qdisc']);
  assert.deepEqual(
    [...qdiscs.matchAll(/clsact \S+ dev (\w+)/g)].map(([, name]) => name),
    [n1.uplink, lab.a1.veth],
  );
  const { stdout: filters } = await n1.exec(['tc', 'filter', 'show', 'dev', lab.a1.veth, 'ingress']);
  assert.deepEqual(
    [...filters.matchAll(/ id (\d+)/g)].map(([, id]) => Number(id)),
    [earlier.id('ingress')],
  );
  const ifindex = await indexOf(lab.a1.veth);
  assert.deepEqual(
    n1.within(() => addon().queryTcx(ifindex, 'ingress')),
    [later.id('ingress')],
  );
  assert.equal(existsSync(join(n1.pinDir, 'links')), false);
});
