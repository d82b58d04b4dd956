// The operands that the nftables expressions payload, meta, ct and fib load into a register. The numbers are
// those of linux/netfilter/nf_tables.h.
import type { Family } from '../../../support/address.js';
import { includes } from '../ranges.js';
import { Trait, traitsOfValue, type Field } from '../rules.js';
import type { RuleBuilder } from './builder.js';
import { UNKNOWN_TRAITS } from './matches.js';
import { opaqueOperand, operand, type Operand, type Source } from './nft-operands.js';

const { READS_SOURCE, READS_DESTINATION, READS_NAT, READS_DEVICE, PER_PACKET, PER_CONNECTION } = Trait;

function field(name: Field, size: number, family?: Family): Operand {
  return operand({ kind: 'field', field: name, size, family }, size, traitsOfValue(name));
}

const PROTOCOL = field('protocol', 1);
const varying = (length: number): Operand => opaqueOperand(length, PER_PACKET);
const perConnection = (length: number): Operand => opaqueOperand(length, PER_CONNECTION);

/** Each header as its fields in order. Whatever follows them varies from packet to packet. */
const PORTS = [field('sourcePort', 2), field('destinationPort', 2)];
const HEADERS = {
  ethernet: [perConnection(12), operand({ kind: 'etherType' }, 2), perConnection(4)],
  IPv4: [
    opaqueOperand(1, 0),
    varying(8),
    PROTOCOL,
    varying(2),
    field('source', 4, 'IPv4'),
    field('destination', 4, 'IPv4'),
  ],
  IPv6: [varying(6), PROTOCOL, varying(1), field('source', 16, 'IPv6'), field('destination', 16, 'IPv6')],
  tcp: [...PORTS, varying(9), operand({ kind: 'tcpFlags' }, 1, PER_PACKET)],
};

/** The packet's family, if the table or an earlier test settles it. */
function familyOf(rule: RuleBuilder): Family | undefined {
  if (rule.family === 'ip') return 'IPv4';
  if (rule.family === 'ip6') return 'IPv6';
  return rule.matches.find((match) => match.kind === 'family')?.family;
}

function mayBe(rule: RuleBuilder, protocol: bigint): boolean {
  return rule.matches.every(
    (match) =>
      match.kind !== 'value' ||
      match.field !== 'protocol' ||
      includes(match.ranges, protocol) !== Boolean(match.negated),
  );
}

function slice(header: readonly Operand[], offset: number, length: number): Operand {
  const parts: Operand[] = [];
  let start = 0;
  for (const whole of header) {
    const [first, end] = [Math.max(start, offset), Math.min(start + whole.length, offset + length)];
    if (end - first === whole.length) parts.push(whole);
    else if (first < end) {
      const isPrefix = first === start && whole.source.kind === 'field';
      parts.push(operand(isPrefix ? whole.source : { kind: 'opaque' }, end - first, whole.traits));
    }
    start += whole.length;
  }
  if (offset + length > start) parts.push(varying(offset + length - Math.max(start, offset)));
  if (parts.length === 1) return parts[0]!;
  return operand(
    { kind: 'fields', parts },
    length,
    parts.reduce((traits, part) => traits | part.traits, 0),
  );
}

const BASE = { link: 0, network: 1, transport: 2, inner: 3 };
const [TCP, UDP, DCCP, SCTP, UDP_LITE] = [6n, 17n, 33n, 132n, 136n];

export function loadPayload(base: number, offset: number, length: number, rule: RuleBuilder): Operand {
  const family = familyOf(rule);
  // A load from the link-layer header can run past its end, into the IP header.
  if (base === BASE.link && offset + length <= 18) return slice(HEADERS.ethernet, offset, length);
  if (base === BASE.network && family) {
    const reachesPorts = offset + length > (family === 'IPv4' ? 20 : 40);
    if (!reachesPorts) return slice(HEADERS[family], offset, length);
  }
  if (base === BASE.inner) return varying(length);
  if (base !== BASE.transport) return opaqueOperand(length, READS_SOURCE | READS_DESTINATION | PER_PACKET);
  const others = [UDP, SCTP, DCCP, UDP_LITE].some((protocol) => mayBe(rule, protocol));
  if (others) return slice(PORTS, offset, length);
  return mayBe(rule, TCP) ? slice(HEADERS.tcp, offset, length) : opaqueOperand(length, 0);
}

const simple = (
  kind: Source['kind'] & ('mark' | 'user' | 'state' | 'direction' | 'family' | 'etherType'),
  length: number,
): Operand => operand({ kind }, length);

