// Importing this module runs the whole program again inside new namespaces and a cgroup of its own.
// The first process only waits, so the importer's code runs once, inside.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { cgroup2Mount, createLabCgroup, removeCgroup, sweepLabCgroups } from './cgroups.js';
import { until } from './wait.js';

/** A private tmpfs. */
export const SCRATCH = '/run/lab';
export const BPFFS = `${SCRATCH}/bpf`;
/** The lab's own cgroup, which holds every process of the lab. */
export const CGROUP = `${SCRATCH}/cgroup`;

async function runInSandbox() {
  if (process.getuid() !== 0) throw new Error('the lab makes network namespaces; run it as root');
  sweepLabCgroups();
  const cgroup = createLabCgroup();
  const argv = [
    ...['--pdeathsig', 'KILL'],
    ...['sh', '-c', 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup],
    ...['unshare', '--mount', '--net', '--pid', '--cgroup', '--fork', '--kill-child', '--mount-proc'],
    ...[fileURLToPath(new URL('sandbox.sh', import.meta.url)), cgroup2Mount()],
    ...[process.execPath, ...process.execArgv, ...process.argv.slice(1)],
  ];
  const env = { ...process.env, VEER_LAB: String(process.pid) };
  const sandbox = spawn('setpriv', argv, { stdio: 'inherit', env });
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => sandbox.kill('SIGKILL'));
  const [code] = await once(sandbox, 'exit');
  await until(`${cgroup} to be empty`, () => removeCgroup(cgroup));
  return code ?? 1;
}

if (!process.env.VEER_LAB) process.exit(await runInSandbox());
