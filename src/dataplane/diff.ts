import type { Row } from '../compile/rows.js';

export interface Diff {
  /** Rows whose key is new. */
  readonly added: readonly Row[];
  /** The new rows of keys whose value changed, and in the same order the rows that they replace. */
  readonly changed: readonly Row[];
  readonly replaced: readonly Row[];
  readonly removed: readonly Row[];
}

const NONE: readonly Row[] = [];

export function diffRows(before: readonly Row[], after: readonly Row[], keySize: number): Diff {
  if (before.length === 0 || after.length === 0) {
    return { added: after, changed: NONE, replaced: NONE, removed: before };
  }
  // Rows are compiled in a stable order, so most of an unchanged run needs no lookup.
  const shorter = Math.min(before.length, after.length);
  let head = 0;
  while (head < shorter && before[head] === after[head]) head++;
  let tail = 0;
  while (head + tail < shorter && before.at(-1 - tail) === after.at(-1 - tail)) tail++;

  const unmatched = new Map<string, Row>();
  for (const row of before.slice(head, before.length - tail)) unmatched.set(row.slice(0, keySize), row);
  const added = [];
  const changed = [];
  const replaced = [];
  for (const row of after.slice(head, after.length - tail)) {
    const key = row.slice(0, keySize);
    const old = unmatched.get(key);
    if (old === undefined) added.push(row);
    else if (unmatched.delete(key) && old !== row) {
      changed.push(row);
      replaced.push(old);
    }
  }
  return { added, changed, replaced, removed: [...unmatched.values()] };
}
