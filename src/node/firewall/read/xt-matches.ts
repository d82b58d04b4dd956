// Decodes the matches of x_tables, which legacy iptables and iptables-nft share. Each has a struct in
// linux/netfilter/xt_NAME.h, whose numbers are in host order.
import type { Family } from '../../../support/address.js';
import { only, union, type Range } from '../ranges.js';
import { Trait, traitsOfValue, type Field, type Match, type State } from '../rules.js';
import { bigEndian, textAt } from './attributes.js';
import type { RuleBuilder } from './builder.js';
import {
  addressBase,
  anyOf,
  hostBits,
  NEVER,
  notIf,
  opaque,
  tcpFlagsMatch,
  traitsOfTcpOption,
  UNKNOWN_TRAITS,
  valueIn,
} from './matches.js';

const { READS_SOURCE, READS_DESTINATION, READS_DEVICE, PER_PACKET, PER_CONNECTION } = Trait;

export interface Extension {
  readonly name: string;
  readonly revision: number;
  readonly info: Buffer;
  readonly family: Family;
}

const addressBytes = (family: Family): number => (family === 'IPv4' ? 4 : 16);

export const addressAt = (bytes: Buffer, at: number, family: Family): bigint =>
  addressBase(family) + bigEndian(bytes, at, addressBytes(family));

export function maskedAddress(
  field: Field,
  family: Family,
  bytes: Buffer,
  at: number,
  maskAt: number,
): readonly Match[] {
  const mask = bigEndian(bytes, maskAt, addressBytes(family));
  if (mask === 0n) return [];
  const hosts = hostBits(mask, addressBytes(family));
  if (hosts === undefined) return [opaque(traitsOfValue(field))];
  const address = addressAt(bytes, at, family);
  return valueIn(field, [[address & ~hosts, address | hosts]]);
}

function portsBetween(field: Field, first: number, last: number): readonly Match[] {
  if (first === 0 && last === 0xffff) return [];
  return valueIn(field, first > last ? [] : [[BigInt(first), BigInt(last)]]);
}

const portsAt = (field: Field, info: Buffer, at: number): readonly Match[] =>
  portsBetween(field, info.readUInt16LE(at), info.readUInt16LE(at + 2));

const portPair = (info: Buffer, inverted: number): Match[] => [
  ...notIf(inverted & 1, portsAt('sourcePort', info, 0)),
  ...notIf(inverted & 2, portsAt('destinationPort', info, 4)),
];

function tcp({ info }: Extension): Match[] {
  const [option = 0, mask = 0, expected = 0, inverted = 0] = info.subarray(8, 12);
  const matches = portPair(info, inverted);
  if (mask || expected || inverted & 4) {
    matches.push(tcpFlagsMatch((flags) => ((flags & mask) === expected) !== Boolean(inverted & 4)));
  }
  if (option) matches.push(opaque(traitsOfTcpOption(option)));
  return matches;
}

function sctp({ info }: Extension): Match[] {
  const [flags, inverted] = [info.readUInt32LE(284), info.readUInt32LE(288)];
  return [
    ...(flags & 1 ? notIf(inverted & 1, portsAt('sourcePort', info, 4)) : []),
    ...(flags & 2 ? notIf(inverted & 2, portsAt('destinationPort', info, 0)) : []),
    ...(flags & 4 ? [opaque(PER_PACKET)] : []),
  ];
}

function multiport({ info, revision }: Extension): readonly Match[] {
  const port = (index: number): bigint => BigInt(info.readUInt16LE(2 + 2 * index));
  const ranges: Range[] = [];
  for (let index = 0; index < info.readUInt8(1); index++) {
    const startsRange = revision > 0 && info.readUInt8(32 + index);
    ranges.push([port(index), port(startsRange ? ++index : index)]);
  }
  const sides = [valueIn('sourcePort', union(ranges)), valueIn('destinationPort', union(ranges))];
  return notIf(revision > 0 && info.readUInt8(47), sides[info.readUInt8(0)] ?? anyOf(sides));
}

function iprange({ info, family }: Extension): Match[] {
  const flags = info.readUInt8(64);
  return (['source', 'destination'] as const).flatMap((field, side) => {
    if (!(flags & (1 << side))) return [];
    const [first, last] = [addressAt(info, 32 * side, family), addressAt(info, 32 * side + 16, family)];
    return notIf(flags & (0x10 << side), valueIn(field, first > last ? [] : [[first, last]]));
  });
}

const ADDRESS_TYPE = { local: 4, broadcastOrMulticast: 8 | 32 };

