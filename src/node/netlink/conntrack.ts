// Pieces of conntrack's netlink messages. The numbers are those of linux/netfilter/nfnetlink_conntrack.h.
import type { FlowKey } from '../../layout/layout.generated.js';
import { ADDRESS_BYTES, familyOf, writeAddress } from '../../support/address.js';
import { attribute } from './message.js';

export const Request = { NEW: 0x100, GET: 0x101, DELETE: 0x102 } as const;
export const HEADER_BYTES = 4;
export const Attribute = {
  ORIGINAL: 1,
  REPLY: 2,
  STATUS: 3,
  PROTOCOL_INFO: 4,
  SOURCE_NAT: 6,
  TIMEOUT: 7,
  MARK: 8,
  DESTINATION_NAT: 13,
} as const;
export const Status = {
  SEEN_REPLY: 2,
  ASSURED: 4,
  CONFIRMED: 8,
  DESTINATION_NAT: 0x20,
} as const;

const NESTED = 0x8000;
const Tuple = { ADDRESSES: 1, PROTOCOL: 2 } as const;
const Protocol = { NUMBER: 1, SOURCE_PORT: 2, DESTINATION_PORT: 3 } as const;
const Nat = { PORTS: 3, FIRST_PORT: 1, LAST_PORT: 2 } as const;
const TcpInfo = { TCP: 1, STATE: 1, ORIGINAL_FLAGS: 4, REPLY_FLAGS: 5 } as const;
const TCP_ESTABLISHED = 3;
const FAMILY = {
  IPv4: { number: 2, bytes: 4, source: 1, destination: 2, nat: 1 },
  IPv6: { number: 10, bytes: 16, source: 3, destination: 4, nat: 4 },
} as const;
/** The bytes of struct nf_ct_tcp_flags: IP_CT_TCP_FLAG_BE_LIBERAL, then the mask of flags to change. */
const BE_LIBERAL = Buffer.of(0x08, 0x08);

/** An address and a port, as the kernel has them. */
export type End = readonly [address: Buffer, port: Buffer];

const nest = (type: number, ...children: Buffer[]): Buffer =>
  attribute(type | NESTED, Buffer.concat(children));
const numbersOf = ({ source }: FlowKey) => FAMILY[familyOf(source)];

export const headerFor = (key: FlowKey): Buffer => Buffer.of(numbersOf(key).number, 0, 0, 0);

export function endOf(address: string, port: number): End {
  const mapped = Buffer.alloc(ADDRESS_BYTES);
  writeAddress(mapped, 0, address);
  return [
    mapped.subarray(ADDRESS_BYTES - FAMILY[familyOf(address)].bytes),
    Buffer.of(port >> 8, port & 0xff),
  ];
}

/** A connection's tuple in one direction. */
export function tupleAttribute(type: (typeof Attribute)['ORIGINAL' | 'REPLY'], key: FlowKey): Buffer {
  const ends = [endOf(key.source, key.sourcePort), endOf(key.destination, key.destinationPort)];
  const [from, to] = (type === Attribute.REPLY ? ends.reverse() : ends) as [End, End];
  const { source, destination } = numbersOf(key);
  return nest(
    type,
    nest(Tuple.ADDRESSES, attribute(source, from[0]), attribute(destination, to[0])),
    nest(
      Tuple.PROTOCOL,
      attribute(Protocol.NUMBER, Buffer.of(key.protocol)),
      attribute(Protocol.SOURCE_PORT, from[1]),
      attribute(Protocol.DESTINATION_PORT, to[1]),
    ),
  );
}

export function natAttribute(type: number, key: FlowKey, [address, port]: End): Buffer {
  const ports = nest(Nat.PORTS, attribute(Nat.FIRST_PORT, port), attribute(Nat.LAST_PORT, port));
  return nest(type, attribute(numbersOf(key).nat, address), ports);
}

export function numberAttribute(type: number, value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return attribute(type, bytes);
}

/** Has conntrack accept any sequence number in a TCP connection, and optionally treat it as established. */
export function liberalTcp({ established = false } = {}): Buffer {
  return nest(
    Attribute.PROTOCOL_INFO,
    nest(
      TcpInfo.TCP,
      ...(established ? [attribute(TcpInfo.STATE, Buffer.of(TCP_ESTABLISHED))] : []),
      attribute(TcpInfo.ORIGINAL_FLAGS, BE_LIBERAL),
      attribute(TcpInfo.REPLY_FLAGS, BE_LIBERAL),
    ),
  );
}
