// Reads netfilter's netlink attributes, whose numbers are big-endian. They are read in place: a large ruleset
// has millions, and a Map of Buffers for each list would cost several times as much.
import { aligned, type Message } from '../../netlink/message.js';

const TYPE_MASK = 0x3fff;
/** struct nfgenmsg, which starts with the family. */
const HEADER_BYTES = 4;

export const headerFor = (family: number): Buffer => Buffer.of(family, 0, 0, 0);

/** A cache of strings. A few short names make up nearly all the text, and comparing is much cheaper than decoding. */
const recentTexts = new Array<string>(256).fill('');

export function textAt(bytes: Buffer, start: number, maxLength: number): string {
  let [end, hash] = [start, 0];
  while (end < start + maxLength && bytes[end]) hash = (hash * 31 + bytes[end++]!) & 255;
  const recent = recentTexts[hash]!;
  let isSame = recent.length === end - start;
  for (let at = start; isSame && at < end; at++)
    isSame = bytes[at]! < 128 && bytes[at] === recent.charCodeAt(at - start);
  return isSame ? recent : (recentTexts[hash] = bytes.toString('utf8', start, end));
}

export function bigEndian(bytes: Buffer, start = 0, length = bytes.length): bigint {
  if (length <= 6) return BigInt(bytes.readUIntBE(start, length));
  return BigInt(`0x${bytes.toString('hex', start, start + length)}`);
}

export class AttributeList {
  constructor(
    readonly buffer: Buffer,
    readonly start = 0,
    readonly end = buffer.length,
  ) {}

  static of({ body }: Message): AttributeList {
    return new AttributeList(body, HEADER_BYTES);
  }

  has(type: number): boolean {
    return this.#find(type) >= 0;
  }

  u8(type: number): number | undefined {
    const at = this.#find(type);
    return at < 0 ? undefined : this.buffer[at + 4];
  }

  u32(type: number): number | undefined {
    const at = this.#find(type);
    return at < 0 ? undefined : this.buffer.readUInt32BE(at + 4);
  }

  u64(type: number): number | undefined {
    const at = this.#find(type);
    if (at < 0) return undefined;
    const [high, low] = [this.buffer.readUInt32BE(at + 4), this.buffer.readUInt32BE(at + 8)];
    return high === 0 ? low : high * 2 ** 32 + low;
  }

  /** Empty if the attribute is absent. */
  text(type: number): string {
    const at = this.#find(type);
    return at < 0 ? '' : textAt(this.buffer, at + 4, this.#lengthAt(at) - 4);
  }

  /** Empty if the attribute is absent. */
  nested(type: number): AttributeList {
    const at = this.#find(type);
    return at < 0 ? new AttributeList(this.buffer, 0, 0) : this.#valueAt(at);
  }

  get length(): number {
    return this.end - this.start;
  }

  get bytes(): Buffer {
    return this.buffer.subarray(this.start, this.end);
  }

  /** The value of every attribute, in order. */
  items(): AttributeList[] {
    const items = [];
    for (let at = this.start; this.#isAttribute(at); at += aligned(this.#lengthAt(at))) {
      items.push(this.#valueAt(at));
    }
    return items;
  }

  #lengthAt(at: number): number {
    return this.buffer[at]! | (this.buffer[at + 1]! << 8);
  }

  #isAttribute(at: number): boolean {
    return at + 4 <= this.end && this.#lengthAt(at) >= 4;
  }

  #valueAt(at: number): AttributeList {
    return new AttributeList(this.buffer, at + 4, at + this.#lengthAt(at));
  }

  #find(type: number): number {
    for (let at = this.start; this.#isAttribute(at); at += aligned(this.#lengthAt(at))) {
      if (((this.buffer[at + 2]! | (this.buffer[at + 3]! << 8)) & TYPE_MASK) === type) return at;
    }
    return -1;
  }
}
