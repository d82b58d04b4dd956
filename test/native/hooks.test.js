// The addon's calls that attach a program: tcx, XDP, cgroup and clsact.
import { freshPin, loadProbe, native, owned } from '../support/native/probe.js';
import assert from 'node:assert/strict';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { statSync, unlinkSync } from 'node:fs';
import { test } from 'node:test';
import { exec } from '../lab/process.js';
import { CGROUP } from '../lab/sandbox.js';
import { until } from '../lab/wait.js';

const LOOPBACK = 1;
let devices = 100;

async function newVeth() {
  const ifindex = devices++;
  await exec([
    'ip',
    'link',
    'add',
    `v${ifindex}`,
    'index',
    ifindex,
    'type',
    'veth',
    'peer',
    'index',
    ifindex + 100,
  ]);
  return { ifindex, remove: () => exec(['ip', 'link', 'delete', `v${ifindex}`]) };
}

async function sendOneDatagram() {
  const socket = createSocket('udp4').bind(0, '127.0.0.1');
  try {
    await once(socket, 'listening');
    socket.connect(socket.address().port, '127.0.0.1');
    await once(socket, 'connect');
    socket.send('x');
    await once(socket, 'message');
  } finally {
    socket.close();
  }
}

test('a pinned tcx link runs with no handle, swaps its program and detaches', async (t) => {
  const probe = await loadProbe(t);
  const pin = freshPin();
  const first = native.attachTcx(probe.program('count_one'), LOOPBACK, 'egress');
  first.pin(pin);
  first.close();
  await sendOneDatagram();
  assert.equal(probe.runs(), 1);

  const link = owned(t, native.openPinnedLink(pin));
  const next = probe.program('count_thousand');
  link.update(next);
  await sendOneDatagram();
  assert.equal(probe.runs(), 1001);
  const { type, programId, ifindex } = link.info();
  assert.deepEqual([type, programId, ifindex], ['tcx', next.info().id, LOOPBACK]);

  link.detach();
  await sendOneDatagram();
  assert.deepEqual([probe.runs(), link.info().ifindex], [1001, 0]);
  assert.throws(() => link.update(next), { code: 'ENOLINK' });
  unlinkSync(pin);
});

test('a tcx link goes last unless it asks to be first, and ends with its device', async (t) => {
  const probe = await loadProbe(t);
  const { ifindex, remove } = await newVeth();
  const [a, b, c] = ['count_one', 'count_thousand', 'grow_and_mark'].map(probe.program);
  const link = owned(t, native.attachTcx(a, ifindex, 'ingress'));
  owned(t, native.attachTcx(b, ifindex, 'ingress', { first: true }));
  owned(t, native.attachTcx(c, ifindex, 'ingress'));
  assert.deepEqual(
    native.queryTcx(ifindex, 'ingress'),
    [b, a, c].map((program) => program.info().id),
  );
  assert.deepEqual(native.queryTcx(ifindex, 'egress'), []);
  assert.throws(() => native.attachTcx(a, ifindex, 'sideways'), RangeError);

  await remove();
  assert.equal(link.info().ifindex, 0);
  assert.throws(() => native.attachTcx(a, ifindex, 'ingress'), { code: 'ENODEV' });
  assert.throws(() => native.queryTcx(ifindex, 'ingress'), { code: 'ENODEV' });
});

for (const [mode, shown] of [
  ['native', / xdp /],
  ['generic', / xdpgeneric /],
]) {
  test(`XDP attaches in ${mode} mode`, async (t) => {
    const program = (await loadProbe(t)).program('xdp_pass');
    const { ifindex } = await newVeth();
    const link = owned(t, native.attachXdp(program, ifindex, mode));
    assert.deepEqual([link.info().type, link.info().ifindex], ['xdp', ifindex]);
    assert.match((await exec(['ip', 'link', 'show', `v${ifindex}`])).stdout, shown);
    assert.throws(() => native.attachXdp(program, ifindex, mode), { code: 'EBUSY' });
  });
}

test('a cgroup link governs sockets until it is closed', async (t) => {
  const program = (await loadProbe(t)).program('refuse_connect');
  const link = owned(t, native.attachCgroup(program, CGROUP, 'cgroup_inet4_connect'));
  assert.deepEqual(
    [link.info().type, link.info().cgroupId],
    ['cgroup', statSync(CGROUP, { bigint: true }).ino],
  );
  await assert.rejects(sendOneDatagram(), { code: 'EPERM' });
  link.close();
  await until('connect to work again', () => sendOneDatagram().then(() => true));
  assert.throws(() => native.attachCgroup(program, `${CGROUP}/absent`, 'cgroup_inet4_connect'), {
    code: 'ENOENT',
  });
  assert.throws(() => native.attachCgroup(program, CGROUP, 'connect'), RangeError);
});

test('a clsact filter is attached, replaced and detached beside another', async (t) => {
  const probe = await loadProbe(t);
  const [one, thousand] = ['count_one', 'count_thousand'].map(probe.program);
  const filter = { ifindex: LOOPBACK, direction: 'ingress', handle: 7, priority: 1 };
  const otherFilter = { ...filter, handle: 8 };
  assert.deepEqual([native.queryFilter(filter), native.detachFilter(filter)], [undefined, false]);
  assert.deepEqual([native.ensureClsact(LOOPBACK), native.ensureClsact(LOOPBACK)], [true, false]);

  native.attachFilter(one, filter);
  native.attachFilter(one, otherFilter);
  assert.throws(() => native.attachFilter(thousand, filter), { code: 'EEXIST' });
  native.attachFilter(thousand, filter, { replace: true });
  assert.equal(native.queryFilter(filter), thousand.info().id);
  await sendOneDatagram();
  assert.equal(probe.runs(), 1001);

  assert.throws(() => native.detachFilter({ ...filter, priority: 0 }), RangeError);
  assert.deepEqual([native.detachFilter(filter), native.detachFilter(filter)], [true, false]);
  assert.equal(native.queryFilter(otherFilter), one.info().id);
  assert.ok(native.detachFilter(otherFilter));
  assert.throws(() => native.queryFilter({ ...filter, ifindex: 9999 }), { code: 'ENODEV' });
});
