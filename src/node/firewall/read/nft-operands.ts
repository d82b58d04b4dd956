// Describes what an nftables register holds, and converts a test of the register to matches. A register's
// bytes are taken as one big-endian number, as in the kernel's comparisons.
import type { Family } from '../../../support/address.js';
import { includes, type Range, type Ranges } from '../ranges.js';
import { Trait, type Field, type Match, type State } from '../rules.js';
import {
  addressBase,
  allOnes,
  anyOf,
  hostBits,
  NEVER,
  not,
  opaque,
  tcpFlagsMatch,
  valueIn,
} from './matches.js';
import { STATE_BITS } from './xt-matches.js';

/** Where a register's value was loaded from. */
export type Source =
  /** The first bytes, or all, of a field that is `size` bytes long. Only an address has a family. */
  | { readonly kind: 'field'; readonly field: Field; readonly size: number; readonly family?: Family }
  /** Neighbouring fields, loaded at once. */
  | { readonly kind: 'fields'; readonly parts: readonly Operand[] }
  | { readonly kind: 'deviceName' | 'deviceIndex'; readonly side: 'in' | 'out' }
  | { readonly kind: 'addressType'; readonly field: 'source' | 'destination' }
  | { readonly kind: 'constant'; readonly value: bigint }
  | {
      readonly kind:
        'mark' | 'user' | 'state' | 'status' | 'direction' | 'family' | 'etherType' | 'tcpFlags' | 'opaque';
    };

/** A register's content, whose value is (source & mask) ^ xor. */
export interface Operand {
  readonly source: Source;
  readonly length: number;
  /** The traits of the opaque match that is used if a test of this operand cannot be expressed exactly. */
  readonly traits: number;
  readonly mask: bigint;
  readonly xor: bigint;
}

export const operand = (source: Source, length: number, traits = 0): Operand => ({
  source,
  length,
  traits,
  mask: allOnes(length),
  xor: 0n,
});

export const opaqueOperand = (length: number, traits: number): Operand =>
  operand({ kind: 'opaque' }, length, traits);

/** The first `length` bytes of an operand. */
export function shortened(whole: Operand, length: number): Operand {
  if (length === whole.length) return whole;
  const { source, traits, mask, xor } = whole;
  if (length > whole.length || (source.kind !== 'field' && source.kind !== 'deviceName'))
    return opaqueOperand(length, traits);
  const dropped = BigInt(8 * (whole.length - length));
  return { source, length, traits, mask: mask >> dropped, xor: xor >> dropped };
}

/** Converts between a 32-bit number in host order and the register that holds it. */
export function swap32(value: bigint | number): number {
  const word = Number(value);
  return ((word << 24) | ((word & 0xff00) << 8) | ((word >> 8) & 0xff00) | (word >>> 24)) >>> 0;
}

/** Every value in the ranges, if they are few enough to list. */
function valuesOf(ranges: Ranges): bigint[] | undefined {
  if (ranges.some(([first, last]) => last - first > 255n)) return undefined;
  return ranges.flatMap(([first, last]) =>
    Array.from({ length: Number(last - first) + 1 }, (_, index) => first + BigInt(index)),
  );
}

function fieldMatches(
  { field, size, family }: Source & { kind: 'field' },
  { length, mask, xor }: Operand,
  ranges: Ranges,
): readonly Match[] | undefined {
  if (length === size && !family && mask === allOnes(length) && xor === 0n) return valueIn(field, ranges);
  const hosts = hostBits(mask, length);
  if (hosts === undefined || xor !== 0n) return undefined;
  const [unloaded, base] = [BigInt(8 * (size - length)), family ? addressBase(family) : 0n];
  const values: [bigint, bigint][] = [];
  for (const [low, high] of ranges) {
    const first = base + (((low + hosts) & ~hosts) << unloaded);
    const last = base + (((high | hosts) + 1n) << unloaded) - 1n;
    const previous = values.at(-1);
    if (first > last) continue;
    if (previous && previous[1] + 1n >= first) previous[1] = last;
    else values.push([first, last]);
  }
  return valueIn(field, values);
}

function partMatches(parts: readonly Operand[], { length, mask, xor }: Operand, value: bigint): Match[] {
  let after = length;
  return parts.flatMap((part) => {
    after -= part.length;
    const slice = (whole: bigint): bigint => (whole >> BigInt(8 * after)) & allOnes(part.length);
    return matchesOf({ ...part, mask: slice(mask), xor: slice(xor) }, [[slice(value), slice(value)]]);
  });
}

function deviceNameOf([first, last]: Range, length: number): string | undefined {
  const bytes = Buffer.from(first.toString(16).padStart(2 * length, '0'), 'hex');
  const end = bytes.includes(0) ? bytes.indexOf(0) : length;
  const name = bytes.toString('utf8', 0, end);
  if (last === (first | allOnes(length - end))) return `${name}*`;
  return first === last && name !== '' && !name.endsWith('*') ? name : undefined;
}

