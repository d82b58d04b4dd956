// What CI checks on the oldest supported kernel. `npm run test:kernels` does much more.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { runOnKernel } from './machine.js';

test('Linux 6.1 verifies every program, and a confined agent serves there', async (t) => {
  const script = '"$0" test/kernels/verify.js && "$0" test/kernels/confined.guest.js';
  const { code, output } = await runOnKernel('6.1', ['sh', '-c', script, process.execPath]);
  assert.equal(code, 0, output);
  assert.match(output, /^(#|ℹ) pass 1$/m);
  for (const object of ['veer', 'veer-conntrack']) {
    assert.match(output, new RegExp(`^${object}.bpf.o ingress: \\d+ instructions verified$`, 'm'));
  }
  for (const line of output.match(/^Linux .*|.* verified$/gm)) t.diagnostic(line);
});
