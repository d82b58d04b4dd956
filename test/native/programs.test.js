import {
  ADDON_URL,
  COUNTER,
  freshPin,
  loadProbe,
  native,
  newMap,
  owned,
  PROBE,
  words,
} from '../support/native/probe.js';
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { exec } from '../lab/process.js';
import { until } from '../lab/wait.js';

const FRAME = Buffer.alloc(64, 0xab);

test('an object lists its maps and programs before it loads', (t) => {
  const object = owned(t, native.openObject(PROBE));
  const named = (list, wanted) => list.find(({ name }) => name === wanted);
  assert.deepEqual(named(object.maps(), COUNTER), {
    name: COUNTER,
    type: 'array',
    keySize: 4,
    valueSize: 8,
    maxEntries: 1,
    flags: 0,
  });
  assert.deepEqual(named(object.programs(), 'refuse_connect'), {
    name: 'refuse_connect',
    type: 'cgroup_sock_addr',
  });
  assert.throws(() => object.map(COUNTER), { code: 'EINVAL', message: /not loaded/ });
  assert.throws(() => object.setMaxEntries('absent', 1), { code: 'ENOENT' });
  assert.throws(() => object.setAutoload('absent', true), { code: 'ENOENT' });
  assert.throws(() => object.setInitialValue('.rodata', words(1, 2)), RangeError);
});

test('adjustments take effect, and handles outlive the object', async (t) => {
  const counter = newMap(t, { type: 'array', valueSize: 8, maxEntries: 1 });
  const probe = await loadProbe(t, (object) => {
    object.reuseMap(COUNTER, counter);
    object.setMaxEntries('records', 1 << 17);
    object.setInitialValue('.rodata', words(2));
    object.setAutoload('xdp_pass', false);
  });
  assert.throws(() => probe.program('xdp_pass'), /not loaded/);
  assert.throws(() => probe.object.load(), { code: 'EINVAL' });
  assert.equal(probe.map('records').info().maxEntries, 1 << 17);
  const program = probe.program('count_one');
  probe.object.close();
  assert.equal(program.testRun({ data: FRAME, repeat: 5 }).retval, 2);
  assert.deepEqual(counter.lookup(words(0)), words(5, 0));
  assert.ok(program.info().mapIds.includes(counter.info().id));
});

test("a refused program's error carries the verifier's log", async (t) => {
  await assert.rejects(
    loadProbe(t, (object) => object.setAutoload('read_unchecked', true)),
    {
      code: 'EACCES',
      errno: 13,
      log: /read_unchecked[^]*invalid access to packet/,
    },
  );
});

test('libbpf prints into the error, and not to standard error', async () => {
  const script = `
    const { addon } = await import('${ADDON_URL}');
    try { addon().openObject('/absent.o') } catch ({ code, log }) { console.log(code, log) }`;
  const { stdout, stderr } = await exec([process.execPath, '--input-type=module', '--eval', script]);
  assert.match(stdout, /^ENOENT libbpf: .*absent\.o/);
  assert.equal(stderr, '');
});

test('a pinned program keeps its identity', async (t) => {
  const program = (await loadProbe(t)).program('count_one');
  const pin = freshPin();
  program.pin(pin);
  const info = owned(t, native.openPinnedProgram(pin)).info();
  assert.deepEqual(info, program.info());
  assert.deepEqual([info.name, info.type], ['count_one', 'sched_cls']);
  assert.ok(info.verifiedInstructions > 5);
  assert.throws(() => native.openPinnedMap(pin), { code: 'EINVAL' });
});

test('a test run returns the verdict, the frame and the context', async (t) => {
  const { program } = await loadProbe(t);
  assert.equal(program('count_one').testRun({ data: FRAME }).retval, -1);
  assert.throws(() => program('count_one').testRun({ data: Buffer.alloc(3) }), { code: 'EINVAL' });

  const grown = program('grow_and_mark').testRun({ data: FRAME, context: words(0, 0, 41) });
  assert.deepEqual(grown.data, Buffer.concat([FRAME, Buffer.alloc(10)]));
  assert.equal(grown.context.readUInt32LE(8), 42);

  const passed = program('xdp_pass').testRun({ data: FRAME, context: words(0, FRAME.length, 0, 0, 0, 0) });
  assert.deepEqual([passed.retval, passed.data], [2, FRAME]);
  assert.ok(passed.durationNs > 0);

  const argument = words(21);
  const doubled = program('double_word').testRun({ context: argument });
  assert.deepEqual([doubled.retval, doubled.context, argument], [7, words(42), words(21)]);
});

test('a ring buffer delivers every record in order', async (t) => {
  const probe = await loadProbe(t);
  const seen = [];
  owned(
    t,
    native.consumeRingBuffer(probe.map('records'), (record) => seen.push(record.readUInt32LE())),
  );
  const emit = probe.program('emit_length');
  const lengths = Array.from({ length: 1000 }, (_, index) => 64 + index);
  for (const length of lengths) emit.testRun({ data: Buffer.alloc(length) });
  await until('the records', () => seen.length >= lengths.length);
  assert.deepEqual(seen, lengths);
  assert.throws(() => native.consumeRingBuffer(probe.map(COUNTER), () => {}), TypeError);
});
