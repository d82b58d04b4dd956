// Widens a box so that it needs fewer regions, while adding as few flows as possible.
import type { Box, Dimension } from './boxes.js';
import { union, type Range, type Ranges } from './ranges.js';

/** A region has a single range in each of these dimensions. */
export const RANGED = ['device', 'frontendPort', 'backendPort', 'client', 'frontend', 'backend'] as const;

export const regionCountOf = (box: Box): number =>
  RANGED.reduce((count, each) => count * box[each].length, 1);

const widthOf = ([first, last]: Range): bigint => last - first + 1n;
const sumOf = (ranges: Ranges): bigint => ranges.reduce((sum, range) => sum + widthOf(range), 0n);
const gapsOf = (ranges: Ranges): Range[] =>
  ranges.slice(1).map(([first], index) => [ranges[index]![1] + 1n, first - 1n]);

/** Closes the gaps in each dimension that is mostly covered, as happens after a list of rules for single values. */
export function withoutExceptions(box: Box, dimensions: readonly Dimension[] = RANGED): Box {
  return dimensions.reduce((wider, each) => {
    const [ranges, gaps] = [box[each], gapsOf(box[each])];
    const isMost = gaps.length > 0 && sumOf(gaps) < sumOf(ranges);
    return isMost ? { ...wider, [each]: [[ranges[0]![0], ranges.at(-1)![1]]] } : wider;
  }, box);
}

/** Closes the narrower half of the gaps in the dimension that has the most. */
export function halved(box: Box): Box {
  const most = RANGED.reduce((a, b) => (box[a].length >= box[b].length ? a : b));
  const gaps = gapsOf(box[most]).sort((a, b) => Number(widthOf(a) - widthOf(b)));
  return { ...box, [most]: union([...box[most], ...gaps.slice(0, Math.ceil(gaps.length / 2))]) };
}