const STATUS = { snat: 0x10, dnat: 0x20, anyNat: 0x1b0 };

function statusMatches(mask: number, holds: (status: number) => boolean): readonly Match[] {
  if (mask & ~(STATUS.snat | STATUS.dnat))
    return [opaque(Trait.PER_CONNECTION | (mask & STATUS.anyNat ? Trait.READS_NAT : 0))];
  const bits = (['dnat', 'snat'] as const).filter((bit) => mask & STATUS[bit]);
  const has = (...states: State[]): Match[] => [{ kind: 'state', states }];
  const combinations = [0, STATUS.snat, STATUS.dnat, STATUS.snat | STATUS.dnat].filter(
    (status) => !(status & ~mask),
  );
  if (bits.length > 0 && combinations.every((status) => holds(status) === (status !== 0)))
    return has(...bits);
  return anyOf(
    combinations
      .filter(holds)
      .map((status) => bits.flatMap((bit) => (status & STATUS[bit] ? has(bit) : not(has(bit))))),
  );
}

/** The matches for a property that has only two values, given whether the test holds for each. */
function either(holdsForOne: boolean, holdsForOther: boolean, one: Match, other: Match): Match[] {
  if (holdsForOne === holdsForOther) return holdsForOne ? [] : [NEVER];
  return [holdsForOne ? one : other];
}

const IS_IPV4: Match = { kind: 'family', family: 'IPv4' };
const IS_IPV6: Match = { kind: 'family', family: 'IPv6' };
const IS_REPLY: Match = { kind: 'state', states: ['reply'] };
const ROUTE_TYPE = { unicast: 1, local: 2, anycast: 4, blackhole: 6, unreachable: 7, prohibit: 8 };

function exactMatches(tested: Operand, ranges: Ranges, isInverted: boolean): readonly Match[] | undefined {
  const { source, length, mask, xor } = tested;
  const holds = (value: number): boolean => includes(ranges, (BigInt(value) & mask) ^ xor) !== isInverted;
  const signed = (matches: readonly Match[] | undefined) => (matches && isInverted ? not(matches) : matches);
  const anyValue = (make: (value: bigint) => Match[]) => {
    const values = valuesOf(ranges);
    return signed(values && anyOf(values.map(make)));
  };
  switch (source.kind) {
    case 'field':
      return signed(fieldMatches(source, tested, ranges));
    case 'fields':
      return anyValue((value) => partMatches(source.parts, tested, value));
    case 'mark':
      return anyValue((value) => [{ kind: 'mark', mask: swap32(mask), value: swap32(value ^ xor) }]);
    case 'user': {
      const isZero = ranges.length === 1 && ranges[0]![1] === 0n && mask === allOnes(length) && xor === 0n;
      return isZero ? signed([{ kind: 'root' }]) : undefined;
    }
    case 'deviceName':
    case 'deviceIndex': {
      if (mask !== allOnes(length) || xor !== 0n) return undefined;
      const devices =
        source.kind === 'deviceName'
          ? ranges.map((range) => deviceNameOf(range, length))
          : valuesOf(ranges)?.map(swap32);
      if (!devices || devices.some((device) => !device)) return undefined;
      return signed([{ kind: 'device', side: source.side, devices: devices as (string | number)[] }]);
    }
    case 'state': {
      const states = STATE_BITS.filter(([, bit]) => holds(swap32(bit))).map(([state]) => state);
      return [states.length > 0 ? { kind: 'state', states } : NEVER];
    }
    case 'status':
      return statusMatches(swap32(mask), (status) => holds(swap32(status)));
    case 'direction':
      return either(holds(1), holds(0), IS_REPLY, { ...IS_REPLY, negated: true });
    case 'family':
      return either(holds(2), holds(10), IS_IPV4, IS_IPV6);
    case 'etherType': {
      // A VLAN tag may have either family behind it.
      const family = either(holds(0x0800), holds(0x86dd), IS_IPV4, IS_IPV6);
      return holds(0x8100) || holds(0x88a8) ? undefined : family;
    }
    case 'tcpFlags':
      return [tcpFlagsMatch(holds)];
    case 'addressType': {
      const { local, ...others } = ROUTE_TYPE;
      const outcomes = new Set(Object.values(others).map((type) => holds(swap32(type))));
      const isLocal: Match = { kind: 'local', field: source.field };
      if (outcomes.size > 1) return undefined;
      // Translation does not change whether an address is a broadcast or multicast one.
      if (outcomes.has(holds(swap32(local)))) return [opaque(0)];
      return outcomes.has(false) ? [isLocal] : not([isLocal]);
    }
    default:
      return undefined;
  }
}

/** The matches for "the operand is in these ranges", or for the opposite if `isInverted`. */
export function matchesOf(tested: Operand, ranges: Ranges, isInverted = false): readonly Match[] {
  if (ranges.length === 0) return isInverted ? [] : [NEVER];
  return exactMatches(tested, ranges, isInverted) ?? [opaque(tested.traits)];
}
