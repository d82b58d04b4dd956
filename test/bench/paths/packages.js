// Fetches the Debian packages that only the benchmark needs, to where `unpacked` finds them.
// Like scripts/setup-neighbours it installs nothing, because installing nginx would start it on the machine's own network.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync } from 'node:fs';
import { userInfo } from 'node:os';
import { join } from 'node:path';
import { TOOLS } from '../../lab/tools.js';

const NEIGHBOURS = join(TOOLS, 'neighbours');

function unpack(name, work) {
  const call = (program, ...args) => execFileSync(program, args, { cwd: work, encoding: 'utf8' });
  const simulation = call('apt-get', 'install', '--simulate', '--no-install-recommends', name);
  const names = new Set([name, ...(simulation.match(/(?<=^Inst )\S+/gm) ?? [])]);
  console.error(`unpacking ${[...names].join(' ')}`);
  call('apt-get', '-o', `APT::Sandbox::User=${userInfo().username}`, 'download', '-qq', ...names);
  for (const archive of readdirSync(work)) call('dpkg-deb', '--extract', archive, 'root');
  renameSync(join(work, 'root'), join(NEIGHBOURS, name));
}

export function unpackPackages(names) {
  for (const name of names) {
    if (existsSync(join(NEIGHBOURS, name))) continue;
    mkdirSync(NEIGHBOURS, { recursive: true });
    const work = mkdtempSync(join(NEIGHBOURS, 'partial-'));
    try {
      unpack(name, work);
    } catch (cause) {
      throw new Error(`cannot unpack ${name}; run apt-get update, or leave nginx out of --measures`, {
        cause,
      });
    } finally {
      rmSync(work, { recursive: true });
    }
  }
}
