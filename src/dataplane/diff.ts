// Finds the rows that were added, changed and removed between two versions of a Service.

import { idAt, type Row } from '../compile/rows.js';

export interface Diff {
  /** Rows whose key is new. */
  readonly added: readonly Row[];
  /** The new rows of the keys whose value changed. */
  readonly changed: readonly Row[];
  /** The old rows of those keys, in the same order. */
  readonly replaced: readonly Row[];
  readonly removed: readonly Row[];
}

const NONE: readonly Row[] = [];

/** Groups rows by the id at the start of their keys. */
function groupById(rows: readonly Row[]): Map<string, Row[]> {
  const groups = new Map<string, Row[]>();
  let id = '';
  let group: Row[] | undefined;
  for (const row of rows) {
    const rowId = idAt(row, 0);
    if (!group || rowId !== id) {
      id = rowId;
      group = groups.get(id);
      if (!group) groups.set(id, (group = []));
    }
    group.push(row);
  }
  return groups;
}

/** Like `diffRows`, for backend sets. A set that only one side has is taken whole, with no lookup for each row. */
export function diffSets(before: readonly Row[], after: readonly Row[], keySize: number): Diff {
  if (before.length === 0 || after.length === 0) return diffRows(before, after, keySize);
  const [old, wanted] = [groupById(before), groupById(after)];
  const diffs = [...new Set([...wanted.keys(), ...old.keys()])].map((id) =>
    diffRows(old.get(id) ?? NONE, wanted.get(id) ?? NONE, keySize),
  );
  const all = (part: keyof Diff) => {
    const rows: Row[] = [];
    for (const diff of diffs) for (const row of diff[part]) rows.push(row);
    return rows;
  };
  return { added: all('added'), changed: all('changed'), replaced: all('replaced'), removed: all('removed') };
}

export function diffRows(before: readonly Row[], after: readonly Row[], keySize: number): Diff {
  if (before.length === 0 || after.length === 0)
    return { added: after, changed: NONE, replaced: NONE, removed: before };
  const removed = new Map<string, Row>();
  const added = new Map<string, Row>();
  const changed: Row[] = [];
  const replaced: Row[] = [];
  const pair = (old: Row, row: Row) => {
    if (old === row) return;
    changed.push(row);
    replaced.push(old);
  };

  // Rows are compiled in a stable order, so the two lists line up again after each difference, and only the rows
  // near a difference need a lookup.
  for (let b = 0, a = 0; b < before.length || a < after.length;) {
    const old = before[b];
    const row = after[a];
    if (old !== row) {
      const oldKey = old?.slice(0, keySize) ?? '';
      const key = row?.slice(0, keySize) ?? '';
      if (removed.has(key)) {
        pair(removed.get(key)!, after[a++]!);
        removed.delete(key);
        continue;
      }
      if (added.has(oldKey)) {
        pair(before[b++]!, added.get(oldKey)!);
        added.delete(oldKey);
        continue;
      }
      if (oldKey === key) pair(old!, row!);
      else {
        if (old) removed.set(oldKey, old);
        if (row) added.set(key, row);
      }
    }
    b++;
    a++;
  }
  return { added: [...added.values()], changed, replaced, removed: [...removed.values()] };
}
