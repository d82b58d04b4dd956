import { freshPin, native, newMap, owned, words } from '../support/native/probe.js';
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { isNativeError } from '../../dist/native/addon.js';
import { scanMap } from '../../dist/native/scan.js';

const NO_PREALLOC = 1;
const READ_ONLY = 8;
const range = (length) => Array.from({ length }, (_, index) => index);

function contents(map, entriesPerChunk) {
  const { keySize, valueBytes } = map.info();
  const entries = [];
  for (const { count, keys, values } of scanMap(map, entriesPerChunk)) {
    for (const index of range(count)) {
      entries.push([keys.readUInt32LE((index + 1) * keySize - 4), values.readUInt32LE(index * valueBytes)]);
    }
  }
  return entries.sort(([a], [b]) => a - b);
}

test('an entry is written, read, listed and deleted', (t) => {
  const map = newMap(t);
  assert.equal(map.lookup(words(1)), undefined);
  assert.equal(map.nextKey(), undefined);
  map.update(words(1), words(2));
  assert.throws(
    () => newMap(t, { flags: READ_ONLY }).update(words(1), words(3)),
    (error) => isNativeError(error) && error.errno === 1 && /map test: .*EPERM/.test(error.message),
  );
  assert.deepEqual(map.lookup(words(1)), words(2));
  assert.deepEqual([map.nextKey(), map.nextKey(words(1))], [words(1), undefined]);
  assert.deepEqual([map.delete(words(1)), map.delete(words(1))], [true, false]);
});

test('a pinned map outlives its handle', (t) => {
  const map = newMap(t, { flags: NO_PREALLOC });
  const pin = freshPin();
  const { id } = map.info();
  map.update(words(1), words(2));
  map.pin(pin);
  assert.throws(() => map.pin(pin), { code: 'EEXIST' });
  map.close();

  const again = owned(t, native.openPinnedMap(pin));
  const sizes = { keySize: 4, valueSize: 4, valueBytes: 4, maxEntries: 8 };
  assert.deepEqual(again.info(), { id, name: 'test', type: 'hash', flags: NO_PREALLOC, ...sizes });
  assert.deepEqual(again.lookup(words(1)), words(2));
  assert.throws(() => native.openPinnedProgram(pin), { code: 'EINVAL' });
  assert.throws(() => native.openPinnedLink(pin), { code: 'EINVAL' });
  assert.throws(() => native.openPinnedMap(freshPin()), { code: 'ENOENT' });
});

test('a per-CPU value has eight bytes or more for each possible CPU', (t) => {
  const map = newMap(t, { type: 'percpu_array' });
  const value = words(...range(native.possibleCpus()).flatMap((cpu) => [cpu + 1, 0]));
  assert.equal(map.info().valueBytes, value.length);
  assert.throws(() => map.update(words(0), words(1)), RangeError);
  map.update(words(0), value);
  assert.deepEqual(map.lookup(words(0)), value);
  assert.deepEqual([...scanMap(map)][0].values.subarray(0, value.length), value);
});

test('a batch reports where it stopped and why', (t) => {
  const outcome = ({ count, error }) => [count, error?.code];
  const map = newMap(t);
  assert.deepEqual(outcome(map.updateBatch(words(), words())), [0, undefined]);
  assert.deepEqual(outcome(map.updateBatch(words(...range(10)), words(...range(10)))), [8, 'E2BIG']);
  assert.deepEqual(outcome(map.deleteBatch(words(0, 1, 99, 2))), [2, 'ENOENT']);
  assert.deepEqual(outcome(map.deleteBatch(words(2, 3, 4, 5, 6))), [5, undefined]);
  assert.deepEqual(contents(map), [[7, 7]]);
  assert.deepEqual(outcome(newMap(t, { flags: READ_ONLY }).updateBatch(words(1), words(1))), [0, 'EPERM']);
});

for (const [type, flags, keyOf] of [
  ['hash', NO_PREALLOC, (index) => [index]],
  ['array', 0, (index) => [index]],
  ['lpm_trie', NO_PREALLOC, (index) => [32, index]],
]) {
  test(`a scan sees each entry once: ${type}`, (t) => {
    const indexes = range(1000);
    const map = newMap(t, { type, flags, keySize: 4 * keyOf(0).length, maxEntries: 1000 });
    const batch = map.updateBatch(
      words(...indexes.flatMap(keyOf)),
      words(...indexes.map((index) => index * 3)),
    );
    assert.deepEqual(batch, { count: 1000 });
    assert.deepEqual(
      contents(map, 64),
      indexes.map((index) => [index, index * 3]),
    );
    assert.ok(map.memlock() >= 4000);
  });
}

test('a map type without batches is written and scanned key by key', (t) => {
  const LOOPBACK = 1;
  const map = newMap(t, { type: 'devmap' });
  const { count, error } = map.updateBatch(words(1, 4, 6, 7), words(LOOPBACK, LOOPBACK, LOOPBACK, 9999));
  assert.deepEqual([count, error.code], [3, 'EINVAL']);
  assert.deepEqual(map.deleteBatch(words(4)), { count: 1 });
  assert.deepEqual(contents(map, 1), [
    [1, LOOPBACK],
    [6, LOOPBACK],
  ]);
});

test('a Buffer of the wrong size or type is refused', (t) => {
  const map = newMap(t);
  for (const size of [0, 3, 5]) {
    const bad = Buffer.alloc(size);
    for (const call of [
      () => map.lookup(bad),
      () => map.delete(bad),
      () => map.nextKey(bad),
      () => map.update(bad, words(1)),
      () => map.update(words(1), bad),
      () => map.updateBatch(bad, words(1)),
      () => map.updateBatch(words(1), bad),
      () => map.lookupBatch(bad, bad),
      () => map.lookupBatch(words(1), bad),
      () => map.lookupBatch(words(1), words(1), bad),
    ]) {
      assert.throws(call, RangeError, `${call} with ${size} bytes`);
    }
  }
  assert.throws(() => map.deleteBatch(Buffer.alloc(5)), RangeError);
  for (const bad of [undefined, null, 4, 'abcd', {}, new Uint32Array(1), new DataView(new ArrayBuffer(4))]) {
    assert.throws(() => map.lookup(bad), { name: 'TypeError', message: 'key must be a Buffer' });
  }
  assert.deepEqual(contents(map), []);
});

test('a bad definition is refused', (t) => {
  for (const bad of [
    { type: 'heap' },
    { keySize: -1 },
    { valueSize: 1.5 },
    { maxEntries: 2 ** 32 },
    { flags: NaN },
  ]) {
    assert.throws(() => newMap(t, bad), RangeError);
  }
  assert.throws(() => newMap(t, { name: 'a\0b' }), TypeError);
  assert.throws(() => newMap(t, { maxEntries: 0 }), { code: 'EINVAL' });
});
