#!/usr/bin/env node
// usage: scripts/on-kernel.js SERIES [COMMAND]...
// Runs a command on Debian's 6.1 or 6.12 under QEMU. Without one, it has that kernel verify every program.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { runOnKernel } from '../test/support/vm/machine.js';
import { REPOSITORY } from '../test/lab/tools.js';

const [series, ...command] = process.argv.slice(2);
if (series === undefined) {
  console.error('usage: scripts/on-kernel.js SERIES [COMMAND]...');
  process.exit(2);
}
execFileSync(join(REPOSITORY, 'scripts/setup-kernels'), [series], { stdio: 'inherit' });
const argv = command.length > 0 ? command : [process.execPath, 'test/kernels/verify.js'];
const { code } = await runOnKernel(series, argv, {
  timeout: 0,
  onOutput: (text) => process.stdout.write(text),
});
process.exitCode = code;
