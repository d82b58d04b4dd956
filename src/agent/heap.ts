// Tunes V8's heap for a process that builds its state once and then mostly sleeps.

import { setFlagsFromString } from 'node:v8';

const GARBAGE_PERCENT = 20;

/** Sets the flags at run time, because `veer` is started in too many ways to rely on Node.js's command line. */
export function keepHeapSmall(isLimited: boolean): void {
  // The first list of Services would grow the young generation from a few MB to 32 MB, and V8 is slow to shrink it.
  setFlagsFromString('--semi-space-growth-factor=1');
  // On a busy node, collecting such a small generation takes less time than waking the helper threads.
  setFlagsFromString('--no-parallel-scavenge');
  // V8 lets garbage grow to several times the live heap, unaware that the maps count against the same memory
  // limit. The budget bounds the live heap, and this flag bounds the garbage. A hard heap limit would only abort
  // the agent.
  if (isLimited) setFlagsFromString(`--heap-growing-percent=${GARBAGE_PERCENT}`);
}
