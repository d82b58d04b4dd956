import protobuf from 'protobufjs/minimal.js';

const VARINT = 0;
const LENGTH_DELIMITED = 2;
const NOTHING_PENDING = -1;

/** Interned strings, indexed by hash. A collision only replaces a string, so the table never grows. */
const words = new Array<string>(1 << 14).fill('');
/** The longest name in Kubernetes. The table outlives the objects, so it must not keep their long values. */
const MAX_WORD_BYTES = 253;

function spells(word: string, bytes: Buffer, start: number, end: number): boolean {
  if (word.length !== end - start) return false;
  for (let index = start; index < end; index++) {
    const code = word.charCodeAt(index - start);
    if (code !== bytes[index] || code > 127) return false;
  }
  return true;
}

/**
 * Walks a protobuf message field by field. A field that is not read is skipped, and nothing is read past
 * the end of the message that holds it:
 *
 *     for (const outer = wire.enter(); wire.next(outer); ) if (wire.field === 1) name = wire.text();
 */
export class Wire {
  field = 0;
  private pendingType = NOTHING_PENDING;
  private readonly reader: protobuf.Reader;

  constructor(private readonly buffer: Buffer) {
    this.reader = new protobuf.Reader(buffer);
  }

  /** Goes back to the first field of the outermost message. */
  rewind(): number {
    this.reader.pos = 0;
    this.reader.len = this.buffer.length;
    this.pendingType = NOTHING_PENDING;
    return this.buffer.length;
  }

  /** Steps into the message in the current field. Pass the result to `next`. */
  enter(): number {
    const outer = this.reader.len;
    this.reader.len = this.valueEnd();
    return outer;
  }

  /** Moves to the next field, or steps out of the message and returns false. */
  next(outer: number): boolean {
    const { reader } = this;
    if (this.pendingType === LENGTH_DELIMITED) reader.pos = this.valueEnd();
    else if (this.pendingType !== NOTHING_PENDING) reader.skipType(this.pendingType);
    if (reader.pos >= reader.len) {
      if (reader.pos > reader.len) throw new Error(`field ${this.field} runs past its message`);
      reader.len = outer;
      this.pendingType = NOTHING_PENDING;
      return false;
    }
    const tag = reader.uint32();
    this.field = tag >>> 3;
    this.pendingType = tag & 7;
    return true;
  }

  int(): number {
    this.consume(VARINT);
    return this.reader.int32();
  }

  bool(): boolean {
    this.consume(VARINT);
    return this.reader.bool();
  }

  /** Copies the text out, so that the string does not keep the buffer alive. */
  text(): string {
    const end = this.valueEnd();
    const text = this.buffer.toString('utf8', this.reader.pos, end);
    this.reader.pos = end;
    return text;
  }

  /** Interns text that many objects repeat, such as a namespace or a node name. */
  word(): string {
    const end = this.valueEnd();
    const start = this.reader.pos;
    this.reader.pos = end;
    if (end - start > MAX_WORD_BYTES) return this.buffer.toString('utf8', start, end);
    let hash = 0;
    for (let index = start; index < end; index++) hash = (Math.imul(hash, 31) + this.buffer[index]!) | 0;
    const slot = (hash ^ (hash >>> 14)) & (words.length - 1);
    const known = words[slot]!;
    if (spells(known, this.buffer, start, end)) return known;
    return (words[slot] = this.buffer.toString('utf8', start, end));
  }

  /** A view of the buffer. Keeping it would keep the whole buffer alive. */
  bytes(): Buffer {
    const end = this.valueEnd();
    const bytes = this.buffer.subarray(this.reader.pos, end);
    this.reader.pos = end;
    return bytes;
  }

  private consume(type: number): void {
    if (this.pendingType !== type) {
      throw new Error(`field ${this.field} has wire type ${this.pendingType}, not ${type}`);
    }
    this.pendingType = NOTHING_PENDING;
  }

  private valueEnd(): number {
    this.consume(LENGTH_DELIMITED);
    const length = this.reader.uint32();
    const end = this.reader.pos + length;
    if (end > this.reader.len) throw new Error(`field ${this.field} runs past its message`);
    return end;
  }
}
