// Sets of Service flows. A box takes in the flows whose every property lies in that property's ranges.
import { intersect, subtract, union, type Ranges } from './ranges.js';

/** The last three are 0 for no and 1 for yes. `device` is as in struct region. */
export const DIMENSIONS = [
  'device',
  'protocol',
  'client',
  'frontend',
  'frontendPort',
  'backend',
  'backendPort',
  'frontendIsLocal',
  'backendIsLocal',
  'masquerades',
] as const;

export type Dimension = (typeof DIMENSIONS)[number];
export type Box = Readonly<Record<Dimension, Ranges>>;

/** The part of a box whose dimension lies in those ranges, if there is one. */
export function narrow(box: Box, dimension: Dimension, ranges: Ranges): Box[] {
  const common = intersect(box[dimension], ranges);
  if (common.length === 0) return [];
  return [isSame(common, box[dimension]) ? box : { ...box, [dimension]: common }];
}

function isSame(a: Ranges, b: Ranges): boolean {
  return (
    a === b ||
    (a.length === b.length && a.every(([first, last], i) => first === b[i]![0] && last === b[i]![1]))
  );
}

export function overlap(a: Box, b: Partial<Box>): Box[] {
  let common = [a];
  for (const dimension of DIMENSIONS) {
    const ranges = b[dimension];
    if (common[0] && ranges && ranges !== a[dimension]) common = narrow(common[0], dimension, ranges);
  }
  return common;
}

function without(box: Box, hole: Box): Box[] {
  const [common] = overlap(box, hole);
  if (!common) return [box];
  const pieces: Box[] = [];
  let rest = box;
  for (const dimension of DIMENSIONS.filter((each) => common[each] !== box[each])) {
    pieces.push({ ...rest, [dimension]: subtract(box[dimension], common[dimension]) });
    rest = { ...rest, [dimension]: common[dimension] };
  }
  return pieces;
}

/** Past this many pieces, further holes stay filled, so the result may be too large but never too small. */
const MOST_PIECES = 64;

export function exclude(boxes: readonly Box[], holes: readonly Box[]): Box[] {
  let rest = [...boxes];
  for (const hole of holes) {
    const pieces = rest.flatMap((box) => without(box, hole));
    if (pieces.length <= Math.max(MOST_PIECES, rest.length)) rest = pieces;
  }
  return rest;
}

/** The smallest box that takes in all of these. */
export function hull(boxes: readonly Box[]): Box {
  const entries = DIMENSIONS.map((each) => [each, union(boxes.flatMap((box) => box[each]))]);
  return Object.fromEntries(entries) as Box;
}

/** One box for two, if that takes in nothing more. */
export function join(a: Box, b: Box): Box | undefined {
  const different = DIMENSIONS.filter((each) => !isSame(a[each], b[each]));
  const [first] = different;
  if (!first) return a;
  if (different.length === 1) return { ...a, [first]: union([...a[first], ...b[first]]) };
  const holds = (outer: Box, inner: Box): boolean =>
    different.every((each) => subtract(inner[each], outer[each]).length === 0);
  if (holds(a, b)) return a;
  return holds(b, a) ? b : undefined;
}

/** Joins items wherever `joinItems` can. */
export function compact<Item>(
  items: Iterable<Item>,
  joinItems: (a: Item, b: Item) => Item | undefined,
): Item[] {
  const kept: Item[] = [];
  for (let item of items) {
    for (let index = kept.length - 1; index >= 0; index--) {
      const joined = joinItems(kept[index]!, item);
      if (!joined) continue;
      item = joined;
      kept.splice(index, 1);
      index = kept.length;
    }
    kept.push(item);
  }
  return kept;
}
