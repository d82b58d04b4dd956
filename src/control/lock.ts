// The lock that allows one writer for each pin directory. The kernel releases it however its process dies.

import { closeSync, constants, fstatSync, mkdirSync, openSync, statSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { addon, type Handle } from '../native/addon.js';
import { codeOf, messageOf, OperatorError } from '../support/errors.js';

/** Long enough for an exiting agent to release the lock. */
const WAIT_MS = 2000;
const RETRY_MS = 50;

function openDirectory(pinDir: string): number {
  try {
    mkdirSync(pinDir, { recursive: true, mode: 0o700 });
    return openSync(pinDir, constants.O_RDONLY | constants.O_DIRECTORY);
  } catch (cause) {
    throw new OperatorError(
      `cannot create or open ${pinDir} (${codeOf(cause) ?? messageOf(cause)})`,
      'give --pin-dir a directory on a writable bpffs, with no dot in its name, and run as root',
      { cause },
    );
  }
}

/** Creates the directory if it is missing. Returns undefined if another process has the lock. */
export function tryLock(pinDir: string): Handle | undefined {
  const fd = openDirectory(pinDir);
  // Check that the locked directory is still at that path: `veer cleanup` removes it while it has the lock.
  const locked =
    addon().tryLock(fd) && statSync(pinDir, { throwIfNoEntry: false })?.ino === fstatSync(fd).ino;
  if (locked) return { close: () => closeSync(fd) };
  closeSync(fd);
  return undefined;
}

/** Like `tryLock`, but waits this long for another process to release the lock. */
export async function lockWithin(pinDir: string, waitMs: number): Promise<Handle | undefined> {
  for (const deadline = performance.now() + waitMs; performance.now() < deadline; await sleep(RETRY_MS)) {
    const lock = tryLock(pinDir);
    if (lock) return lock;
  }
  return undefined;
}

export async function lockPinDir(pinDir: string, fix: string): Promise<Handle> {
  const lock = await lockWithin(pinDir, WAIT_MS);
  if (lock) return lock;
  throw new OperatorError(`another veer is running on ${pinDir}`, fix);
}
