import { createReadStream } from 'node:fs';
import type { Readable } from 'node:stream';
import { codeOf, messageOf, OperatorError } from './errors.js';

const READ_FAILURES: Readonly<Record<string, readonly [string, string]>> = {
  ENOENT: ['it does not exist', 'check the path and, in a pod, the volume mount'],
  EISDIR: ['it is a directory', 'name the file inside it'],
  EACCES: ['permission denied', 'make it readable for this user'],
};

/**
 * Reads a file or pipe that a person saved, with its line ends made \n. With a stream, `path` only names it.
 * The text is UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
 */
export async function readTextFile(path: string, maxMebibytes: number, stream?: Readable): Promise<string> {
  const chunks: Buffer[] = [];
  let bytesLeft = maxMebibytes * 2 ** 20;
  try {
    for await (const chunk of (stream ?? createReadStream(path)) as AsyncIterable<Buffer>) {
      chunks.push(chunk);
      bytesLeft -= chunk.length;
      if (bytesLeft < 0) break;
    }
  } catch (error) {
    const [why, fix] = READ_FAILURES[codeOf(error) ?? ''] ?? [messageOf(error), 'check the path'];
    throw new OperatorError(`cannot read ${path}: ${why}`, fix, { cause: error });
  }
  if (bytesLeft < 0) {
    throw new OperatorError(`${path} is larger than ${maxMebibytes} MiB`, 'check that it is the right file');
  }
  // The library is an ES module, which not every Node.js lets the command's bundle require.
  const { legacyHookDecode } = await import('@exodus/bytes/encoding-lite.js');
  // This is the Encoding Standard's "decode": a byte order mark names the encoding, and is removed.
  const text = legacyHookDecode(Buffer.concat(chunks), 'utf-8');
  if (text.includes('\0')) {
    throw new OperatorError(
      `${path} is not text: it has NUL bytes`,
      'save it as UTF-8, or as UTF-16 with a byte order mark',
    );
  }
  return text.replace(/\r+\n?/g, '\n');
}