function addrtype({ info, revision }: Extension): Match[] {
  const flags = revision > 0 ? info.readUInt32LE(4) : info.readUInt32LE(4) | (info.readUInt32LE(8) << 1);
  return (['source', 'destination'] as const).flatMap((field, side) => {
    const types = info.readUInt16LE(2 * side);
    if (types === 0) return [];
    const isInverted = flags & (1 << side);
    if (types === ADDRESS_TYPE.local && !(flags & 12)) return notIf(isInverted, [{ kind: 'local', field }]);
    // Translation does not change whether an address is a broadcast or multicast one.
    if (!(types & ~ADDRESS_TYPE.broadcastOrMulticast)) return [opaque(0)];
    return [opaque((side ? READS_DESTINATION : READS_SOURCE) | (flags & 8 ? READS_DEVICE : 0))];
  });
}

type StateBits = readonly (readonly [State, number])[];
const COMMON_STATES: StateBits = [
  ['new', 8],
  ['established', 2],
  ['related', 4],
  ['invalid', 1],
];
/** nftables uses these too. */
export const STATE_BITS: StateBits = [...COMMON_STATES, ['untracked', 64]];
const CONNTRACK_STATE_BITS: StateBits = [...COMMON_STATES, ['untracked', 256], ['dnat', 128], ['snat', 64]];

function statesIn(bits: StateBits, mask: number): Match[] {
  const states = bits.filter(([, bit]) => mask & bit).map(([state]) => state);
  return [states.length > 0 ? { kind: 'state', states } : NEVER];
}

const TUPLE_FIELDS = ['originalSource', 'originalDestination', 'replySource', 'replyDestination'] as const;

function conntrack({ info, revision, family }: Extension): Match[] {
  const [flags, inverted] = [info.readUInt16LE(146), info.readUInt16LE(148)];
  const matches: Match[] = [];
  const add = (bit: number, make: () => readonly Match[]): void => {
    if (flags & bit) matches.push(...notIf(inverted & bit, make()));
  };
  add(1, () => statesIn(CONNTRACK_STATE_BITS, revision > 1 ? info.readUInt16LE(150) : info.readUInt8(150)));
  add(2, () => valueIn('protocol', only(info.readUInt16LE(136))));
  TUPLE_FIELDS.forEach((field, index) => {
    add(4 << index, () => maskedAddress(field, family, info, 32 * index, 32 * index + 16));
    add(256 << index, () => {
      const at = 138 + 2 * index;
      if (revision < 3) return valueIn(`${field}Port`, only(info.readUInt16BE(at)));
      return portsBetween(`${field}Port`, info.readUInt16LE(at), info.readUInt16LE(at + 16));
    });
  });
  // The status bits that iptables can name say nothing of NAT.
  add(64, () => [opaque(PER_CONNECTION)]);
  add(128, () => [opaque(PER_PACKET)]);
  add(4096, () => [{ kind: 'state', states: ['reply'], negated: true }]);
  return matches;
}

const IPSET_RETURN_NOMATCH = 1 << 7;

function set({ info, revision }: Extension, rule: RuleBuilder): readonly Match[] {
  if (revision === 0) return [opaque(READS_SOURCE | READS_DESTINATION | READS_DEVICE | PER_CONNECTION)];
  const [index, dimensions, flags] = [info.readUInt16LE(0), info.readUInt8(2), info.readUInt8(3)];
  let traits = 0;
  for (let dimension = 1; dimension <= dimensions; dimension++) {
    // Past the first, a dimension may be a device.
    traits |=
      flags & (1 << dimension) ? READS_SOURCE : READS_DESTINATION | (dimension > 1 ? READS_DEVICE : 0);
  }
  const counterTests = revision < 3 ? [] : revision === 3 ? [8, 24] : [16, 32];
  if (counterTests.some((at) => info.readUInt8(at))) return [opaque(traits | PER_PACKET)];
  const options = revision < 3 ? flags : info.readUInt32LE(40);
  // Any dimension may be a port, and a source dimension may also be a MAC address.
  const varying = traits & READS_SOURCE ? PER_CONNECTION : Trait.SPLITS_DESTINATION_PORTS;
  if (dimensions !== 1 || options & IPSET_RETURN_NOMATCH) return [opaque(traits | varying)];
  rule.ipsets.push(index);
  return notIf(flags & 1, [{ kind: 'ipset', field: flags & 2 ? 'source' : 'destination', index }]);
}

function hashlimit({ info, revision }: Extension): Match[] {
  const mode = info.readUInt32LE(revision < 2 ? 16 : 272);
  return [opaque(PER_PACKET | (mode & 3 ? READS_DESTINATION : 0) | (mode & 12 ? READS_SOURCE : 0))];
}

