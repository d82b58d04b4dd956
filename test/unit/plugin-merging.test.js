// How the plugin asks many nodes, and merges their answers and their failures.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { test } from 'node:test';
import { setImmediate as turn } from 'node:timers/promises';
import { Fleet } from '../../dist/plugin/fleet.js';
import { describeReports, mergeReports } from '../../dist/plugin/merged/doctor.js';
import { sumSamples } from '../../dist/plugin/merged/top.js';
import { failureOf, NodeError } from '../../dist/plugin/remote-command.js';
import { exec } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';

const NO_GAPS = { failedNodes: [], nodesWithoutVeer: [] };

const namesOf = (count) => Array.from({ length: count }, (_, index) => `n${index + 1}`);
const fleetOf = (count) =>
  new Fleet({ running: namesOf(count).map((name) => ({ metadata: { name } })), failed: [], withoutVeer: [] });
const report = (findings, passed = ['kernel']) => ({
  healthy: findings.every(({ severity }) => severity !== 'error'),
  ...{ findings, unchecked: [], passed },
});

test('doctor shows one fault once, even where its words differ by node, and errors first', () => {
  const shared = { check: 'cni', severity: 'warning', problem: 'hairpin is off', fix: 'turn it on' };
  const own = (node) => ({
    check: 'routes',
    severity: 'error',
    problem: `${node} has no route`,
    fix: 'add one',
  });
  const reports = new Map(namesOf(5).map((node) => [node, report([shared, own(node)])]));
  reports.set('n6', report([shared], ['kernel', 'routes']));
  const merged = mergeReports(reports, NO_GAPS);
  assert.deepEqual([merged.healthy, merged.findings.length, merged.passed], [false, 6, ['kernel']]);
  assert.deepEqual(describeReports(merged), [
    'error    routes on n1, n2, n3, n4 and n5:',
    '         n1: n1 has no route',
    '         n2: n2 has no route',
    '         n3: n3 has no route',
    '         fix: add one',
    '         2 more like these, on n4 and n5; -o json has all.',
    '',
    'warning  cni on all 6 nodes: hairpin is off',
    '         fix: turn it on',
    '',
    '1 error, 1 warning on 6 nodes; 1 check passed on each.',
  ]);
});

test('doctor does not call a cluster healthy if a node did not answer', () => {
  const gaps = { ...NO_GAPS, failedNodes: [{ node: 'n2' }] };
  const merged = mergeReports(new Map([['n1', report([])]]), gaps);
  assert.equal(merged.healthy, false);
  assert.match(describeReports(merged).at(-1), /^No findings on 1 node;.* 1 node could not be checked\.$/);
  assert.deepEqual(describeReports(mergeReports(new Map(), gaps)), ['1 node could not be checked.']);
});

test('top sums by Service, also a counter that only some nodes have', () => {
  const traffic = (service, counters) => ({ service, perSecond: counters, total: counters });
  const sample = (flows, ...services) => ({ flows, halfOpen: 1, heaviestSource: { flows }, services });
  const sum = sumSamples(
    new Map([
      ['n2', sample(5, traffic('a/web', { connections: 1 }), traffic('a/db', { connections: 4 }))],
      ['n1', sample(7, traffic('a/web', { connections: 2, newer: 3 }))],
    ]),
  );
  assert.deepEqual(
    [sum.nodes, sum.flows, sum.halfOpen, sum.heaviestSource],
    [['n1', 'n2'], 12, 2, { flows: 7 }],
  );
  assert.deepEqual(
    sum.services.map(({ service, perSecond, total }) => ({ service, perSecond, total })),
    [traffic('a/web', { connections: 3, newer: 3 }), traffic('a/db', { connections: 4 })],
  );
});

test('a large cluster is asked 16 nodes at a time, past a node that fails', async () => {
  const fleet = fleetOf(200);
  let [busy, most] = [0, 0];
  const answers = await fleet.ask(async (node) => {
    most = Math.max(most, ++busy);
    await turn();
    busy--;
    if (node === 'n3') throw new NodeError(node, 'it broke', 'mend it');
    return node;
  });
  assert.deepEqual([most, answers.size], [16, 199]);
  assert.deepEqual(fleet.gaps.failedNodes, [{ node: 'n3', problem: 'it broke', fix: 'mend it' }]);
});

test('a stream runs on up to 50 nodes, and more are refused', () => {
  fleetOf(50).watched();
  assert.throws(
    () => fleetOf(51).watched(),
    /at most 50 nodes, and veer runs on 51; choose some with --nodes/,
  );
});

test('a slow reader holds the nodes back, and loses nothing', async () => {
  let [made, read, furthest] = [0, 0, 0];
  const items = fleetOf(3).merge(async function* () {
    for (let index = 0; index < 500; index++) yield ++made;
  });
  for await (const item of items) {
    furthest = Math.max(furthest, made - item);
    read++;
    await turn();
  }
  assert.equal(read, 1500);
  assert.ok(furthest < 100, `${furthest} items piled up`);
});

test('an agent that does not know a command or a flag is called older', async () => {
  const pod = { node: 'n1', image: 'veer:0.0.1' };
  for (const args of [['newer'], ['trace', '--newer']]) {
    const { code, stderr } = await exec([process.execPath, join(REPOSITORY, 'dist/cli/main.js'), ...args], {
      check: false,
    });
    const { message } = failureOf(pod, [stderr.trim(), `command terminated with exit code ${code}`], code);
    assert.match(
      message,
      /^n1: its veer \(veer:0.0.1\) is older than this plugin: unknown .*newer"?; upgrade veer$/,
    );
  }
});

test('a command ends with its input, even if nobody reads its output', async (t) => {
  const script = `
    const { untilInputEndsOption } = await import(process.argv[1]);
    untilInputEndsOption().parseArg();
    process.on('SIGTERM', () => process.exitCode = 7);
    process.stdout.write('x'.repeat(1 << 24));`;
  const module = join(REPOSITORY, 'dist/cli/commands/until-input-ends.js');
  const child = spawn(process.execPath, ['--input-type=module', '--eval', script, module], {
    timeout: 60_000,
    killSignal: 'SIGKILL',
  });
  t.after(() => child.stdout.destroy());
  await once(child.stdout, 'readable');
  child.stdin.end();
  assert.deepEqual(await once(child, 'exit'), [7, null]);
});
