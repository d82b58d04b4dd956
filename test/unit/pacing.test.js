// How long work is sliced across turns of the event loop.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { pacer, pauseIfDue } from '../../dist/support/pacing.js';

test('long work shares one budget a turn, and work that reserved time still gets it', async (t) => {
  let now = 0;
  t.mock.method(performance, 'now', () => now);
  const reserved = pacer(2);
  const pausesAt = (time, pace) => ((now = time), pace() !== undefined);

  assert.deepEqual(
    [pausesAt(0, pauseIfDue), pausesAt(4, pauseIfDue), pausesAt(5, pauseIfDue)],
    [false, false, true],
  );
  assert.deepEqual(
    [pausesAt(5, reserved), pausesAt(6, reserved), pausesAt(7, reserved)],
    [false, false, true],
  );
  await nextTurn();
  assert.deepEqual(
    [pausesAt(8, reserved), pausesAt(12, pauseIfDue), pausesAt(13, reserved)],
    [false, false, true],
  );
});
