import assert from 'node:assert/strict';
import { test } from 'node:test';
import { diffRows, diffSets } from '../../dist/dataplane/diff.js';
import { forSeeds } from '../support/seeded.js';

const KEY_SIZE = 9;
const keyOf = (row) => row.slice(0, KEY_SIZE);

/** Rows of an id, a one-letter key and a digit, with distinct keys, sorted or not. */
function randomRows(random) {
  const ids = random.pick(['A', 'B', 'AB']);
  const rows = random.list(12, () => random.pick(ids).repeat(8) + random.pick('abcdefgh') + random.int(2));
  const distinct = [...new Map(rows.map((row) => [keyOf(row), row])).values()];
  return random.int(2) ? distinct.sort() : distinct;
}

test('a diff holds exactly the rows that differ, and adds them in their order', () =>
  forSeeds(5000, (random) => {
    const [before, after] = [randomRows(random), randomRows(random)];
    const twinIn = (rows, row) => rows.find((other) => keyOf(other) === keyOf(row));
    const { added, changed, replaced, removed } = diffRows(before, after, KEY_SIZE);
    assert.deepEqual(
      added,
      after.filter((row) => !twinIn(before, row)),
    );
    assert.deepEqual(
      removed,
      before.filter((row) => !twinIn(after, row)),
    );
    assert.deepEqual(changed.toSorted(), after.filter((row) => (twinIn(before, row) ?? row) !== row).sort());
    assert.deepEqual(
      replaced,
      changed.map((row) => twinIn(before, row)),
    );
  }));

test('a diff of backend sets holds the same rows, also when the sets are interleaved or incomplete', () =>
  forSeeds(2000, (random) => {
    const [before, after] = [randomRows(random), randomRows(random)];
    const sorted = ({ added, changed, replaced, removed }) =>
      [added, changed.map((row, index) => row + replaced[index]), removed].map((rows) => rows.toSorted());
    assert.deepEqual(sorted(diffSets(before, after, KEY_SIZE)), sorted(diffRows(before, after, KEY_SIZE)));
  }));
