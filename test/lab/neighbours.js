// Finds the third-party programs that tests run beside veer.
import { existsSync } from 'node:fs';
import { machine } from 'node:os';
import { join } from 'node:path';
import { TOOLS } from './tools.js';

const PROGRAMS = ['usr/sbin', 'usr/bin', 'sbin', 'bin'];
const LIBRARIES = ['usr/lib', 'lib'].flatMap((base) => [`${base}/${machine()}-linux-gnu`, base]);

/**
 * A Debian package that scripts/setup-neighbours has unpacked. `root` holds its files. Under `env`, its programs are
 * found by name, and they find their libraries and Python modules.
 */
export function unpacked(name) {
  const root = join(TOOLS, 'neighbours', name);
  if (!existsSync(root)) throw new Error(`${root} is missing; run scripts/setup`);
  const under = (directories) => directories.map((directory) => join(root, directory)).join(':');
  const env = {
    ...process.env,
    PATH: `${under(PROGRAMS)}:${process.env.PATH}`,
    LD_LIBRARY_PATH: under(LIBRARIES),
    PYTHONPATH: under(['usr/lib/python3/dist-packages']),
  };
  return { root, env };
}
