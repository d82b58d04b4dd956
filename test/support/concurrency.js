// Helpers for running many asynchronous actions at once.
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';

/** Runs `action` for all items at once. It waits for all of them, then throws one error for all that failed. */
export async function each(items, action) {
  const results = await Promise.allSettled(items.map(async (item, index) => action(item, index)));
  const errors = results.flatMap(({ reason }) => reason?.errors ?? reason ?? []);
  if (errors.length === 0) return results.map(({ value }) => value);
  if (errors.length === 1) throw errors[0];
  const shown = errors.slice(0, 12).map(({ message }) => message);
  throw new AggregateError(errors, [`${errors.length} failures:`, ...shown].join('\n'));
}

/** Every choice of one item from each list. */
export const combinations = (...lists) =>
  lists.reduce((found, list) => found.flatMap((start) => list.map((item) => [...start, item])), [[]]);

export const range = (length, first = 0) => Array.from({ length }, (_, index) => first + index);

/** A function that runs the actions given to it, `limit` at a time. */
export function limiter(limit) {
  const waiting = [];
  let free = limit;
  return async (action) => {
    if (free > 0) free--;
    else await new Promise((resolve) => waiting.push(resolve));
    try {
      return await action();
    } finally {
      if (waiting.length > 0) waiting.shift()();
      else free++;
    }
  };
}

/** Lets callers share a run of `action`, but only one that starts after their call. */
export function shared(action) {
  let last = Promise.resolve();
  let next;
  return () => {
    if (!next) {
      next = last.then(() => {
        next = undefined;
        return action();
      });
      last = next.catch(() => {});
    }
    return next;
  };
}

/** Two threads each send a list of `{ fd, bytes }`, the nth of both at the same instant. */
export function sendTogether(lists, address, port) {
  const arrivals = new Int32Array(new SharedArrayBuffer(4 * lists[0].length));
  const script = new URL('send-together.js', import.meta.url);
  return each(lists, (sends) =>
    once(new Worker(script, { workerData: { sends, address, port, arrivals } }), 'exit'),
  );
}
