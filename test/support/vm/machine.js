// Runs a command on another kernel under QEMU. The guest sees this machine's files read-only, and has no network device.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import {
  copyFileSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { exec } from '../../lab/process.js';
import { REPOSITORY, TOOLS } from '../../lab/tools.js';

const ROOT_MODULES = ['virtio_pci', '9pnet_virtio', '9p'];

/** One of the BPF objects calls into these modules. The agent loads them itself, but the tests' loaders do not. */
const CONNTRACK_MODULES = ['nf_conntrack', 'nf_nat'];

/**
 * With ERMS or FSRM, Linux copies and clears memory by string instructions that QEMU emulates a byte at a time, and
 * the verifier does little else. Five-level paging would lengthen every emulated page walk.
 */
const CPU = 'max,erms=off,fsrm=off,la57=off';

/** Hardening and self-tests only cost time here. Debian's kernels would clear every allocation. */
/** On a busy host, the guest's check of its timer can fail, and the kernel then panics. */
const KERNEL_ARGUMENTS =
  'console=ttyS0 no_timer_check quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0';

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

async function buildInitramfs(kernel, directory, argv, preloaded) {
  const root = join(directory, 'root');
  mkdirSync(join(root, 'modules'), { recursive: true });
  copyFileSync('/bin/busybox', join(root, 'busybox'));
  copyFileSync(fileURLToPath(new URL('init.sh', import.meta.url)), join(root, 'init'));

  const [release] = readdirSync(join(kernel, 'lib/modules'));
  const { stdout } = await exec([
    'modprobe',
    '-d',
    kernel,
    '-S',
    release,
    '--show-depends',
    '-a',
    ...ROOT_MODULES,
  ]);
  const modules = new Set([...stdout.matchAll(/^insmod (\S+)/gm)].map(([, path]) => path));
  [...modules].forEach((path, index) =>
    copyFileSync(path, join(root, 'modules', `${index + 10}-${basename(path)}`)),
  );

  const environment = {
    PATH: process.env.PATH,
    XDG_CACHE_HOME: join(TOOLS, '..'),
    TMPDIR: '/run',
    KERNEL: kernel,
  };
  const exports = Object.entries(environment).map(([name, value]) => `export ${name}=${quoted(value)}\n`);
  const loads = preloaded.map((name) => `/run/modprobe ${name}\n`);
  writeFileSync(
    join(root, 'job'),
    `${[...exports, ...loads].join('')}cd ${quoted(REPOSITORY)} && ${argv.map(quoted).join(' ')}\n`,
  );
  await exec(['sh', '-c', 'find . | cpio --quiet --create --format=newc >../initramfs'], { cwd: root });
  return join(directory, 'initramfs');
}

/** Boots the kernel of a series such as 6.1, runs `argv` in the repository, and resolves to `{ code, output }`. */
export async function runOnKernel(series, argv, options = {}) {
  const { timeout = 600_000, cpus = 1, modules = CONNTRACK_MODULES, onOutput } = options;
  const kernel = join(TOOLS, 'kernels', series);
  if (!existsSync(kernel)) throw new Error(`${kernel} is missing; run scripts/setup-kernels ${series}`);
  const directory = mkdtempSync(join(tmpdir(), 'veer-kernel-'));
  try {
    const consoleFile = join(directory, 'console');
    const initramfs = await buildInitramfs(kernel, directory, argv, modules);
    const machine = [
      ...['-accel', 'tcg', '-cpu', CPU, '-smp', String(cpus), '-m', '1536'],
      ...['-nodefaults', '-nic', 'none', '-display', 'none', '-no-reboot'],
      ...['-kernel', join(kernel, 'vmlinuz'), '-initrd', initramfs],
      ...['-append', KERNEL_ARGUMENTS],
      // The first port has the kernel's messages, and the second the command's.
      ...['-serial', `file:${consoleFile}`, '-serial', 'stdio'],
      ...['-virtfs', 'local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap'],
    ];
    const qemu = spawn('setpriv', ['--pdeathsig', 'KILL', 'qemu-system-x86_64', ...machine], {
      stdio: ['ignore', 'pipe', 'inherit'],
      timeout,
      killSignal: 'SIGKILL',
    });
    let output = '';
    qemu.stdout.setEncoding('utf8').on('data', (text) => {
      output += text;
      onOutput?.(text);
    });
    await once(qemu, 'close');
    const kernelLog = existsSync(consoleFile) ? readFileSync(consoleFile, 'utf8') : '';
    const [, code] = /^job ended with (\d+)/m.exec(kernelLog) ?? [];
    if (code === undefined)
      throw new Error(
        `Linux ${series} did not finish the job${qemu.killed ? ' in time' : ''}:\n${output.slice(-4000)}\n${kernelLog}`,
      );
    return { code: Number(code), output };
  } finally {
    rmSync(directory, { recursive: true, force: true });
  }
}
