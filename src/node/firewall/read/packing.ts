// Compresses stored rules, whose kernel form is mostly zeros. Each group of eight bytes becomes a bitmap of
// its non-zero bytes, followed by those bytes.
// The result is a string, which costs far less to keep than a Buffer.

let scratch = Buffer.alloc(0);

export function pack(bytes: Buffer): string {
  if (scratch.length < 2 * bytes.length) scratch = Buffer.alloc(2 * bytes.length);
  const packed = scratch;
  let length = 0;
  for (let group = 0; group < bytes.length; group += 8) {
    const start = length++;
    const count = Math.min(8, bytes.length - group);
    let bitmap = 0;
    for (let index = 0; index < count; index++) {
      const byte = bytes[group + index]!;
      if (byte === 0) continue;
      bitmap |= 1 << index;
      packed[length++] = byte;
    }
    packed[start] = bitmap;
  }
  return packed.toString('latin1', 0, length);
}

/** The result is padded with zeros to a multiple of eight bytes, and is overwritten by the next call. */
export function unpack(packed: string): Buffer {
  if (scratch.length < 8 * packed.length) scratch = Buffer.alloc(8 * packed.length);
  const bytes = scratch;
  let length = 0;
  bytes.fill(0, 0, 8 * packed.length);
  for (let at = 0; at < packed.length; length += 8) {
    for (let bitmap = packed.charCodeAt(at++); bitmap !== 0; bitmap &= bitmap - 1) {
      bytes[length + 31 - Math.clz32(bitmap & -bitmap)] = packed.charCodeAt(at++);
    }
  }
  return bytes.subarray(0, length);
}
