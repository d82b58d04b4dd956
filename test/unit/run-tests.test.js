// The runner of these tests: when files start, and that no failure is lost.
import assert from 'node:assert/strict';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { setImmediate as settled } from 'node:timers/promises';
import { schedule, WINDOW_MS } from '../../scripts/lib/schedule.js';
import { exec } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';

const scratch = mkdtempSync(join(tmpdir(), 'veer-runner-'));
after(() => rmSync(scratch, { recursive: true }));

test('more files start only while the cores have room, up to a limit, and are not replaced', async (t) => {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  const ends = [];
  let spare = 0.1;
  const jobs = Array.from({ length: 9 }, () => () => new Promise((resolve) => ends.push(resolve)));
  schedule(jobs, { least: 3, most: 5, watch: () => () => spare });
  const startedAfterWindow = () => {
    t.mock.timers.tick(WINDOW_MS);
    return ends.length;
  };
  assert.equal(startedAfterWindow(), 3);
  spare = 1;
  assert.deepEqual([startedAfterWindow(), startedAfterWindow(), startedAfterWindow()], [4, 5, 5]);
  spare = 0;
  const started = [];
  for (let index = 0; index < 9; index++) {
    ends[index]();
    await settled();
    started.push(ends.length);
  }
  assert.deepEqual(started, [5, 5, 6, 7, 8, 9, 9, 9, 9]);
});

const FILES = {
  passes: "test('one', () => {}); test('two', () => {});",
  fails: "test('three', () => { throw new Error('no'); });",
  crashes: "process.kill(process.pid, 'SIGKILL');",
};

function runTests(...names) {
  const files = names.map((name) => {
    const file = join(scratch, `${name}.mjs`);
    writeFileSync(file, `import { test } from 'node:test'; ${FILES[name]}`);
    return file;
  });
  const argv = [process.execPath, 'scripts/run-tests.js', '--test-reporter=tap', ...files];
  return exec(argv, { cwd: REPOSITORY, check: false, env: { ...process.env, NODE_TEST_CONTEXT: undefined } });
}

test('the files get one report, and one that fails or crashes fails the run', async () => {
  for (const name of ['fails', 'crashes']) {
    const { code, stdout } = await runTests(name, 'passes');
    assert.deepEqual(
      [code, ...stdout.match(/^((not )?ok \d+|1\.\.\d+|# (tests|pass|fail) \d+)/gm)],
      [1, 'not ok 1', 'ok 2', 'ok 3', '1..3', '# tests 3', '# pass 2', '# fail 1'],
    );
  }
  assert.equal((await runTests('passes')).code, 0);
});
