// Builds a probe's packets. bpf/layout/probe.h says where each carries its mark.
import { ProbeLimit } from '../../layout/layout.generated.js';
import { ADDRESS_BYTES, familyOf, writeAddress, type AddressPort } from '../../support/address.js';

const PROTOCOLS = { TCP: 6, UDP: 17, ICMP: 1, ICMPV6: 58 } as const;
const TCP_FLAGS = { SYN: 2, RST: 4 } as const;
const TCP_BYTES = 20;
const DONT_FRAGMENT = 0x4000;
const TTL = 64;
export const DNS_PORT = 53;
/** Cluster DNS answers this itself, so a dead upstream server does not look like a dead backend. */
export const DNS_NAME = 'kubernetes.default.svc.cluster.local';

export interface Packet {
  /** Up to where the rest is zeros. */
  readonly bytes: Buffer;
  readonly length: number;
}

/** An echo request has no ports. */
export interface Ends {
  readonly source: AddressPort;
  readonly destination: AddressPort;
}

const ipBytes = (address: string): number => (familyOf(address) === 'IPv4' ? 20 : 40);

/** What a TCP segment to this address needs beyond its MSS. */
export const tcpOverhead = (address: string): number => ipBytes(address) + TCP_BYTES;

function halves(...values: number[]): Buffer {
  const bytes = Buffer.alloc(2 * values.length);
  values.forEach((value, index) => bytes.writeUInt16BE(value & 0xffff, 2 * index));
  return bytes;
}

const word = (value: number): Buffer => halves(value >>> 16, value);

function checksum(...parts: Buffer[]): number {
  const bytes = Buffer.concat([...parts, Buffer.of(0)]);
  let sum = 0;
  for (let offset = 0; offset + 1 < bytes.length; offset += 2) sum += bytes.readUInt16BE(offset);
  // This is never 0, which in UDP would mean that there is no checksum.
  return 0xffff - (sum % 0xffff);
}

function addressBytes(address: string): Buffer {
  const bytes = Buffer.alloc(ADDRESS_BYTES);
  writeAddress(bytes, 0, address);
  return familyOf(address) === 'IPv4' ? bytes.subarray(12) : bytes;
}

function inIp(ends: Ends, protocol: number, transport: Buffer, checksumAt: number, size = 0): Packet {
  const { address } = ends.source;
  const addresses = Buffer.concat([addressBytes(address), addressBytes(ends.destination.address)]);
  const length = Math.max(size, ipBytes(address) + transport.length);
  const payloadLength = length - ipBytes(address);
  const pseudoHeader = protocol === PROTOCOLS.ICMP ? [] : [addresses, halves(protocol, payloadLength)];
  transport.writeUInt16BE(checksum(...pseudoHeader, transport), checksumAt);
  if (familyOf(address) === 'IPv6') {
    const header = halves(0x6000, 0, payloadLength, (protocol << 8) | TTL);
    return { bytes: Buffer.concat([header, addresses, transport]), length };
  }
  const header = halves(0x4500, length, 0, DONT_FRAGMENT, (TTL << 8) | protocol);
  return {
    bytes: Buffer.concat([header, halves(checksum(header, addresses)), addresses, transport]),
    length,
  };
}

function segment(ends: Ends, sequence: number, flags: number, options: Buffer, size?: number): Packet {
  const words = (TCP_BYTES + options.length) / 4;
  const ports = halves(ends.source.port, ends.destination.port);
  const rest = halves((words << 12) | flags, 64_240, 0, 0);
  return inIp(ends, PROTOCOLS.TCP, Buffer.concat([ports, word(sequence), word(0), rest, options]), 16, size);
}

/** With a `size`, the SYN carries zeros, which a listener does not accept or pass to its application. */
export function syn(ends: Ends, mark: number, mtu: number, size?: number): Packet {
  return segment(ends, mark, TCP_FLAGS.SYN, halves(0x0204, mtu - tcpOverhead(ends.source.address)), size);
}

/** Ends what the SYN with this mark began. */
export const reset = (ends: Ends, mark: number): Packet =>
  segment(ends, mark + 1, TCP_FLAGS.RST, Buffer.of());

export function echo(ends: Ends, mark: number, size: number): Packet {
  const [protocol, type] =
    familyOf(ends.source.address) === 'IPv4' ? [PROTOCOLS.ICMP, 8] : [PROTOCOLS.ICMPV6, 128];
  return inIp(ends, protocol, halves(type << 8, 0, mark, mark >>> 16), 2, size);
}

export function datagram(ends: Ends, payload: Buffer): Packet {
  const header = halves(ends.source.port, ends.destination.port, 8 + payload.length, 0);
  return inIp(ends, PROTOCOLS.UDP, Buffer.concat([header, payload]), 6);
}

/** The mark alone, or a DNS query for an A record with the mark as its EDNS cookie. */
export function payloadOf(mark: number, isDns: boolean): Buffer {
  const cookie = Buffer.concat([word(ProbeLimit.MAGIC), word(mark)]);
  if (!isDns) return cookie;
  const labels = DNS_NAME.split('.').map((label) => Buffer.from(String.fromCharCode(label.length) + label));
  const question = [...labels, Buffer.of(0), halves(1, 1)];
  const edns = [Buffer.of(0), halves(41, 1232, 0, 0, 4 + cookie.length, 10, cookie.length), cookie];
  return Buffer.concat([halves(mark, 0x0100, 1, 0, 0, 1), ...question, ...edns]);
}
