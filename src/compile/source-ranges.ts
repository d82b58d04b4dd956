// Compiles the limits on a frontend's clients: loadBalancerSourceRanges and veer.io/source-ranges.

import * as layout from '../layout/layout.generated.js';
import { FrontendFlag, FrontendKind, Outside, RangeScope } from '../layout/layout.generated.js';
import type { Frontend } from '../model/plan.js';
import type { OutsideRanges } from '../model/source-ranges.js';
import { familyOf, type Cidr } from '../support/address.js';
import { rangesIdOf } from './ids.js';
import { idAt, readRow, rowOf, type Entries, type Row } from './rows.js';

const RANGE_PREFIX_BITS = (layout.rangeKey.offsets.address - 4) * 8;
const RANGE_VALUE = '\x01\0\0\0';
const NONE: readonly Cidr[] = [];

/** The prefix length within the 128 bits that an address takes in a map. */
export function mappedPrefixLength({ address, prefixLength }: Cidr): number {
  return familyOf(address) === 'IPv4' ? 96 + prefixLength : prefixLength;
}

export function rangeRows(
  rangesId: bigint,
  ranges: readonly Cidr[],
  scope: RangeScope = RangeScope.ALL,
): Row[] {
  return ranges.map((range) => {
    const prefixLength = RANGE_PREFIX_BITS + mappedPrefixLength(range);
    return rowOf(layout.rangeKey, { prefixLength, scope, rangesId, address: range.address }) + RANGE_VALUE;
  });
}

export type Limits = Pick<layout.Frontend, 'rangesId' | 'outside' | 'flags'>;

const UNLIMITED: Limits = { rangesId: 0n, outside: Outside.OPEN, flags: 0 };

/** Returns a function that gives a frontend's fields, and adds the ranges that they refer to to `output`. */
export function limitsCompiler(
  output: { ranges: Row[] },
  fullName: string,
  outsideRanges: OutsideRanges | undefined,
): (frontend: Frontend) => Limits {
  // A Service's frontends share a few lists, and hashing a long one is slow.
  const known: { all: readonly Cidr[]; outside: readonly Cidr[]; id: bigint }[] = [];
  const idOf = (all: readonly Cidr[], outside: readonly Cidr[]): bigint => {
    if (all.length + outside.length === 0) return 0n;
    let id = known.find((each) => each.all === all && each.outside === outside)?.id;
    if (id === undefined) {
      known.push({ all, outside, id: (id = rangesIdOf(fullName, all, outside)) });
      const rows = [...rangeRows(id, all), ...rangeRows(id, outside, RangeScope.OUTSIDE)];
      output.ranges = [...new Set([...output.ranges, ...rows])];
    }
    return id;
  };
  return ({ kind, address, sourceRanges }) => {
    const outside = kind === 'clusterIP' ? undefined : outsideRanges?.[familyOf(address)];
    if (!outside && sourceRanges.length === 0) return UNLIMITED;
    return {
      rangesId: idOf(sourceRanges.length > 0 ? sourceRanges : NONE, outside ?? NONE),
      outside: !outside ? Outside.OPEN : outside.length > 0 ? Outside.IN_RANGES : Outside.CLOSED,
      flags: sourceRanges.length === 0 ? FrontendFlag.ONLY_OUTSIDE_RANGES : 0,
    };
  };
}

/** Equal for two frontends' rows that admit the same outside clients by veer.io/source-ranges. */
export function outsideLimitOf(row: Row): string {
  const { outside, rangesId } = layout.frontend.offsets;
  return row.charCodeAt(outside) === Outside.IN_RANGES ? idAt(row, rangesId) : row.charAt(outside);
}

/**
 * For a Service that keeps old entries: closes to outside clients each frontend that might admit one whom `wanted`
 * bars. That needs no room in any map. Undefined if there is no such frontend.
 */
export function closedToOutside(entries: Entries, wanted: OutsideRanges): Entries | undefined {
  const stillListed = new Set(
    rangeRows(
      0n,
      Object.values(wanted).flatMap((ranges) => ranges ?? []),
    ),
  );
  const outdatedIds = new Set<bigint>();
  for (const row of entries.ranges) {
    const { scope, rangesId, prefixLength, address } = readRow(layout.rangeKey, row);
    const bare = rowOf(layout.rangeKey, { prefixLength, address }) + RANGE_VALUE;
    if (scope === RangeScope.OUTSIDE && !stillListed.has(bare)) outdatedIds.add(rangesId);
  }
  const at = layout.frontend.offsets.outside;
  const frontends = entries.frontends.map((row) => {
    const { key, serviceId, kind, outside, rangesId } = readRow(layout.frontend, row);
    if (serviceId === 0n || kind === FrontendKind.CLUSTER_IP || !wanted[familyOf(key.address)]) return row;
    if (outside !== Outside.OPEN && !outdatedIds.has(rangesId)) return row;
    return row.slice(0, at) + String.fromCharCode(Outside.CLOSED) + row.slice(at + 1);
  });
  return frontends.some((row, index) => row !== entries.frontends[index])
    ? { ...entries, frontends }
    : undefined;
}
