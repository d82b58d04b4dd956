import { createReadStream } from 'node:fs';
import type { Readable } from 'node:stream';
import { codeOf, messageOf, OperatorError } from './errors.js';

const READ_FAILURES: Readonly<Record<string, readonly [string, string]>> = {
  ENOENT: ['it does not exist', 'check the path and, in a pod, the volume mount'],
  EISDIR: ['it is a directory', 'name the file inside it'],
  EACCES: ['permission denied', 'make it readable for this user'],
};

/** UTF-8 or UTF-16, with or without a byte order mark. PowerShell's `>` writes UTF-16. */
function decodeText(bytes: Buffer): string {
  const [first, second] = bytes;
  const isLittleEndian = (first === 0xff && second === 0xfe) || (first !== 0 && second === 0);
  const isBigEndian = (first === 0xfe && second === 0xff) || (first === 0 && second !== 0);
  const units = bytes.subarray(0, bytes.length & ~1);
  let text: string;
  if (isLittleEndian) text = units.toString('utf16le');
  else if (isBigEndian) text = Buffer.from(units).swap16().toString('utf16le');
  else text = bytes.toString('utf8');
  return text.replace(/^\uFEFF+/, '').replace(/\r+\n?/g, '\n');
}

/** Reads a file or pipe that a person saved, with its line ends made \n. With a stream, `path` only names it. */
export async function readTextFile(path: string, maxMebibytes: number, stream?: Readable): Promise<string> {
  const chunks: Buffer[] = [];
  let room = maxMebibytes * 2 ** 20;
  try {
    for await (const chunk of (stream ?? createReadStream(path)) as AsyncIterable<Buffer>) {
      chunks.push(chunk);
      room -= chunk.length;
      if (room < 0) break;
    }
  } catch (error) {
    const [why, fix] = READ_FAILURES[codeOf(error) ?? ''] ?? [messageOf(error), 'check the path'];
    throw new OperatorError(`cannot read ${path}: ${why}`, fix, { cause: error });
  }
  if (room < 0) {
    throw new OperatorError(`${path} is larger than ${maxMebibytes} MiB`, 'check that it is the right file');
  }
  return decodeText(Buffer.concat(chunks));
}
