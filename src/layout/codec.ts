// The building blocks of the codecs in layout.generated.ts. The BPF objects are little-endian, like every node that veer supports.
import { ADDRESS_BYTES, readAddress, writeAddress } from '../support/address.js';

/** A value in which any field, at any depth, may be left out. */
export type Sparse<T> = T extends string | number | bigint
  ? T
  : T extends Uint8Array
    ? Uint8Array
    : T extends readonly (infer Element)[]
      ? readonly Sparse<Element>[]
      : { readonly [Name in keyof T]?: Sparse<T[Name]> };

export interface Field<T> {
  readonly size: number;
  read(buffer: Buffer, offset: number): T;
  /** Writes only the fields that `value` has. */
  store(buffer: Buffer, offset: number, value: Sparse<T>): void;
}

export interface Codec<T> extends Field<T> {
  readonly offsets: Readonly<Record<keyof T, number>>;
  /** Writes the whole struct, with zeros for what `value` leaves out. */
  write(buffer: Buffer, offset: number, value: Sparse<T>): void;
  /** Stores one field of the struct at an offset. In a hot loop it is several times as fast as `store`. */
  setter<Name extends keyof T>(name: Name): Field<T[Name]>['store'];
  /** Like `write`, into a new Buffer. */
  encode(value: Sparse<T>): Buffer;
}

function scalar<T>(size: number, read: Field<T>['read'], store: Field<T>['store']): Field<T> {
  return { size, read, store };
}

type Integer = 'UInt8' | 'Int8' | `${'UInt' | 'Int'}${16 | 32}${'LE' | 'BE'}`;

function integer(size: number, kind: Integer): Field<number> {
  // Looked up once, because a lookup by a varying name costs more than the call.
  const methods = Buffer.prototype as Record<`${'read' | 'write'}${Integer}`, (...args: number[]) => number>;
  const read = methods[`read${kind}`];
  const write = methods[`write${kind}`];
  return scalar<number>(
    size,
    (buffer, offset) => read.call(buffer, offset),
    (buffer, offset, value) => write.call(buffer, value, offset),
  );
}

export const u8 = integer(1, 'UInt8');
export const u16 = integer(2, 'UInt16LE');
export const u32 = integer(4, 'UInt32LE');
export const s8 = integer(1, 'Int8');
export const s16 = integer(2, 'Int16LE');
export const s32 = integer(4, 'Int32LE');
export const be16 = integer(2, 'UInt16BE');
export const be32 = integer(4, 'UInt32BE');
export const u64 = scalar<bigint>(
  8,
  (buffer, offset) => buffer.readBigUInt64LE(offset),
  (buffer, offset, value) => buffer.writeBigUInt64LE(value, offset),
);
export const s64 = scalar<bigint>(
  8,
  (buffer, offset) => buffer.readBigInt64LE(offset),
  (buffer, offset, value) => buffer.writeBigInt64LE(value, offset),
);
export const address = scalar<string>(ADDRESS_BYTES, readAddress, writeAddress);

function requireFit(given: number, room: number): void {
  if (given > room) throw new RangeError(`${given} elements do not fit an array of ${room}`);
}

export function bytes(size: number): Field<Buffer> {
  return {
    size,
    // A copy, because the Buffers of a scan are reused.
    read: (buffer, offset) => Buffer.from(buffer.subarray(offset, offset + size)),
    store(buffer, offset, value) {
      requireFit(value.length, size);
      buffer.set(value, offset);
    },
  };
}

export function array<T>(element: Field<T>, length: number): Field<T[]> {
  return {
    size: element.size * length,
    read: (buffer, offset) =>
      Array.from({ length }, (_, index) => element.read(buffer, offset + index * element.size)),
    store(buffer, offset, values) {
      requireFit(values.length, length);
      values.forEach((value, index) => element.store(buffer, offset + index * element.size, value));
    },
  };
}

export function struct<T>(
  size: number,
  members: { readonly [Name in keyof T]: readonly [offset: number, field: Field<T[Name]>] },
): Codec<T> {
  const list = Object.entries<readonly [number, Field<unknown>]>(members).map(([name, [at, field]]) => ({
    name,
    at,
    field,
  }));

  function store(buffer: Buffer, offset: number, value: Sparse<T>): void {
    for (const { name, at, field } of list) {
      const member = (value as Record<string, Sparse<unknown> | undefined>)[name];
      if (member !== undefined) field.store(buffer, offset + at, member);
    }
  }

  return {
    size,
    offsets: Object.fromEntries(list.map(({ name, at }) => [name, at])) as Record<keyof T, number>,
    store,
    read(buffer, offset) {
      const value: Record<string, unknown> = {};
      for (const { name, at, field } of list) value[name] = field.read(buffer, offset + at);
      return value as T;
    },
    write(buffer, offset, value) {
      store(buffer.fill(0, offset, offset + size), offset, value);
    },
    setter(name) {
      const [at, field] = members[name];
      return (buffer, offset, value) => field.store(buffer, offset + at, value);
    },
    encode(value) {
      const buffer = Buffer.alloc(size);
      store(buffer, 0, value);
      return buffer;
    },
  };
}
