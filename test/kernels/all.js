// usage: npm run test:kernels [-- SERIES...]
// On each of Debian's kernels: the verifier, the packet tests, and real traffic over many kinds of link.
import { execFileSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { REPOSITORY } from '../lab/tools.js';
import { runOnKernel } from '../support/vm/machine.js';

const TIMEOUT = 45 * 60_000;
const series = process.argv.length > 2 ? process.argv.slice(2) : ['6.1', '6.12'];
// An emulated machine has one slow core, and these tests need two cores or must outrun the flows' timers.
const NEED_A_REAL_MACHINE = /^(races|capacity|lifetime|bad-bytes)\./;
const packetTests = readdirSync(join(REPOSITORY, 'test/packet')).filter(
  (name) => name.endsWith('.test.js') && !NEED_A_REAL_MACHINE.test(name),
);
const files = [
  'kernels/verify.js',
  ...packetTests.map((name) => `packet/${name}`),
  'kernels/traffic.guest.js',
  'kernels/probe.guest.js',
  'kernels/tunnel.guest.js',
];
const SCRIPT = `
  status=0
  for file; do "$0" --test-reporter=spec "test/$file" || { echo "FAILED: test/$file"; status=1; }; done
  exit $status`;

async function passesOn(one) {
  let partial = '';
  const onOutput = (text) => {
    const lines = (partial + text).split('\n');
    partial = lines.pop();
    for (const line of lines) console.log(`[${one}] ${line}`);
  };
  const { code } = await runOnKernel(one, ['sh', '-c', SCRIPT, process.execPath, ...files], {
    timeout: TIMEOUT,
    onOutput,
  });
  return code === 0;
}

execFileSync(join(REPOSITORY, 'scripts/setup-kernels'), series, { stdio: 'inherit' });
const results = await Promise.all(series.map(passesOn));
series.forEach((one, index) => console.log(`Linux ${one}: ${results[index] ? 'passed' : 'FAILED'}`));
process.exitCode = results.every(Boolean) ? 0 : 1;
