// Netlink framing. Numbers are in host order, which is little-endian on every machine that veer builds for.

export const NETLINK_ROUTE = 0;
export const NETLINK_NETFILTER = 12;
export const NETLINK_GENERIC = 16;

export const Flag = {
  REQUEST: 1,
  ACK: 4,
  DUMP_INTERRUPTED: 0x10,
  REPLACE: 0x100,
  DUMP: 0x300,
  CREATE: 0x400,
} as const;

const HEADER_BYTES = 16;
const ATTRIBUTE_TYPE_MASK = 0x3fff;

export interface Message {
  readonly type: number;
  readonly flags: number;
  readonly body: Buffer;
}

export type Attributes = ReadonlyMap<number, Buffer>;

export const aligned = (length: number): number => (length + 3) & ~3;

export function* messagesOf(datagram: Buffer): Generator<Message> {
  for (let offset = 0; offset + HEADER_BYTES <= datagram.length;) {
    const length = datagram.readUInt32LE(offset);
    if (length < HEADER_BYTES || offset + length > datagram.length) return;
    yield {
      type: datagram.readUInt16LE(offset + 4),
      flags: datagram.readUInt16LE(offset + 6),
      body: datagram.subarray(offset + HEADER_BYTES, offset + length),
    };
    offset += aligned(length);
  }
}

export function encodeMessage({ type, flags, body }: Message): Buffer {
  const header = Buffer.alloc(HEADER_BYTES);
  header.writeUInt32LE(HEADER_BYTES + body.length, 0);
  header.writeUInt16LE(type, 4);
  header.writeUInt16LE(flags, 6);
  return Buffer.concat([header, body]);
}

/** The attributes from `start` on, by type. */
export function attributesOf(body: Buffer | undefined, start = 0): Attributes {
  const attributes = new Map<number, Buffer>();
  for (let offset = start; body && offset + 4 <= body.length;) {
    const length = body.readUInt16LE(offset);
    if (length < 4 || offset + length > body.length) break;
    const type = body.readUInt16LE(offset + 2) & ATTRIBUTE_TYPE_MASK;
    attributes.set(type, body.subarray(offset + 4, offset + length));
    offset += aligned(length);
  }
  return attributes;
}

/** A number becomes 32 bits, and text ends in a NUL. */
export function attribute(type: number, value: Buffer | string | number): Buffer {
  const bytes = Buffer.isBuffer(value) ? value : scalarBytes(value);
  const encoded = Buffer.alloc(aligned(4 + bytes.length));
  encoded.writeUInt16LE(4 + bytes.length, 0);
  encoded.writeUInt16LE(type, 2);
  bytes.copy(encoded, 4);
  return encoded;
}

function scalarBytes(value: string | number): Buffer {
  return typeof value === 'string' ? Buffer.from(`${value}\0`) : Buffer.from(Uint32Array.of(value).buffer);
}

export function textOf(value: Buffer | undefined): string | undefined {
  return value?.toString('utf8', 0, value.length - 1);
}
