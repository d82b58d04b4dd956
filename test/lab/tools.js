// The paths of the programs that scripts/setup installs.
import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const REPOSITORY = fileURLToPath(new URL('../..', import.meta.url));
export const TOOLS = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'kube-veer');
export const CNI_PLUGINS = join(TOOLS, 'cni');

/** Node.js with the flag by which scripts/run-tests.js saves CPU. Benchmarks and the demo have no such flag. */
export const NODE = [
  process.execPath,
  ...process.execArgv.filter((flag) => flag.startsWith('--interrupt-budget')),
];
export const VEER = [...NODE, join(REPOSITORY, 'dist/cli/main.js')];

/** The environment for Go programs. Fewer collections, and no idle threads that spin, leave more CPU to the tests. */
export const LEAN_GO = { GOGC: '400', GOMAXPROCS: '1' };

/** The path of a program that scripts/setup installs: kubectl, etcd, helm and so on. */
export function tool(name) {
  const path = join(TOOLS, 'bin', name);
  if (!existsSync(path)) throw new Error(`${path} is missing; run scripts/setup`);
  return path;
}

/** The command of a release that scripts/setup builds. */
export function releasedVeer(commit) {
  const main = join(TOOLS, 'releases', commit, 'dist/cli/main.js');
  if (!existsSync(main)) throw new Error(`${main} is missing; run scripts/setup`);
  return [...NODE, main];
}