export const META_MARK = 3;
const META = new Map<number, Operand>([
  [0, varying(4)], // length
  [1, simple('etherType', 2)],
  [2, varying(4)], // priority
  [META_MARK, simple('mark', 4)],
  [4, operand({ kind: 'deviceIndex', side: 'in' }, 4)],
  [5, operand({ kind: 'deviceIndex', side: 'out' }, 4, READS_DEVICE)],
  [6, operand({ kind: 'deviceName', side: 'in' }, 16)],
  [7, operand({ kind: 'deviceName', side: 'out' }, 16, READS_DEVICE)],
  [8, opaqueOperand(2, 0)], // iiftype
  [9, opaqueOperand(2, READS_DEVICE)], // oiftype
  [10, simple('user', 4)],
  [11, opaqueOperand(4, 0)], // skgid
  [12, opaqueOperand(1, 0)], // nftrace
  [13, opaqueOperand(4, READS_DEVICE)], // rtclassid
  [14, perConnection(4)], // secmark
  [15, simple('family', 1)],
  [16, PROTOCOL],
  [17, opaqueOperand(16, 0)], // ibrname
  [18, opaqueOperand(16, READS_DEVICE)], // obrname
  [19, perConnection(1)], // pkttype
  [20, varying(4)], // cpu
  [21, opaqueOperand(4, 0)], // iifgroup
  [22, opaqueOperand(4, READS_DEVICE)], // oifgroup
  [23, opaqueOperand(4, 0)], // cgroup
  [24, varying(4)], // random
  [25, perConnection(1)], // ipsec
  [26, opaqueOperand(16, 0)], // iifkind
  [27, opaqueOperand(16, READS_DEVICE)], // oifkind
  [28, opaqueOperand(2, 0)], // ibrpvid
  [29, opaqueOperand(2, 0)], // ibrvproto
  [30, varying(8)], // time
  [31, varying(1)], // day
  [32, varying(4)], // hour
  [33, opaqueOperand(4, 0)], // sdif
  [34, opaqueOperand(16, 0)], // sdifname
]);

/** Below the IP layer, the device may be a port of the one that IP sees, so a test of it is opaque. */
export function loadMeta(key: number, isBelowIp: boolean): Operand {
  const loaded = META.get(key) ?? opaqueOperand(4, UNKNOWN_TRAITS);
  return isBelowIp && 'side' in loaded.source ? opaqueOperand(loaded.length, loaded.traits) : loaded;
}

const CT = new Map<number, Operand>([
  [0, simple('state', 4)],
  [1, simple('direction', 1)],
  [2, operand({ kind: 'status' }, 4, READS_NAT | PER_CONNECTION)],
  [3, opaqueOperand(4, 0)], // mark
  [4, perConnection(4)], // secmark
  [5, varying(4)], // expiration
  [6, perConnection(16)], // helper
  [7, simple('family', 1)],
  [10, PROTOCOL],
  [13, opaqueOperand(16, 0)], // label
  [14, varying(8)], // packets
  [15, varying(8)], // bytes
  [16, varying(8)], // avgpkt
  [17, opaqueOperand(2, 0)], // zone
  [23, opaqueOperand(4, READS_NAT | PER_CONNECTION)], // id
]);

const CT_PORTS = new Map<number, 'Source' | 'Destination'>([
  [11, 'Source'],
  [12, 'Destination'],
]);
const CT_ADDRESSES = new Map<number, readonly ['Source' | 'Destination', Family?]>([
  [8, ['Source']],
  [9, ['Destination']],
  [19, ['Source', 'IPv4']],
  [20, ['Destination', 'IPv4']],
  [21, ['Source', 'IPv6']],
  [22, ['Destination', 'IPv6']],
]);

export function loadCt(key: number, isReply: boolean, rule: RuleBuilder): Operand {
  const tuple = isReply ? 'reply' : 'original';
  const port = CT_PORTS.get(key);
  if (port) return field(`${tuple}${port}Port`, 2);
  const [end, ownFamily] = CT_ADDRESSES.get(key) ?? [];
  if (!end) return CT.get(key) ?? opaqueOperand(4, UNKNOWN_TRAITS);
  // The load itself fails for a packet of the other family.
  if (ownFamily && ownFamily !== familyOf(rule)) rule.test([{ kind: 'family', family: ownFamily }]);
  const family = ownFamily ?? (rule.family === 'ip' || rule.family === 'ip6' ? familyOf(rule) : undefined);
  return family ? field(`${tuple}${end}`, family === 'IPv4' ? 4 : 16, family) : opaqueOperand(16, READS_NAT);
}

const FIB_RESULT = { deviceName: 2, addressType: 3 };
const FIB_FLAG = { source: 1, destination: 2, mark: 4, in: 8, out: 16, present: 32 };

export function loadFib(result: number, flags: number): Operand {
  const isOfSource = flags & FIB_FLAG.source;
  const traits = (isOfSource ? READS_SOURCE : READS_DESTINATION) | (flags & FIB_FLAG.out ? READS_DEVICE : 0);
  if (result !== FIB_RESULT.addressType) {
    const isReversePathCheck = isOfSource && !(flags & FIB_FLAG.out);
    return opaqueOperand(result === FIB_RESULT.deviceName ? 16 : 4, isReversePathCheck ? 0 : traits);
  }
  if (flags & (FIB_FLAG.in | FIB_FLAG.out | FIB_FLAG.present)) return opaqueOperand(4, traits);
  return operand({ kind: 'addressType', field: isOfSource ? 'source' : 'destination' }, 4, traits);
}
