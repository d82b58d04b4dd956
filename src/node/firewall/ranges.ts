// Sets of numbers, such as addresses or ports, as sorted ranges that neither overlap nor touch.
import { ADDRESS_BYTES, familyOf, writeAddress, type Cidr, type Family } from '../../support/address.js';

/** Both ends are included. */
export type Range = readonly [first: bigint, last: bigint];
export type Ranges = readonly Range[];

const LARGEST = (1n << 128n) - 1n;
const V4_MAPPED = 0xffffn << 32n;

/** Addresses are 128-bit numbers, with IPv4 mapped into ::ffff:0:0/96 as in the maps. */
export const ADDRESSES: Readonly<Record<Family, Ranges>> = {
  IPv4: [[V4_MAPPED, V4_MAPPED + 0xffff_ffffn]],
  IPv6: [
    [0n, V4_MAPPED - 1n],
    [V4_MAPPED + (1n << 32n), LARGEST],
  ],
};

export const only = (value: bigint | number): Ranges => [[BigInt(value), BigInt(value)]];

export function numberOf(address: string): bigint {
  const bytes = Buffer.alloc(ADDRESS_BYTES);
  writeAddress(bytes, 0, address);
  return (bytes.readBigUInt64BE(0) << 64n) | bytes.readBigUInt64BE(8);
}

export function rangeOf({ address, prefixLength }: Cidr): Range {
  const hosts = (1n << BigInt((familyOf(address) === 'IPv4' ? 32 : 128) - prefixLength)) - 1n;
  return [numberOf(address) & ~hosts, numberOf(address) | hosts];
}

/** Sorts and merges ranges that come in any order. */
export function union(ranges: Iterable<Range>): Ranges {
  const merged: [bigint, bigint][] = [];
  for (const [first, last] of [...ranges].sort(([a], [b]) => (a < b ? -1 : Number(a > b)))) {
    const previous = merged.at(-1);
    if (!previous || first > previous[1] + 1n) merged.push([first, last]);
    else if (last > previous[1]) previous[1] = last;
  }
  return merged;
}

export const rangesOfAddresses = (addresses: Iterable<string>): Ranges =>
  union([...addresses].flatMap((address) => only(numberOf(address))));

export function intersect(a: Ranges, b: Ranges): Ranges {
  const common: Range[] = [];
  for (let i = 0, j = 0; i < a.length && j < b.length;) {
    const [[aFirst, aLast], [bFirst, bLast]] = [a[i]!, b[j]!];
    const [first, last] = [aFirst > bFirst ? aFirst : bFirst, aLast < bLast ? aLast : bLast];
    if (first <= last) common.push([first, last]);
    if (aLast < bLast) i++;
    else j++;
  }
  return common;
}

export function complement(ranges: Ranges): Ranges {
  const gaps: Range[] = [];
  let next = 0n;
  for (const [first, last] of ranges) {
    if (first > next) gaps.push([next, first - 1n]);
    next = last + 1n;
  }
  return next <= LARGEST ? [...gaps, [next, LARGEST]] : gaps;
}

export const covers = (outer: Ranges, inner: Ranges): boolean =>
  inner.every(([first, last]) => outer.some((range) => range[0] <= first && last <= range[1]));

export const subtract = (a: Ranges, b: Ranges): Ranges => intersect(a, complement(b));

export const includes = (ranges: Ranges, value: bigint): boolean =>
  ranges.some(([first, last]) => first <= value && value <= last);

export const sizeOf = (ranges: Ranges): bigint =>
  ranges.reduce((count, [first, last]) => count + last - first + 1n, 0n);
