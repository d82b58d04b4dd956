// Other tools' tc programs and qdiscs on the devices that veer hooks. What a user sees is the same under kube-proxy.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { addon } from '../../dist/native/addon.js';
import { assertPaths, BACKEND_PORT, startLab, until } from '../lab/index.js';
import { loadForeignPrograms } from '../support/foreign-program.js';

const PROXIES = {
  'kube-proxy': ['nftables', {}],
  tcx: ['veer', { flags: ['--tc-attach=tcx'] }],
  clsact: ['veer', { flags: ['--tc-attach=clsact'] }],
};
/** A port that the policy does not open. */
const CLOSED_PORT = 8099;

let lab, n1, near, far, closed, running;

async function start(name) {
  const [kind, options] = PROXIES[name];
  if (!n1.proxy || running !== name) await lab.useProxy(kind, { nodes: [n1], ...options });
  running = name;
}

const indexOf = async (name) => (await n1.links()).find(({ ifname }) => ifname === name).ifindex;
const tc = (command) => n1.exec(['tc', ...command.split(' ')]);
const eventually = (paths) =>
  until('the paths', () => assertPaths(paths.map((path) => ({ timeout: 500, ...path }))));

/** Attaches the policy in front of whatever is there, and returns what removes it. */
async function guard(policy, device, method) {
  const ifindex = await indexOf(device);
  // What a pod sends comes in by its veth, and what the node sends goes out by the uplink.
  const [sent, received] = device === n1.uplink ? ['egress', 'ingress'] : ['ingress', 'egress'];
  const attach = ([name, direction]) => {
    if (method === 'tcx') {
      const link = addon().attachTcx(policy.program(name), ifindex, direction, { first: true });
      return () => link.close();
    }
    const slot = { ifindex, direction, priority: 1, handle: 1 };
    addon().ensureClsact(ifindex);
    addon().attachFilter(policy.program(name), slot);
    return () => addon().detachFilter(slot);
  };
  const removals = n1.within(() => [attach(['policy_sent', sent]), attach(['policy_received', received])]);
  return () => n1.within(() => removals.forEach((remove) => remove()));
}

before(async () => {
  lab = await startLab({ proxy: 'none' });
  ({ n1 } = lab);
  await lab.a1.serve(CLOSED_PORT);
  [near, far, closed] = await Promise.all([
    lab.service('near', { type: 'NodePort', endpoints: [lab.a1] }),
    lab.service('far', { type: 'NodePort', endpoints: [lab.b1] }),
    lab.service('closed', {
      endpoints: [lab.a1],
      ports: ['TCP', 'UDP'].map((protocol) => ({ port: 80, targetPort: CLOSED_PORT, protocol })),
    }),
  ]);
});
after(() => lab.close());

describe('a stateful filter that ends the chain, on the uplink and on pods', () => {
  for (const [proxy, method, order] of [
    ['kube-proxy', 'classic', 'after'],
    ['tcx', 'classic', 'before'],
    ['tcx', 'tcx', 'before'],
    ['tcx', 'tcx', 'after'],
    ['clsact', 'classic', 'before'],
    ['clsact', 'classic', 'after'],
  ]) {
    test(`${method}, attached ${order} ${proxy}`, async (t) => {
      const { a1, b1, c1, ext } = lab;
      if (order === 'before') await n1.removeProxy();
      else await start(proxy);
      const policies = [];
      for (const device of [n1.uplink, c1.veth, a1.veth]) {
        const policy = await loadForeignPrograms();
        t.after(await guard(policy, device, method));
        t.after(policy.close);
        policies.push(policy);
      }
      if (order === 'before') await start(proxy);
      const paths = [
        ...[c1, n1].flatMap((from) => [
          { from, to: near.clusterIP, port: 80, reaches: a1 },
          { from, to: far.clusterIP, port: 80, reaches: b1 },
        ]),
        { from: a1, to: near.clusterIP, port: 80, reaches: a1 },
        { from: ext, to: n1.ip, port: near.nodePort, reaches: a1 },
        { from: ext, to: n1.ip, port: far.nodePort, reaches: b1 },
      ];
      await eventually(paths);
      const counts = policies.map((policy) => policy.seen());
      await assertPaths([
        ...paths,
        ...[c1, n1].map((from) => ({ from, to: closed.clusterIP, port: 80, reaches: 'dropped' })),
      ]);
      assert.deepEqual(
        policies.map((policy, index) => policy.seen() > counts[index]),
        [true, true, true],
      );
    });
  }
});

