// Boxes, in which the firewall analysis describes sets of Service flows, and the set operations on them.
import type { Family } from '../../support/address.js';
import { ADDRESSES, covers, includes, intersect, subtract, union, type Ranges } from './ranges.js';

/** The properties of a flow. The last four are 0 for no and 1 for yes. `device` is as in struct region. */
const DIMENSIONS = [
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
  'byRoot',
] as const;

export type Dimension = (typeof DIMENSIONS)[number];
/**
 * A set of flows, given as the allowed values of each dimension. A flow is in the box if every one of its
 * properties has an allowed value: for example, TCP from 10.0.0.0/8 to port 80 or 443 of any frontend. An
 * operation whose result may be empty, or may need several boxes, returns a list.
 */
export type Box = Readonly<Record<Dimension, Ranges>>;

export const familyIn = ({ frontend }: Box): Family =>
  includes(ADDRESSES.IPv4, frontend[0]![0]) ? 'IPv4' : 'IPv6';

/** The fields are copied one by one, because a spread with a computed key is several times slower. */
function changed(box: Box, dimension: Dimension, ranges: Ranges): Box {
  const copy = {
    device: box.device,
    protocol: box.protocol,
    client: box.client,
    frontend: box.frontend,
    frontendPort: box.frontendPort,
    backend: box.backend,
    backendPort: box.backendPort,
    frontendIsLocal: box.frontendIsLocal,
    backendIsLocal: box.backendIsLocal,
    masquerades: box.masquerades,
    byRoot: box.byRoot,
  };
  copy[dimension] = ranges;
  return copy;
}

/** The part of a box whose dimension lies in those ranges, if there is one. */
export function narrow(box: Box, dimension: Dimension, ranges: Ranges): Box[] {
  const common = intersect(box[dimension], ranges);
  if (common.length === 0) return [];
  return [isSame(common, box[dimension]) ? box : changed(box, dimension, common)];
}

function isSame(a: Ranges, b: Ranges): boolean {
  return (
    a === b ||
    (a.length === b.length && a.every(([first, last], i) => first === b[i]![0] && last === b[i]![1]))
  );
}

/** The flows that are in both boxes. A dimension that `b` omits is not restricted. */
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
    pieces.push(changed(rest, dimension, subtract(box[dimension], common[dimension])));
    rest = changed(rest, dimension, common[dimension]);
  }
  return pieces;
}

const MAX_PIECES = 64;

/**
 * Subtracts the holes from the boxes. A hole that would make too many pieces is skipped, so the result may be
 * too large but is never too small.
 */
export function cutOut(boxes: readonly Box[], holes: readonly Box[]): { rest: Box[]; isExact: boolean } {
  let [rest, isExact] = [[...boxes], true];
  for (const hole of holes) {
    const pieces = rest.flatMap((box) => without(box, hole));
    if (pieces.length <= Math.max(MAX_PIECES, rest.length)) rest = pieces;
    else isExact = false;
  }
  return { rest, isExact };
}

export const exclude = (boxes: readonly Box[], holes: readonly Box[]): Box[] => cutOut(boxes, holes).rest;

/** The smallest box that contains all of these. */
export function hull(boxes: readonly Box[]): Box {
  let whole = boxes[0]!;
  for (const dimension of DIMENSIONS) {
    const distinct = new Set(boxes.map((box) => box[dimension]));
    if (distinct.size > 1) whole = changed(whole, dimension, union([...distinct].flat()));
  }
  return whole;
}

/** The union of two boxes, if it is exactly one box. */
export function join(a: Box, b: Box): Box | undefined {
  const different = DIMENSIONS.filter((each) => !isSame(a[each], b[each]));
  const [first] = different;
  if (!first) return a;
  if (different.length === 1) return changed(a, first, union([...a[first], ...b[first]]));
  const holds = (outer: Box, inner: Box): boolean =>
    different.every((each) => covers(outer[each], inner[each]));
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
