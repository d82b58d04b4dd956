// Builds packets from descriptions. Every checksum is computed whole, from its RFC, and shares nothing with bpf/.
import ipaddr from 'ipaddr.js';

const PROTOCOLS = { tcp: 6, udp: 17, sctp: 132 };
export const TcpFlag = { FIN: 1, SYN: 2, RST: 4, PSH: 8, ACK: 16 };
export const SctpChunk = { DATA: 0, INIT: 1, INIT_ACK: 2, ABORT: 6, COOKIE_ECHO: 10 };
export const Extension = { HOP_BY_HOP: 0, ROUTING: 43, FRAGMENT: 44, DESTINATION: 60 };

const { SYN, ACK } = TcpFlag;
const EMPTY = Buffer.alloc(0);
const BACKEND_FIRST_SEQ = 0xc000_0000;
const ICMP_TYPES = {
  'port unreachable': { 4: [3, 3], 6: [1, 4] },
  'host unreachable': { 4: [3, 1], 6: [1, 3] },
  'too big': { 4: [3, 4], 6: [2, 0] },
  'time exceeded': { 4: [11, 0], 6: [3, 0] },
  echo: { 4: [8, 0], 6: [128, 0] },
  'echo reply': { 4: [0, 0], 6: [129, 0] },
};

export const familyOf = ({ source }) => (source.includes(':') ? 6 : 4);

const parsed = new Map();
function addressBytes(text) {
  if (!parsed.has(text)) parsed.set(text, Buffer.from(ipaddr.parse(text).toByteArray()));
  return parsed.get(text);
}

/** Big-endian fields, each a Buffer or [bytes, value]. */
function fields(...list) {
  return Buffer.concat(
    list.map((field) => {
      if (Buffer.isBuffer(field)) return field;
      const bytes = Buffer.allocUnsafe(field[0]);
      bytes.writeUIntBE(field[1] >>> 0, 0, field[0]);
      return bytes;
    }),
  );
}

function onesSum(bytes) {
  let sum = 0;
  for (let at = 0; at < bytes.length; at += 2) sum += (bytes[at] << 8) + (bytes[at + 1] ?? 0);
  while (sum > 0xffff) sum = (sum % 0x10000) + Math.floor(sum / 0x10000);
  return sum;
}

export function crc32c(bytes) {
  let crc = ~0;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  return ~crc >>> 0;
}

function protocolNumber(packet) {
  return PROTOCOLS[packet.protocol] ?? (familyOf(packet) === 4 ? 1 : 58);
}

function withChecksum(packet, segment, offset) {
  const number = protocolNumber(packet);
  const addresses = [packet.source, packet.destination].map(addressBytes);
  const pseudo = number === 1 ? EMPTY : fields(...addresses, [2, number], [2, segment.length]);
  const full = 0xffff - onesSum(Buffer.concat([pseudo, segment])) || (number === PROTOCOLS.udp ? 0xffff : 0);
  segment.writeUInt16BE({ none: 0, offloaded: onesSum(pseudo) }[packet.checksum] ?? full, offset);
  return segment;
}

const ports = (packet) => fields([2, packet.sourcePort], [2, packet.destinationPort]);

const SEGMENTS = {
  tcp(packet, payload) {
    const { seq, ack = 0, flags, window = 65535 } = packet;
    const header = fields(ports(packet), [4, seq], [4, ack], [1, 5 << 4], [1, flags], [2, window], [4, 0]);
    return withChecksum(packet, fields(header, payload), 16);
  },
  udp: (packet, payload) =>
    withChecksum(packet, fields(ports(packet), [2, 8 + payload.length], [2, 0], payload), 6),
  sctp(packet, payload) {
    const chunk = fields(
      [1, packet.chunk],
      [1, 0],
      [2, 8 + payload.length],
      [4, packet.initiateTag],
      payload,
    );
    const segment = fields(ports(packet), [4, packet.tag], [4, 0], chunk);
    if (!packet.checksum) segment.writeUInt32LE(crc32c(segment), 8);
    return segment;
  },
  icmp(packet, payload) {
    const [type, code] = ICMP_TYPES[packet.type][familyOf(packet)];
    const quote = packet.quote ? datagramOf(packet.quote).subarray(0, packet.quoteBytes) : payload;
    return withChecksum(packet, fields([1, type], [1, code], [2, 0], [4, packet.mtu], quote), 2);
  },
};

