import { ADDON_URL, native, owned, words } from '../support/native/probe.js';
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, openSync, readFileSync } from 'node:fs';
import { createServer, Socket } from 'node:net';
import { test } from 'node:test';
import { exec } from '../lab/process.js';
import { SCRATCH } from '../lab/sandbox.js';
import { until } from '../lab/wait.js';

const RTM_NEWLINK = 16;
const RTNLGRP_LINK = 1;
/** RTM_GETLINK for the device with index 1. */
const GET_LOOPBACK = words(32, 18 | (1 << 16), 1, 0, 0, 1, 0, 0);

function listen(t, options) {
  const heard = { datagrams: [], overflows: 0 };
  const socket = native.openNetlink({
    protocol: 0,
    onData: (datagram) => heard.datagrams.push(datagram),
    onOverflow: () => heard.overflows++,
    onError: assert.ifError,
    ...options,
  });
  return { socket: owned(t, socket), heard };
}

test('netlink answers a request with one whole datagram', async (t) => {
  const { socket, heard } = listen(t);
  socket.send(GET_LOOPBACK);
  const answer = await until('the answer', () => heard.datagrams[0]);
  assert.deepEqual([answer.readUInt32LE(0), answer.readUInt16LE(4)], [answer.length, RTM_NEWLINK]);
  assert.ok(answer.includes('lo\0'));
});

test('netlink reports an overflow and goes on delivering', async (t) => {
  const { heard } = listen(t, { groups: [RTNLGRP_LINK], receiveBufferBytes: 4096 });
  // Synchronous, so that nothing is read meanwhile.
  const changes = Array.from({ length: 50 }, (_, index) => `link set lo mtu ${2000 + index}\n`);
  execFileSync('ip', ['-batch', '-'], { input: changes.join('') });
  await until('the overflow', () => heard.overflows > 0);
  await exec(['ip', 'link', 'set', 'lo', 'alias', 'afterwards']);
  await until('a later event', () => heard.datagrams.some((datagram) => datagram.includes('afterwards')));
});

test('netlink refuses bad options', (t) => {
  assert.throws(() => listen(t, { protocol: 99 }), { code: 'EPROTONOSUPPORT' });
  assert.throws(() => listen(t, { groups: [0] }), { code: 'EINVAL' });
  assert.throws(() => listen(t, { groups: 1 }), TypeError);
  assert.throws(() => listen(t, { onError: undefined }), TypeError);
});

test('an abstract socket has an exact name, one listener and a known peer', async (t) => {
  assert.throws(() => native.connectAbstract('probe'), { code: 'ECONNREFUSED' });
  const server = owned(
    t,
    createServer((socket) => socket.end('hello')).listen({ fd: native.listenAbstract('probe') }),
  );
  assert.ok(server.listening);
  assert.match(readFileSync('/proc/net/unix', 'utf8'), / @probe$/m);
  assert.throws(() => native.listenAbstract('probe'), { code: 'EADDRINUSE' });
  assert.throws(() => native.listenAbstract('x'.repeat(108)), RangeError);

  const fd = native.connectAbstract('probe');
  assert.deepEqual(native.peerCredentials(fd), { uid: process.getuid() });
  assert.equal(String(await once(new Socket({ fd }), 'data')), 'hello');
});

test('a lock has one holder until its file is closed', () => {
  const [first, second] = [openSync(SCRATCH), openSync(SCRATCH)];
  assert.deepEqual([native.tryLock(first), native.tryLock(second)], [true, false]);
  closeSync(first);
  assert.ok(native.tryLock(second));
  closeSync(second);
  assert.throws(() => native.tryLock(second), { code: 'EBADF' });
});

test('each network namespace has its own cookie', async () => {
  const script = `import('${ADDON_URL}').then(({ addon }) => console.log(String(addon().netnsCookie())))`;
  const cookieUnder = async (...prefix) =>
    BigInt((await exec([...prefix, process.execPath, '--eval', script])).stdout);
  assert.equal(await cookieUnder(), native.netnsCookie());
  assert.notEqual(await cookieUnder('unshare', '--net'), native.netnsCookie());
});

test('the clock is CLOCK_MONOTONIC', () => {
  const [before, now, after] = [process.hrtime.bigint(), native.monotonicNs(), process.hrtime.bigint()];
  assert.ok(before <= now && now <= after);
});

test('the loader takes the build that VEER_ADDON names, or says how to get one', async () => {
  assert.ok(
    readFileSync('/proc/self/maps', 'utf8').includes(process.env.VEER_ADDON ?? 'out/release/veer.node'),
  );
  const script = `import('${ADDON_URL}').then(({ addon }) => addon()).catch((error) => console.log(String(error)))`;
  const { stdout } = await exec([process.execPath, '--eval', script], {
    env: { ...process.env, VEER_ADDON: '/absent.node' },
  });
  assert.match(
    stdout,
    /^OperatorError: the native addon does not load \(.*absent\.node.*\); install libbpf.*\n$/,
  );
});
