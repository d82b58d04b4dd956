// Waits for a condition.
import { setTimeout as sleep } from 'node:timers/promises';

/**
 * Polls until `check` returns something truthy, and returns that. An exception counts as "not yet"
 * and is reported if time runs out. `signal` ends the wait early with its reason. The pause between checks starts at
 * `firstInterval` and doubles up to `interval`.
 */
export async function until(
  what,
  check,
  { timeout = 30_000, interval = 20, firstInterval = interval, signal } = {},
) {
  const deadline = performance.now() + timeout;
  for (let pause = firstInterval; ; pause = Math.min(2 * pause, interval)) {
    signal?.throwIfAborted();
    let cause;
    try {
      const result = await check();
      if (result) return result;
    } catch (error) {
      cause = error;
    }
    if (performance.now() > deadline) {
      throw new Error(`waited ${timeout} ms for ${what}${cause ? `: ${cause.message}` : ''}`, { cause });
    }
    await sleep(pause);
  }
}
