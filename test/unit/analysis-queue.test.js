// The order in which firewall analyses run, and when one is abandoned.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { AnalysisQueue } from '../../dist/agent/analysis-queue.js';

/** Submits an analysis that records each of its two steps. Resolves only if the analysis finishes. */
function submit(queue, steps, name, ruleset) {
  return new Promise((resolve) => {
    const run = async (pace) => {
      for (const step of [1, 2]) {
        await pace();
        steps.push(`${name} ${step}`);
        await nextTurn();
      }
      resolve();
    };
    queue.submit({ ruleset, run });
  });
}

test('an analysis is abandoned for the newest one of other rules', async () => {
  const [queue, steps] = [new AnalysisQueue(assert.ifError), []];
  await Promise.race(['a', 'b', 'c'].map((name) => submit(queue, steps, name, {})));
  assert.deepEqual(steps, ['a 1', 'c 1', 'c 2']);
});

test('an analysis is finished before another of the same rules', async () => {
  const [queue, steps, ruleset] = [new AnalysisQueue(assert.ifError), [], {}];
  submit(queue, steps, 'a', ruleset);
  await submit(queue, steps, 'b', ruleset);
  assert.deepEqual(steps, ['a 1', 'a 2', 'b 1', 'b 2']);
});

test('a queue pauses while the urgent queue runs an analysis', async () => {
  const [urgent, steps] = [new AnalysisQueue(assert.ifError), []];
  const other = submit(new AnalysisQueue(assert.ifError, urgent), steps, 'other', {});
  await Promise.all([other, submit(urgent, steps, 'urgent', {})]);
  assert.deepEqual(steps, ['other 1', 'urgent 1', 'urgent 2', 'other 2']);
});
