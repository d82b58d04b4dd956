// Converts a lookup in an nftables set or map to matches.
import { union, type Range } from '../ranges.js';
import { Trait, type Match } from '../rules.js';
import { aligned } from '../../netlink/message.js';
import { bigEndian } from './attributes.js';
import { allOnes, anyOf, not, notIf, opaque } from './matches.js';
import { matchesOf, type Operand } from './nft-operands.js';
import { ElementFlag, type SetContents } from './nft-sets.js';

interface Entry {
  /** One for each part of the key. */
  readonly ranges: readonly Range[];
  readonly verdict: string;
}

type Elements = NonNullable<SetContents['elements']>;

/** For a key of one part, the kernel stores each interval as two elements: its start, and the point after its end. */
function intervalsOf(elements: Elements, length: number): Entry[] {
  const points = elements.map(([identity, verdict]) => ({
    at: bigEndian(Buffer.from(identity, 'latin1'), 1, length),
    isEnd: identity.charCodeAt(0) & ElementFlag.ENDS_INTERVAL,
    verdict,
  }));
  points.sort((a, b) => (a.at === b.at ? b.isEnd - a.isEnd : a.at < b.at ? -1 : 1));
  return points.flatMap(({ at, isEnd, verdict }, index) => {
    const next = points[index + 1]?.at ?? allOnes(length) + 1n;
    return isEnd ? [] : [{ ranges: [[at, next - 1n]], verdict }];
  });
}

function entriesOf(
  { keyLength, hasIntervals }: SetContents,
  elements: Elements,
  key: readonly Operand[],
): Entry[] {
  const hasEnd = (identity: string): boolean => identity.length > 1 + keyLength;
  if (hasIntervals && key.length === 1 && !elements.some(([identity]) => hasEnd(identity))) {
    return intervalsOf(elements, key[0]!.length);
  }
  return elements.map(([identity, verdict]) => {
    const bytes = Buffer.from(identity, 'latin1');
    let at = 1;
    const ranges = key.map(({ length }): Range => {
      const first = bigEndian(bytes, at, length);
      const last = hasEnd(identity) ? bigEndian(bytes, at + keyLength, length) : first;
      at += aligned(length);
      return [first, last];
    });
    return { ranges, verdict };
  });
}

function matchesOfEntries(
  entries: readonly Entry[],
  key: readonly Operand[],
  isInverted = false,
): readonly Match[] {
  if (key.length === 1) return matchesOf(key[0]!, union(entries.map(({ ranges }) => ranges[0]!)), isInverted);
  const alternatives = entries.map(({ ranges }) =>
    key.flatMap((part, index) => matchesOf(part, [ranges[index]!])),
  );
  return notIf(isInverted, anyOf(alternatives));
}

export const traitsOfKey = (key: readonly Operand[]): number =>
  key.reduce((traits, part) => traits | part.traits, 0);

const isCatchAll = ([identity]: Elements[number]): boolean =>
  Boolean(identity.charCodeAt(0) & ElementFlag.CATCH_ALL);

/** Sorted, so that the result does not depend on the order in which the elements came. */
const ordinary = (elements: Elements): Elements =>
  elements.filter((element) => !isCatchAll(element)).sort(([a], [b]) => (a < b ? -1 : 1));

const statefulGuard = (set: SetContents): Match[] => (set.isStateful ? [opaque(Trait.PER_PACKET)] : []);

/** Caches results, since many rules may look up one large set. The garbage collector empties the cache. */
const results = new WeakMap<SetContents, Map<string, WeakRef<object>>>();

function cached<T extends object>(set: SetContents, query: unknown, compute: () => T): T {
  if ((set.elements?.length ?? 0) < 32) return compute();
  const name = JSON.stringify(query, (_, value: unknown) =>
    typeof value === 'bigint' ? String(value) : value,
  );
  if (!results.has(set)) results.set(set, new Map());
  const result = (results.get(set)!.get(name)?.deref() as T | undefined) ?? compute();
  results.get(set)!.set(name, new WeakRef(result));
  return result;
}

export function membership(set: SetContents, key: readonly Operand[], isInverted: boolean): readonly Match[] {
  const { elements } = set;
  if (!elements || set.isStateful)
    return [opaque(traitsOfKey(key) | (set.isStateful ? Trait.PER_PACKET : 0))];
  return cached(set, [key, isInverted], () => {
    if (elements.some(isCatchAll)) return notIf(isInverted, []);
    return matchesOfEntries(entriesOf(set, ordinary(elements), key), key, isInverted);
  });
}

type Outcome = readonly [verdict: string, matches: readonly Match[]];

/** Each verdict of a map, with the matches under which the map gives it. */
export function outcomes(set: SetContents, key: readonly Operand[]): readonly Outcome[] {
  const { elements } = set;
  if (!elements)
    return set.verdicts.map((verdict) => [verdict, [opaque(traitsOfKey(key)), ...statefulGuard(set)]]);
  return cached(set, key, () => {
    const entries = entriesOf(set, ordinary(elements), key);
    const byVerdict = new Map<string, Entry[]>();
    for (const entry of entries) {
      if (!byVerdict.has(entry.verdict)) byVerdict.set(entry.verdict, []);
      byVerdict.get(entry.verdict)!.push(entry);
    }
    const found = [...byVerdict].map(([verdict, those]): Outcome => [verdict, matchesOfEntries(those, key)]);
    const otherwise = elements.find(isCatchAll)?.[1];
    if (otherwise) found.push([otherwise, not(matchesOfEntries(entries, key))]);
    return found.map(([verdict, matches]): Outcome => [verdict, [...matches, ...statefulGuard(set)]]);
  });
}
