import { idAt, type Row } from '../compile/rows.js';

export interface Diff {
  /** Rows whose key is new. */
  readonly added: readonly Row[];
  /** The new rows of keys whose value changed, and in the same order the rows that they replace. */
  readonly changed: readonly Row[];
  readonly replaced: readonly Row[];
  readonly removed: readonly Row[];
}

const NONE: readonly Row[] = [];

/** Whether no key can be in both, as when a backend set replaces another: keys start with the set's id. */
function areDisjoint(before: readonly Row[], after: readonly Row[]): boolean {
  if (before[0] === undefined) return true;
  const id = idAt(before[0], 0);
  const hasId = (row: Row) => row.startsWith(id);
  return after.length === 0 || (!after.some(hasId) && before.every(hasId));
}

export function diffRows(before: readonly Row[], after: readonly Row[], keySize: number): Diff {
  if (areDisjoint(before, after)) return { added: after, changed: NONE, replaced: NONE, removed: before };
  const removed = new Map<string, Row>();
  const added = new Map<string, Row>();
  const changed: Row[] = [];
  const replaced: Row[] = [];
  const pair = (old: Row, row: Row) => {
    if (old === row) return;
    changed.push(row);
    replaced.push(old);
  };

  // Rows are compiled in a stable order, so the two lists fall back into step after each difference,
  // and only the rows around one need a lookup.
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
