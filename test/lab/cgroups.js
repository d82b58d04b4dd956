// Makes and removes the cgroup that holds a lab's processes.
import { existsSync, mkdirSync, readdirSync, readFileSync, rmdirSync } from 'node:fs';
import { join } from 'node:path';

const PREFIX = 'veer-lab-';

export function cgroup2Mount() {
  const mount = readFileSync('/proc/self/mounts', 'utf8')
    .split('\n')
    .map((line) => line.split(' '))
    .find(([, , type]) => type === 'cgroup2');
  if (!mount) throw new Error('the lab needs cgroup v2; mount it, for example at /sys/fs/cgroup/unified');
  return mount[1];
}

/** The cgroup of the lab that the process `pid` started. */
export const labCgroup = (pid) => join(cgroup2Mount(), PREFIX + pid);

export function createLabCgroup() {
  const path = labCgroup(process.pid);
  mkdirSync(path, { recursive: true });
  return path;
}

/** Removes a cgroup and those below it. Returns false while one still has processes. */
export function removeCgroup(path) {
  try {
    for (const entry of readdirSync(path, { withFileTypes: true })) {
      if (entry.isDirectory()) removeCgroup(join(path, entry.name));
    }
    rmdirSync(path);
    return true;
  } catch (error) {
    if (error.code !== 'EBUSY' && error.code !== 'ENOENT') throw error;
    return error.code === 'ENOENT';
  }
}

/** An empty cgroup is all that outlives a lab killed with SIGKILL. */
export function sweepLabCgroups() {
  for (const name of readdirSync(cgroup2Mount())) {
    const pid = name.slice(PREFIX.length);
    if (name.startsWith(PREFIX) && !existsSync(`/proc/${pid}`)) removeCgroup(labCgroup(pid));
  }
}
