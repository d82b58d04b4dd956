// A memory cgroup below the lab's own, with either version of the controller.
import { existsSync, mkdirSync, readFileSync, rmdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { exec } from './process.js';
import { CGROUP, SCRATCH } from './sandbox.js';
import { until } from './wait.js';

const PREFIX = `veer-lab-${process.env.VEER_LAB}-memory-`;
const VERSION_1 = {
  root: join(SCRATCH, 'memory'),
  limit: 'memory.limit_in_bytes',
  usage: 'memory.usage_in_bytes',
  events: 'memory.oom_control',
  mount:
    'mount -t tmpfs cgroups /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory && mount -t cgroup -o memory memory /sys/fs/cgroup/memory',
};
const VERSION_2 = {
  root: CGROUP,
  limit: 'memory.max',
  usage: 'memory.current',
  events: 'memory.events',
  mount: 'mount -t cgroup2 cgroup2 /sys/fs/cgroup',
};

const read = (...path) => readFileSync(join(...path), 'utf8');

/** In the lab's cgroup namespace, the root of either hierarchy is the cgroup that the lab runs in. */
async function prepare() {
  if (!/^\d+:memory:/m.test(read('/proc/self/cgroup'))) {
    // A cgroup that hands a controller on may hold no process itself.
    mkdirSync(join(CGROUP, 'rest'), { recursive: true });
    for (const pid of read(CGROUP, 'cgroup.procs').match(/^[1-9]\d*/gm) ?? [])
      writeFileSync(join(CGROUP, 'rest/cgroup.procs'), pid);
    writeFileSync(join(CGROUP, 'cgroup.subtree_control'), '+memory');
    return VERSION_2;
  }
  if (!existsSync(VERSION_1.root)) {
    mkdirSync(VERSION_1.root);
    await exec(['mount', '-t', 'cgroup', '-o', 'memory', 'memory', VERSION_1.root]);
  }
  return VERSION_1;
}

let made = 0;

export async function createMemoryCgroup(limitBytes) {
  const version = await prepare();
  const path = join(version.root, PREFIX + made++);
  mkdirSync(path);
  writeFileSync(join(path, version.limit), String(limitBytes));
  const stat = (name) => Number(new RegExp(`^${name} (\\d+)`, 'm').exec(read(path, 'memory.stat'))[1]);
  const enter = ['sh', '-c', 'echo $$ >"$0/cgroup.procs" && exec "$@"', path];
  return {
    /** Runs a command in the cgroup. */
    enter,
    /** The same, with the cgroup at /sys/fs/cgroup, as in a container. */
    wrapper: [...enter, 'unshare', '--cgroup', '--mount', 'sh', '-c', `${version.mount} && exec "$@"`, 'sh'],
    usage: () => Number(read(path, version.usage)),
    pageCache: () => stat('active_file') + stat('inactive_file'),
    kills: () => Number(/^oom_kill (\d+)/m.exec(read(path, version.events))[1]),
    remove: () => until(`${path} to be empty`, () => rmdirSync(path) ?? true),
  };
}
