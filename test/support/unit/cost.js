// Measures of cost that other work on the machine does not disturb.
import assert from 'node:assert/strict';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

setFlagsFromString('--expose-gc');
const collectGarbage = runInNewContext('gc');

export const times = (length, make) => Array.from({ length }, (_, index) => make(index));

function cpuTimeOf(work) {
  collectGarbage();
  const before = process.cpuUsage();
  work();
  const { user, system } = process.cpuUsage(before);
  return user + system;
}

/** Fails if `work` takes over four times the CPU time of `baseline` in each of five tries. */
export function assertCostsLike(work, baseline) {
  const ratios = [];
  while (ratios.length < 5) {
    ratios.push(cpuTimeOf(work) / cpuTimeOf(baseline));
    if (ratios.at(-1) <= 4) return;
  }
  assert.fail(`it took ${ratios.map((ratio) => ratio.toFixed(1)).join(', ')} times as long`);
}

/** `prepare(n)` gives the work for size n. One run at `size` must cost about as much as 20 runs at `size / 20`. */
export function assertLinear(size, prepare) {
  const small = prepare(size / 20);
  assertCostsLike(prepare(size), () => times(20, () => void small()));
}

/** The heap that stays in use after `work`. */
export function megabytesKeptBy(work) {
  collectGarbage();
  const before = process.memoryUsage().heapUsed;
  work();
  collectGarbage();
  return (process.memoryUsage().heapUsed - before) / 2 ** 20;
}