function ipv4(packet, body, { offset = 0, more = false } = {}) {
  const { options = EMPTY, id = 0, ttl = 64, dontFragment = false } = packet;
  const length = 20 + options.length;
  const header = fields(
    ...[
      [1, 0x40 + length / 4],
      [1, 0],
      [2, length + body.length],
      [2, id],
    ],
    ...[
      [2, (dontFragment << 14) | (more << 13) | (offset / 8)],
      [1, ttl],
      [1, protocolNumber(packet)],
      [2, 0],
    ],
    ...[addressBytes(packet.source), addressBytes(packet.destination), options],
  );
  header.writeUInt16BE(0xffff - onesSum(header), 10);
  return fields(header, body);
}

function ipv6(packet, body, piece) {
  const { extensions = [], id = 0, ttl = 64 } = packet;
  const chain = piece ? [...extensions, { type: Extension.FRAGMENT }] : extensions;
  const typeAt = (index) => chain[index]?.type ?? protocolNumber(packet);
  const headers = chain.map(({ type, units = 0, segmentsLeft = 0 }, index) =>
    type === Extension.FRAGMENT
      ? fields([1, typeAt(index + 1)], [1, 0], [2, piece.offset | piece.more], [4, id])
      : fields([1, typeAt(index + 1)], [1, units], [2, segmentsLeft], Buffer.alloc(4 + units * 8)),
  );
  const rest = fields(...headers, body);
  const addresses = [packet.source, packet.destination].map(addressBytes);
  return fields([4, 6 << 28], [2, rest.length], [1, typeAt(0)], [1, ttl], ...addresses, rest);
}

/** What follows the IP headers. The fragments of a large datagram can share it, as their `segment`. */
export const segmentOf = (packet) => SEGMENTS[packet.protocol](packet, packet.payload ?? EMPTY);

/** The IP packet. With `fragment: [start, end]`, only that part of what follows the IP headers. */
export function datagramOf(packet) {
  const { segment = segmentOf(packet) } = packet;
  const [offset, end = segment.length] = packet.fragment ?? [0];
  const piece = packet.fragment && { offset, more: end < segment.length };
  return (familyOf(packet) === 4 ? ipv4 : ipv6)(packet, segment.subarray(offset, end), piece);
}

/** The ports in the bytes of an IP packet that has the shape of `packet`. */
export function portsIn(datagram, packet) {
  const at = datagramOf({ ...packet, fragment: packet.fragment && [0, 0] }).length;
  const start = packet.fragment ? at : at - segmentOf(packet).length;
  return { sourcePort: datagram.readUInt16BE(start), destinationPort: datagram.readUInt16BE(start + 2) };
}

export function ethernetHeader(destination, source, family) {
  return fields(destination, source, [2, family === 4 ? 0x0800 : 0x86dd]);
}

export const from = (source, sourcePort) => ({ source, ...(sourcePort && { sourcePort }) });
export const to = (destination, destinationPort) => ({
  destination,
  ...(destinationPort && { destinationPort }),
});

let lastPort = 0;

/** The packet that opens a flow: a SYN, a datagram or an INIT. Each has a source port of its own. */
export function opening(protocol, source, destination, destinationPort, rest) {
  const sourcePort = 40_000 + (lastPort++ % 20_000);
  const first = {
    tcp: { flags: SYN, seq: 0x4000_0000 },
    udp: { payload: Buffer.from('an odd number of bytes.') },
    sctp: { chunk: SctpChunk.INIT, tag: 0, initiateTag: 0x1111, payload: Buffer.alloc(12, 7) },
  }[protocol];
  return { protocol, source, sourcePort, destination, destinationPort, ...first, ...rest };
}

/** What the receiver of `packet` sends next: the handshake's next step, or else an acknowledgement. */
export function answer(packet, rest) {
  const { protocol, flags, seq, ack, chunk, initiateTag, payload } = packet;
  const next = {
    tcp:
      flags === SYN
        ? { flags: SYN | ACK, seq: BACKEND_FIRST_SEQ, ack: seq + 1 }
        : { flags: ACK, seq: ack, ack: seq + (flags & (SYN | TcpFlag.FIN) ? 1 : 0) },
    udp: { payload },
    sctp:
      chunk === SctpChunk.INIT
        ? { chunk: SctpChunk.INIT_ACK, tag: initiateTag, initiateTag: 0x2222, payload }
        : { chunk: SctpChunk.COOKIE_ECHO, tag: initiateTag, payload },
  }[protocol];
  const ends = {
    ...from(packet.destination, packet.destinationPort),
    ...to(packet.source, packet.sourcePort),
  };
  return { protocol, ...ends, ...next, ...rest };
}

/** An ICMP error about `quote`, on its way to that packet's source. */
export function icmpError(type, sender, quote, rest) {
  return { protocol: 'icmp', type, source: sender, destination: quote.source, quote, ...rest };
}
