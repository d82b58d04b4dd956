// The lab's isolation and clean-up. This file stays outside the sandbox, so that it can see what a lab leaves.
import assert from 'node:assert/strict';
import { existsSync, readFileSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { labCgroup, sweepLabCgroups } from '../lab/cgroups.js';
import { exec, Process } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';
import { until } from '../lab/wait.js';

const PROGRAM = `
  const { startLab } = await import(${JSON.stringify(new URL('../lab/index.js', import.meta.url))});
  await startLab({ flavour: 'vxlan' });
  console.log('lab is up');
`;

async function machineState() {
  const listings = [
    ['ip', '-oneline', 'link'],
    ['ip', 'route'],
    ['ip', 'netns'],
  ];
  const outputs = await Promise.all(listings.map((argv) => exec(argv)));
  return [...outputs.map(({ stdout }) => stdout), readFileSync('/proc/self/mounts', 'utf8')];
}

test('a lab has no route out, and leaves nothing when it is killed', async (t) => {
  const before = await machineState();
  const lab = new Process([process.execPath, '--input-type=module', '--eval', PROGRAM]);
  t.after(() => lab.kill());
  await lab.logged(/lab is up/, { timeout: 120_000 });
  const enter = async (...argv) =>
    (await exec([join(REPOSITORY, 'scripts/lab-enter'), lab.pid, ...argv])).stdout;

  assert.match(await enter('c1', 'kubectl', 'get', 'nodes'), /n1.*\n.*n2.*\n.*n3/);
  assert.equal(await enter('switch', 'ip', 'route', 'show', 'default'), '');
  assert.notEqual(
    (await enter('switch', 'readlink', '/proc/self/ns/net')).trim(),
    readlinkSync('/proc/self/ns/net'),
  );
  assert.deepEqual(await machineState(), before);

  const cgroup = labCgroup(lab.pid);
  const processes = readFileSync(join(cgroup, 'cgroup.procs'), 'utf8').trim().split('\n');
  const programs = JSON.parse((await exec(['bpftool', '--json', 'cgroup', 'show', cgroup])).stdout);
  assert.ok(processes.length > 5 && programs.length > 0, 'the agents run in the cgroup and have hooks on it');

  await lab.kill();
  await until('its processes to end', () => processes.every((pid) => !isAlive(pid)));
  await until('its cgroup to be swept', () => {
    sweepLabCgroups();
    return !existsSync(cgroup);
  });
  for (const { id } of programs) {
    const show = () => exec(['bpftool', 'prog', 'show', 'id', id], { check: false });
    await until(`program ${id} to be unloaded`, async () => (await show()).code !== 0);
  }
  assert.deepEqual(await machineState(), before);
});

/** A zombie that its new parent has yet to reap has no namespaces. */
const isAlive = (pid) => existsSync(`/proc/${pid}/ns/net`);
