import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { pacer } from '../../dist/support/pacing.js';

/** Gives a function that calls a Pace at each of some times, and tells at which of them it had to pause. */
function clock(t) {
  let now = 0;
  t.mock.method(performance, 'now', () => now);
  return (pace, ...times) => times.filter((time) => ((now = time), pace() !== undefined));
}

test('work pauses once its slice is spent, and has a new slice in the next turn', async (t) => {
  const pauses = clock(t);
  const pace = pacer(5);
  assert.deepEqual(pauses(pace, 0, 4, 5, 6), [5, 6]);
  await nextTurn();
  assert.deepEqual(pauses(pace, 7, 11, 12), [12]);
});

test("work that comes first in a turn does not spend another pacer's slice", (t) => {
  const pauses = clock(t);
  assert.deepEqual(pauses(pacer(5), 0, 5), [5]);
  assert.deepEqual(pauses(pacer(5), 5, 9, 10), [10]);
});

test('work gets its own slice, and then what is left of the one that it shares', async (t) => {
  const pauses = clock(t);
  const shared = pacer(5);
  const pace = pacer(2, shared);
  assert.deepEqual(pauses(pace, 0, 2, 6, 7), [7]);
  await nextTurn();
  assert.deepEqual(pauses(shared, 10, 15), [15]);
  assert.deepEqual(pauses(pace, 15, 16, 17), [17]);
});
