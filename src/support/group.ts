// Groups the items of a list. Node.js 20 has no Map.groupBy.

/** The items under each of their keys, in the order in which the keys first appear. */
export function indexBy<T>(items: Iterable<T>, keysOf: (item: T) => string[]): Map<string, [T, ...T[]]> {
  const groups = new Map<string, [T, ...T[]]>();
  for (const item of items) {
    for (const key of keysOf(item)) {
      const group = groups.get(key);
      if (group) group.push(item);
      else groups.set(key, [item]);
    }
  }
  return groups;
}

/** The items that share a key, in the order in which the keys first appear. */
export function groupBy<T>(items: Iterable<T>, keyOf: (item: T) => string): [T, ...T[]][] {
  return [...indexBy(items, (item) => [keyOf(item)]).values()];
}

export const unique = <T>(items: readonly T[]): T[] => [...new Set(items)];
