// The EndpointSlices of one Service. Nearly every Service has a few, and an array is the smallest way to keep them.
// Thousands go in a map, because copying the array for each of them would take quadratic time.

import type { SliceRecord } from '../kube/records.js';

const MAP_FROM = 64;

export type SliceSet = readonly SliceRecord[] | Map<string, SliceRecord>;

/** Keep the result in place of `slices`, which must not hold a slice of that name. */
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

/** Later changes to the set leave this array as it is. */
export function slicesIn(slices: SliceSet): readonly SliceRecord[] {
  return slices instanceof Map ? [...slices.values()] : slices;
}
