// Cuts a watch stream into frames, wherever the network chunks happen to end.

/** The limit of Go's own stream decoder. A longer frame means that the stream is corrupt. */
export const MAX_FRAME_BYTES = 16 * 1024 * 1024;
const LENGTH_BYTES = 4;
const NEWLINE = 0x0a;

export interface Framer {
  /** The frames that this chunk completes. */
  push(chunk: Buffer): Generator<Buffer>;
  /** True between two frames, and false in the middle of one. */
  readonly between: boolean;
}

function checkFrameLength(length: number): void {
  if (length > MAX_FRAME_BYTES) throw new Error(`a watch frame is longer than ${MAX_FRAME_BYTES} bytes`);
}

/** Holds an unfinished frame in parts, so that its bytes are copied once however many chunks it spans. */
class PartialFrame {
  protected held = 0;
  private parts: Buffer[] = [];

  protected hold(part: Buffer): void {
    if (part.length === 0) return;
    this.parts.push(part);
    this.held += part.length;
  }

  protected finish(last: Buffer): Buffer {
    if (this.held === 0) return last;
    const whole = Buffer.concat([...this.parts, last]);
    this.parts = [];
    this.held = 0;
    return whole;
  }
}

/** Protobuf: a big-endian length, then that many bytes. */
export class LengthFramer extends PartialFrame implements Framer {
  /** Undefined while the length itself is being read. */
  private length: number | undefined;

  get between(): boolean {
    return this.length === undefined && this.held === 0;
  }

  *push(chunk: Buffer): Generator<Buffer> {
    for (let start = 0; ;) {
      const end = start + (this.length ?? LENGTH_BYTES) - this.held;
      if (end > chunk.length) return this.hold(chunk.subarray(start));
      const piece = this.finish(chunk.subarray(start, end));
      start = end;
      if (this.length === undefined) {
        this.length = piece.readUInt32BE();
        checkFrameLength(this.length);
      } else {
        this.length = undefined;
        yield piece;
      }
    }
  }
}

/** JSON: one document a line. */
export class LineFramer extends PartialFrame implements Framer {
  get between(): boolean {
    return this.held === 0;
  }

  *push(chunk: Buffer): Generator<Buffer> {
    let start = 0;
    for (let end; (end = chunk.indexOf(NEWLINE, start)) >= 0; start = end + 1) {
      const line = this.finish(chunk.subarray(start, end));
      if (line.length > 0) yield line;
    }
    this.hold(chunk.subarray(start));
    checkFrameLength(this.held);
  }
}
