// Puts programs of this machine, and the libraries that they load, into a root file system.
import { execFile } from 'node:child_process';
import { existsSync, realpathSync } from 'node:fs';
import { chmod, copyFile, mkdir, writeFile } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { promisify } from 'node:util';

export const run = promisify(execFile);

export const ENVIRONMENT = ['PATH=/usr/bin'];

export async function addFile(root, path, source) {
  const target = join(root, path);
  await mkdir(dirname(target), { recursive: true });
  await copyFile(source, target);
}

export async function addText(root, path, text, mode = 0o644) {
  const target = join(root, path);
  await mkdir(dirname(target), { recursive: true });
  await writeFile(target, text);
  await chmod(target, mode);
}

/** The libraries and the dynamic loader of an ELF file, as `[path in the image, path here]`. */
async function librariesOf(file) {
  const { stdout } = await run('ldd', [file]).catch((error) => {
    if (/not a dynamic executable/.test(error.stderr)) return { stdout: '' };
    throw error;
  });
  const missing = stdout.match(/(\S+) => not found/);
  if (missing) throw new Error(`${file} needs ${missing[1]}, which is not installed`);
  return [...stdout.matchAll(/^\s+(\S+)(?: => (\S+))? \(0x/gm)].flatMap(([, name, found]) => {
    if (name.startsWith('/')) return [[name, name]];
    return found ? [[`/usr/lib/${name}`, found]] : [];
  });
}

/** Adds an ELF file and what it loads. Of two libraries with one name the first stays. Returns their sources. */
export async function addProgram(root, path, source) {
  await addFile(root, path, source);
  const libraries = (await librariesOf(source)).filter(([target]) => !existsSync(join(root, target)));
  await Promise.all(libraries.map(([target, found]) => addFile(root, target, found)));
  return libraries.map(([, found]) => found);
}

/** Adds the copyright files of the Debian packages that own these libraries, where there are any. */
export async function addCopyrights(root, libraries) {
  const patterns = libraries.map((library) => `*/${basename(realpathSync(library))}`);
  // dpkg fails if any one file belongs to no package, and still lists the others.
  const { stdout = '' } = await run('dpkg', ['--search', ...patterns]).catch((error) => error);
  for (const name of new Set(stdout.match(/^[a-z0-9][\w.+-]+(?=:)/gm))) {
    const path = `/usr/share/doc/${name}/copyright`;
    if (existsSync(path)) await addFile(root, path, path);
  }
}

/** The path of a program on PATH. */
export function findProgram(name) {
  const path = [...process.env.PATH.split(':'), '/usr/sbin']
    .map((directory) => join(directory, name))
    .find((candidate) => existsSync(candidate));
  if (!path) throw new Error(`${name} is not installed; run scripts/setup`);
  return path;
}