describe('the bandwidth plugin', () => {
  const SIZE = 100_000;
  const LIMITS = {
    type: 'bandwidth',
    egressRate: 1e9,
    egressBurst: 1e7,
    ingressRate: 1e9,
    ingressBurst: 1e7,
  };
  /** The bytes that have passed the limits on what the pod sends and on what it receives. */
  const shapedBytes = async (pod) => {
    const limiters = JSON.parse((await tc('-s -j qdisc')).stdout).filter(({ kind }) => kind === 'tbf');
    return [(dev) => dev.startsWith('bwp'), (dev) => dev === pod.veth].map(
      (isWanted) => limiters.find(({ dev }) => isWanted(dev)).bytes,
    );
  };
  async function assertLimited(pod, path) {
    const first = await shapedBytes(pod);
    await assertPaths([{ ...path, size: SIZE }], { protocols: ['tcp'] });
    const passed = (await shapedBytes(pod)).map((bytes, index) => bytes - first[index] >= 2 * SIZE);
    assert.deepEqual(passed, [true, true], `from ${path.from.name}`);
  }

  test('under clsact, pods start, are limited, and reach and back Services', async (t) => {
    await start('clsact');
    const service = await lab.service('limited', { type: 'NodePort' });
    for (let round = 0; round < 5; round++) {
      const pod = await lab.addPod(`limited${round}`, n1, { plugins: [LIMITS] });
      t.after(() => pod.closed || pod.remove());
      await service.setEndpoints([pod]);
      await lab.settled();
      const paths = [
        { from: pod, to: far.clusterIP, port: 80, reaches: lab.b1, seenAs: pod.ip },
        { from: lab.c1, to: service.clusterIP, port: 80, reaches: pod, seenAs: lab.c1.ip },
        { from: n1, to: service.clusterIP, port: 80, reaches: pod },
        { from: lab.ext, to: n1.ip, port: service.nodePort, reaches: pod },
      ];
      await assertPaths([...paths, { from: pod, to: service.clusterIP, port: 80, reaches: pod }]);
      if (round === 4) {
        for (const path of paths) await assertLimited(pod, path);
        await n1.removeProxy();
        await assertLimited(pod, { from: pod, to: lab.b1.ip, port: BACKEND_PORT, reaches: lab.b1 });
      }
      await pod.remove();
    }
  });

  test('a new pod without a limit reaches Services while it waits for its hooks', async (t) => {
    await start('clsact');
    const pod = await lab.addPod('plain', n1);
    t.after(() => pod.remove());
    await assertPaths([
      { from: pod, to: far.clusterIP, port: 80, reaches: lab.b1, seenAs: pod.ip },
      { from: pod, to: near.clusterIP, port: 80, reaches: lab.a1, seenAs: pod.ip },
    ]);
    assert.doesNotMatch((await n1.veer(['doctor'], { check: false })).stdout, /no hook/);
    await near.setEndpoints([pod]);
    t.after(() => near.setEndpoints([lab.a1]));
    await lab.settled();
    await assertPaths([{ from: n1, to: near.clusterIP, port: 80, reaches: pod }]);
  });
});

test('a filter that veer cannot get in front of stays as it is, and doctor and an Event say so', async () => {
  await n1.removeProxy();
  const { veth } = lab.a2;
  await tc(`qdisc replace dev ${veth} clsact`);
  await tc(`filter add dev ${veth} ingress priority 1 u32 match u32 0 0 classid 1:1`);
  await start('clsact');
  const problem = new RegExp(`on the ingress of ${veth}, another tool's u32 filter holds priority 1`);
  assert.match((await n1.veer(['doctor'], { check: false })).stdout, problem);
  const event = await until('the Event', async () =>
    (await lab.api.list('v1', 'Event')).find(
      ({ reason, message }) => reason === 'HookConflict' && problem.test(message),
    ),
  );
  assert.deepEqual([event.involvedObject.kind, event.involvedObject.name], ['Node', 'n1']);
  assert.match((await tc(`filter show dev ${veth} ingress`)).stdout, /pref 1 u32/);

  await tc(`filter delete dev ${veth} ingress priority 1`);
  await until(
    'doctor to drop the finding',
    async () => !problem.test((await n1.veer(['doctor'], { check: false })).stdout),
  );
});
