// veer's root file system: the Node.js that runs this script, the built checkout, and their libraries.
import { existsSync, readFileSync } from 'node:fs';
import { cp, mkdir, symlink } from 'node:fs/promises';
import { basename, join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { addCopyrights, addFile, addProgram, addText, run } from './root.js';

const CHECKOUT = fileURLToPath(new URL('../..', import.meta.url));

const readJson = (name) => JSON.parse(readFileSync(join(CHECKOUT, name), 'utf8'));

const VERSION = readJson('package.json').version;
/** Under localhost, so that a node that lacks the image never pulls someone else's. */
export const IMAGE = `localhost/kube-veer:${VERSION}`;

const HOME = '/usr/lib/kube-veer';
const NODE = '/usr/bin/node';
const ADDON = 'out/release/veer.node';
const MAIN = 'dist/cli/main.js';
const BUILD_ONLY = /^node_modules\/(@types\/|node-addon-api$|undici-types$)/;
const NOT_RUN = /^(\..*|node_modules|prebuilds|tests?|examples?|benchmarks?|.*\.(map|[cm]?ts|md))$/;

const isNeeded = (name) => /^(licen[cs]e|notice)/i.test(name) || !NOT_RUN.test(name);

function addTree(root, path) {
  const source = join(CHECKOUT, path);
  const filter = (file) => file === source || isNeeded(basename(file));
  return cp(source, join(root, HOME, path), { recursive: true, filter });
}

function runtimePackages() {
  return Object.entries(readJson('package-lock.json').packages)
    .filter(([path, { dev }]) => path !== '' && !dev && !BUILD_ONLY.test(path))
    .map(([path]) => path)
    .filter((path) => existsSync(join(CHECKOUT, path)));
}

async function addNode(root) {
  const libraries = await addProgram(root, NODE, process.execPath);
  await run('strip', [join(root, NODE)]);
  const licence = ['LICENSE', 'share/doc/nodejs/copyright', 'share/doc/nodejs/LICENSE']
    .map((name) => resolve(process.execPath, '../..', name))
    .find((path) => existsSync(path));
  if (licence) await addFile(root, '/usr/share/doc/node/copyright', licence);
  return libraries;
}

/** The image has no /usr/bin/env, so the command names its interpreter. */
async function addCommand(root) {
  const main = readFileSync(join(CHECKOUT, MAIN), 'utf8');
  const shebang = '#!/usr/bin/env node\n';
  if (!main.startsWith(shebang)) throw new Error(`${MAIN} must start with ${shebang}`);
  await addText(root, join(HOME, MAIN), main.replace(shebang, `#!${NODE}\n`), 0o755);
  await symlink(join(HOME, MAIN), join(root, '/usr/bin/veer'));
}

export const unbuiltPath = () =>
  [ADDON, MAIN, 'dist/cli/bundle.cjs', 'dist/bpf'].find((path) => !existsSync(join(CHECKOUT, path)));

export async function stageVeer(root) {
  const unbuilt = unbuiltPath();
  if (unbuilt) throw new Error(`${unbuilt} is missing; run "npm run build"`);
  await mkdir(root, { recursive: true });
  // Node.js goes first, because a C++ library that comes with it is newer than the system's, and the first one
  // added stays.
  const libraries = await addNode(root);
  libraries.push(...(await addProgram(root, join(HOME, ADDON), join(CHECKOUT, ADDON))));
  for (const path of ['dist', 'package.json', 'LICENSE', ...runtimePackages()]) await addTree(root, path);
  await addCopyrights(root, libraries);
  await addText(root, '/etc/passwd', 'root:x:0:0:root:/:/sbin/nologin\n');
  await addText(root, '/etc/group', 'root:x:0:\n');
  await addText(root, '/etc/nsswitch.conf', 'hosts: files dns\n');
  await addCommand(root);
}
