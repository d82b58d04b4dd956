import { setFlagsFromString } from 'node:v8';

const GARBAGE_PERCENT = 20;

/**
 * Tunes V8 for a process that builds its state once and then mostly sleeps.
 * Flags on the command line would do the same, but `veer` is started in too many ways.
 */
export function keepHeapSmall(isLimited: boolean): void {
  // The first list would grow the young generation from a few MB to 32 MB, and it is slow to shrink.
  setFlagsFromString('--semi-space-growth-factor=1');
  // So small a generation is collected sooner than helper threads wake on a busy node.
  setFlagsFromString('--no-parallel-scavenge');
  // V8 lets garbage grow to several times the live heap, and knows nothing of the maps that share the limit. The
  // budget bounds what is live, and this bounds the garbage. A hard heap limit would only abort the agent.
  if (isLimited) setFlagsFromString(`--heap-growing-percent=${GARBAGE_PERCENT}`);
}