function recent({ info }: Extension, rule: RuleBuilder): Match[] {
  const traits = PER_PACKET | (info.readUInt8(210) ? READS_DESTINATION : READS_SOURCE);
  const onlyChecks = info.readUInt8(8) & 1;
  if (onlyChecks) return [opaque(traits)];
  rule.testWithEffect(traits);
  return [];
}

function connlabel({ info }: Extension, rule: RuleBuilder): Match[] {
  if (info.readUInt16LE(2) & 2) rule.act({ kind: 'label' });
  return [opaque(0)];
}

function comment({ info }: Extension, rule: RuleBuilder): Match[] {
  rule.comment = textAt(info, 0, info.length);
  return [];
}

function owner({ info }: Extension): Match[] {
  const [lastUser, tested, inverted] = [info.readUInt32LE(4), info.readUInt8(16), info.readUInt8(17)];
  const testsUserAlone = tested === 1;
  return [
    testsUserAlone && lastUser === 0 ? { kind: 'root', ...(inverted > 0 && { negated: true }) } : opaque(0),
  ];
}

function socket({ info, revision }: Extension, rule: RuleBuilder): Match[] {
  rule.test([opaque(READS_SOURCE | READS_DESTINATION | PER_CONNECTION)]);
  const restoresMark = revision >= 3 && info.readUInt8(0) & 4;
  if (restoresMark) rule.act({ kind: 'mark', bits: 0xffff_ffff });
  return [];
}

type Decoder = (match: Extension, rule: RuleBuilder) => readonly Match[];

/** Each match's decoder, with the newest revision whose layout it knows. */
const DECODERS = new Map<string, readonly [revision: number, Decoder]>([
  ['tcp', [0, tcp]],
  ['udp', [0, ({ info }) => portPair(info, info.readUInt8(8))]],
  ['udplite', [0, ({ info }) => portPair(info, info.readUInt8(8))]],
  ['sctp', [0, sctp]],
  ['multiport', [1, multiport]],
  ['iprange', [1, iprange]],
  ['addrtype', [1, addrtype]],
  ['conntrack', [3, conntrack]],
  ['state', [0, ({ info }) => statesIn(STATE_BITS, info.readUInt32LE(0))]],
  ['set', [4, set]],
  [
    'mark',
    [
      1,
      ({ info }) =>
        notIf(info.readUInt8(8), [{ kind: 'mark', mask: info.readUInt32LE(4), value: info.readUInt32LE(0) }]),
    ],
  ],
  ['comment', [0, comment]],
  ['hashlimit', [3, hashlimit]],
  ['recent', [1, recent]],
  ['connlabel', [0, connlabel]],
  [
    'connlimit',
    [1, ({ info }) => [opaque(PER_PACKET | (info.readUInt32LE(20) & 2 ? READS_DESTINATION : READS_SOURCE))]],
  ],
  ['owner', [1, owner]],
  ['socket', [3, socket]],
  ['physdev', [0, ({ info }) => [opaque(info.readUInt8(65) & 0x16 ? READS_DEVICE : 0)]]],
  ['devgroup', [0, ({ info }) => [opaque(info.readUInt32LE(0) & 4 ? READS_DEVICE : 0)]]],
]);

export const withTraits = (traits: number, names: string): [string, number][] =>
  names.split(' ').map((name) => [name, traits]);

const OPAQUE = new Map([
  ...withTraits(0, 'icmp icmp6 mh dccp connmark cgroup rpfilter'),
  ...withTraits(PER_CONNECTION, 'ah esp ipcomp l2tp helper mac pkttype policy ipvs tcpmss osf'),
  ...withTraits(READS_SOURCE | PER_CONNECTION, 'eui64 cluster'),
  ...withTraits(READS_DEVICE, 'realm'),
  ...withTraits(PER_PACKET, 'limit quota length string statistic time ttl hl ecn dscp tos connbytes cpu'),
  ...withTraits(PER_PACKET, 'rateest frag hbh dst rt srh ipv6header'),
]);

const NEED_CONNTRACK = new Set(
  'conntrack state connmark connbytes connlabel connlimit helper cluster'.split(' '),
);

export function decodeMatch(match: Extension, rule: RuleBuilder): void {
  if (NEED_CONNTRACK.has(match.name)) rule.needsConntrack();
  // nfacct only counts packets.
  if (match.name === 'nfacct') return;
  const [newest = -1, decode] = DECODERS.get(match.name) ?? [];
  const traits = OPAQUE.get(match.name);
  if (decode && match.revision <= newest) rule.test(decode(match, rule));
  else if (traits === undefined) rule.testWithEffect(UNKNOWN_TRAITS);
  else rule.test([opaque(traits)]);
}
