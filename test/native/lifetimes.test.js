import {
  ADDON_URL,
  COUNTER,
  loadProbe,
  native,
  newMap,
  owned,
  PROBE,
  words,
} from '../support/native/probe.js';
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { Worker } from 'node:worker_threads';
import { exec } from '../lab/process.js';
import { until } from '../lab/wait.js';

setFlagsFromString('--expose-gc');
const collectGarbage = runInNewContext('gc');

const LOOPBACK = 1;
const ignore = () => {};
const openDescriptors = () => readdirSync('/proc/self/fd').length;

async function oneOfEach(t) {
  const probe = await loadProbe(t);
  const program = probe.program('count_one');
  return {
    object: probe.object,
    program,
    map: probe.map(COUNTER),
    link: owned(t, native.attachTcx(program, LOOPBACK, 'ingress')),
    ring: owned(t, native.consumeRingBuffer(probe.map('records'), ignore)),
    socket: owned(
      t,
      native.openNetlink({ protocol: 0, onData: ignore, onOverflow: ignore, onError: ignore }),
    ),
  };
}

const membersOf = (handle) =>
  Object.getOwnPropertyNames(Object.getPrototypeOf(handle)).filter(
    (name) => !['constructor', 'close'].includes(name),
  );

test('a handle may be closed twice, and every other use then throws', async (t) => {
  const handles = await oneOfEach(t);
  for (const [kind, handle] of Object.entries(handles)) {
    handle.close();
    handle.close();
    for (const name of membersOf(handle))
      assert.throws(() => handle[name](), { code: 'EBADF' }, `${kind}.${name}`);
  }
  assert.throws(() => native.attachTcx(handles.program, LOOPBACK, 'ingress'), { code: 'EBADF' });
  assert.throws(() => native.consumeRingBuffer(handles.map, ignore), { code: 'EBADF' });
});

test('a handle of another kind, or a forged one, is refused', async (t) => {
  const { map, program, link } = await oneOfEach(t);
  for (const impostor of [map, link, {}, Object.create(program), undefined]) {
    assert.throws(() => link.update(impostor), {
      name: 'TypeError',
      message: 'program must be a BpfProgram',
    });
  }
  assert.throws(() => map.lookup.call(program, words(0)), TypeError);
  assert.throws(() => new map.constructor(), TypeError);
});

test('closing gives every file descriptor back', async (t) => {
  const before = openDescriptors();
  await t.test('open one of each', async (inner) => {
    await oneOfEach(inner);
    assert.throws(() => native.openNetlink({ protocol: 0 }), TypeError);
    assert.throws(() => native.connectAbstract('absent'), { code: 'ECONNREFUSED' });
    assert.ok(openDescriptors() > before);
  });
  assert.equal(openDescriptors(), before);
});

test('the garbage collector frees closed handles only', async (t) => {
  const program = (await loadProbe(t)).program('count_one');
  const link = new WeakRef(native.attachTcx(program, LOOPBACK, 'egress'));
  await nextTurn();
  collectGarbage();
  await nextTurn();
  assert.deepEqual(native.queryTcx(LOOPBACK, 'egress'), [program.info().id]);
  link.deref().close();
  await until('the handle to be collected', () => (collectGarbage(), link.deref() === undefined));
});

test('an object is busy while it loads, and may be closed meanwhile', async (t) => {
  const map = newMap(t, { type: 'array', valueSize: 8, maxEntries: 1 });
  const before = openDescriptors();
  const object = native.openObject(PROBE);
  object.reuseMap(COUNTER, map);
  const loading = object.load();
  for (const name of membersOf(object)) assert.throws(() => object[name](), { code: 'EBUSY' }, name);
  object.close();
  await loading;
  assert.equal(openDescriptors(), before);
});

test('a callback may close its own handle, and then hears no more', async (t) => {
  const probe = await loadProbe(t);
  let calls = 0;
  const ring = native.consumeRingBuffer(probe.map('records'), () => {
    calls++;
    ring.close();
  });
  probe.program('emit_length').testRun({ data: Buffer.alloc(64), repeat: 10 });
  await until('a record', () => calls > 0);
  await nextTurn();
  assert.equal(calls, 1);
});

test("a callback's exception is an uncaught exception", async () => {
  const script = `import('${ADDON_URL}').then(({ addon }) => {
    const fail = () => { throw new Error('from the callback') };
    const socket = addon().openNetlink({ protocol: 0, onData: fail, onOverflow: fail, onError: fail });
    process.on('uncaughtException', ({ message }) => { console.log(message); socket.close() });
    const acknowledgedNoop = Uint32Array.of(16, 1 | (5 << 16), 0, 0);
    socket.send(Buffer.from(acknowledgedNoop.buffer));
  })`;
  assert.equal((await exec([process.execPath, '--eval', script])).stdout, 'from the callback\n');
});

test('a thread that ends with open handles releases them', async () => {
  const before = openDescriptors();
  const worker = new Worker(
    `import('${ADDON_URL}').then(({ addon }) => {
      addon().openNetlink({ protocol: 0, onData() {}, onOverflow() {}, onError() {} });
      addon().createMap({ name: 'left', type: 'hash', keySize: 4, valueSize: 4, maxEntries: 1, flags: 0 });
      require('node:worker_threads').parentPort.postMessage('open');
    })`,
    { eval: true },
  );
  await once(worker, 'message');
  await worker.terminate();
  assert.equal(openDescriptors(), before);
});
