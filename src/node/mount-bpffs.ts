// Mounts the BPF file system, in which the maps, programs and links are pinned.
import { statfsSync } from 'node:fs';
import { addon } from '../native/addon.js';
import { codeOf, messageOf, OperatorError } from '../support/errors.js';

const BPF_FS_MAGIC = 0xcafe4a11;

/** Returns false if a bpffs is mounted there already, since a second mount would hide its pins. */
export function mountBpffs(directory: string): boolean {
  const native = addon();
  try {
    if (statfsSync(directory).type === BPF_FS_MAGIC) return false;
    native.mountBpffs(directory);
    return true;
  } catch (cause) {
    throw new OperatorError(
      `cannot mount a bpffs on ${directory} (${codeOf(cause) ?? messageOf(cause)})`,
      'name a directory that exists, and run as root or in a privileged container',
      { cause },
    );
  }
}
