// The EndpointSlices of one Service. Nearly every Service has only a few, which take least memory in an array. A
// large set becomes a Map, because copying the array for each of thousands of slices would take quadratic time.

import type { SliceRecord } from '../kube/records.js';

const MAP_FROM = 64;

export type SliceSet = readonly SliceRecord[] | Map<string, SliceRecord>;

/** Use the result in place of `slices`, which must not already hold a slice of that name. */
export function withSlice(slices: SliceSet, slice: SliceRecord): SliceSet {
  if (slices instanceof Map) return slices.set(slice.name, slice);
  const all = slices.concat(slice);
  return all.length < MAP_FROM ? all : new Map(all.map((each) => [each.name, each]));
}

export function withoutSlice(slices: SliceSet, name: string): SliceSet {
  if (!(slices instanceof Map)) return slices.filter((slice) => slice.name !== name);
  slices.delete(name);
  return slices;
}

export function isEmpty(slices: SliceSet): boolean {
  return (slices instanceof Map ? slices.size : slices.length) === 0;
}

/** Returns an array that later changes to the set do not affect. */
export function slicesIn(slices: SliceSet): readonly SliceRecord[] {
  return slices instanceof Map ? [...slices.values()] : slices;
}
