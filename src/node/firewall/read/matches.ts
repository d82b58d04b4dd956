// Constructors for matches. The decoders all share them, so that equal rules give equal matches.
import type { Family } from '../../../support/address.js';
import { ADDRESSES, type Ranges } from '../ranges.js';
import { READS_ANYTHING, Trait, type Field, type Match } from '../rules.js';

export const UNKNOWN_TRAITS = READS_ANYTHING | Trait.PER_PACKET;
export const NEVER: Match = { kind: 'any', alternatives: [] };

export const opaque = (traits: number): Match => ({ kind: 'opaque', traits });

export const isNever = (match: Match): boolean =>
  match.kind === 'any' && match.alternatives.length === 0 && !match.negated;

/** Negates a list of matches. A list holds if all of its matches do, so an empty list always holds. */
export function not(matches: readonly Match[]): readonly Match[] {
  if (matches.some(isNever)) return [];
  const [first] = matches;
  if (!first) return [NEVER];
  if (matches.length > 1) return [{ kind: 'any', alternatives: [matches], negated: true }];
  if (first.kind === 'opaque') return [opaque(first.traits)];
  const { negated, ...test } = first;
  return [negated ? test : { ...test, negated: true }];
}

export const notIf = (isInverted: boolean | number, matches: readonly Match[]): readonly Match[] =>
  isInverted ? not(matches) : matches;

export function anyOf(alternatives: readonly (readonly Match[])[]): readonly Match[] {
  const possible = alternatives.filter((matches) => !matches.some(isNever));
  if (possible.some((matches) => matches.length === 0)) return [];
  return possible.length === 1 ? possible[0]! : [{ kind: 'any', alternatives: possible }];
}

export const valueIn = (field: Field, ranges: Ranges): readonly Match[] =>
  ranges.length === 0 ? [NEVER] : [{ kind: 'value', field, ranges }];

/** What to add to the bytes of an address to get its number. */
export const addressBase = (family: Family): bigint => (family === 'IPv4' ? ADDRESSES.IPv4[0]![0] : 0n);

const ALL_ONES: bigint[] = [];

export const allOnes = (bytes: number): bigint => (ALL_ONES[bytes] ??= (1n << BigInt(8 * bytes)) - 1n);

/** The bits that a mask leaves out, if it is a prefix. */
export function hostBits(mask: bigint, bytes: number): bigint | undefined {
  const hosts = allOnes(bytes) ^ mask;
  return (hosts & (hosts + 1n)) === 0n ? hosts : undefined;
}

/** The flags of data and ACK packets: ACK with any of PSH, URG, ECE and CWR. */
const ORDINARY_TCP_FLAGS = Array.from({ length: 256 }, (_, flags) => flags).filter(
  (flags) => (flags & 0x17) === 0x10,
);

/** Stands for a test that no data or ACK packet passes. RuleBuilder recognises this object by its identity. */
export const UNUSUAL_TCP_FLAGS = opaque(Trait.PER_CONNECTION);

export function tcpFlagsMatch(holds: (flags: number) => boolean): Match {
  const passing = ORDINARY_TCP_FLAGS.filter(holds).length;
  if (passing === 0) return UNUSUAL_TCP_FLAGS;
  return opaque(passing === ORDINARY_TCP_FLAGS.length ? Trait.PER_CONNECTION : Trait.PER_PACKET);
}

/** The maximum segment size, window scale and SACK-permitted options come only with a SYN. */
export const traitsOfTcpOption = (option: number): number =>
  option >= 2 && option <= 4 ? Trait.PER_CONNECTION : Trait.PER_PACKET;
