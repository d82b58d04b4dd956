// Compares the diffs of map entries with a brute-force answer, on random input.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { diffRows, diffSets } from '../../dist/dataplane/diff.js';
import { forSeeds } from '../support/seeded.js';

const KEY_SIZE = 9;
const keyOf = (entry) => entry.slice(0, KEY_SIZE);

/** Entries of an id, a one-letter key and a digit, with distinct keys, sorted or not. */
function randomEntries(random) {
  const ids = random.pick(['A', 'B', 'AB']);
  const entries = random.list(12, () => random.pick(ids).repeat(8) + random.pick('abcdefgh') + random.int(2));
  const distinct = [...new Map(entries.map((entry) => [keyOf(entry), entry])).values()];
  return random.int(2) ? distinct.sort() : distinct;
}

test('a diff holds exactly the entries that differ, and adds them in their order', () =>
  forSeeds(5000, (random) => {
    const [before, after] = [randomEntries(random), randomEntries(random)];
    const withSameKey = (entries, entry) => entries.find((other) => keyOf(other) === keyOf(entry));
    const { added, changed, replaced, removed } = diffRows(before, after, KEY_SIZE);
    assert.deepEqual(
      added,
      after.filter((entry) => !withSameKey(before, entry)),
    );
    assert.deepEqual(
      removed,
      before.filter((entry) => !withSameKey(after, entry)),
    );
    assert.deepEqual(
      changed.toSorted(),
      after.filter((entry) => (withSameKey(before, entry) ?? entry) !== entry).sort(),
    );
    assert.deepEqual(
      replaced,
      changed.map((entry) => withSameKey(before, entry)),
    );
  }));

test('a diff of backend sets holds the same entries, also when the sets are interleaved or incomplete', () =>
  forSeeds(2000, (random) => {
    const [before, after] = [randomEntries(random), randomEntries(random)];
    const sorted = ({ added, changed, replaced, removed }) =>
      [added, changed.map((entry, index) => entry + replaced[index]), removed].map((entries) =>
        entries.toSorted(),
      );
    assert.deepEqual(sorted(diffSets(before, after, KEY_SIZE)), sorted(diffRows(before, after, KEY_SIZE)));
  }));
