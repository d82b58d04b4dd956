// Runs the addon's tests again, against a build with ASan and UBSan.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { test } from 'node:test';
import { exec } from '../lab/process.js';

const ROOT = join(import.meta.dirname, '../..');
const ADDON = join(ROOT, 'out/sanitize/veer.node');

await exec([join(ROOT, 'scripts/build'), '--sanitize'], { timeout: 600_000 });
const runtime = /libasan\S* => (\S+)/.exec((await exec(['ldd', ADDON])).stdout)?.[1];
assert.ok(runtime, `${ADDON} does not use libasan; build it with g++`);

const env = {
  ...process.env,
  NODE_TEST_CONTEXT: undefined,
  VEER_ADDON: ADDON,
  // Node.js is not instrumented, so ASan's runtime has to be loaded ahead of it.
  LD_PRELOAD: runtime,
  // Node.js and the tools that the tests run do not free everything at exit.
  ASAN_OPTIONS: 'detect_leaks=0',
};

for (const topic of ['maps', 'programs', 'hooks', 'system', 'lifetimes']) {
  const file = `${topic}.test.js`;
  test(`${file} passes under the sanitizers`, async () => {
    const argv = [process.execPath, '--test-reporter=tap', join(import.meta.dirname, file)];
    const { code, stdout, stderr } = await exec(argv, { env, check: false });
    assert.equal(code, 0, stdout + stderr);
    assert.match(stdout, /^# pass [1-9]/m);
  });
}
