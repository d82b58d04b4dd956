import { setFlagsFromString } from 'node:v8';

/**
 * Tunes V8 for a process that builds its state once and then mostly sleeps.
 * Flags on the command line would do the same, but `veer` is started in too many ways.
 */
export function keepHeapSmall(): void {
  // The first list would grow the young generation from a few MB to 32 MB, and it is slow to shrink.
  setFlagsFromString('--semi-space-growth-factor=1');
  // So small a generation is collected sooner than helper threads wake on a busy node.
  setFlagsFromString('--no-parallel-scavenge');
}
