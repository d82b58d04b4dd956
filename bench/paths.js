// Compares veer with kube-proxy and with no proxy, on every path, in shuffled rounds.
// docs/performance.md has the method.
import { execFileSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { Command, Option } from 'commander';
import { REPOSITORY } from '../test/lab/tools.js';
import { CONTENDERS } from './paths/contenders.js';
import { MEASURES } from './paths/measures.js';
import { PATHS } from './paths/paths.js';
import { selectCases } from './paths/cases.js';
import { chartOf, headlineTableOf, summarise, tablesOf } from './paths/summary.js';
import { describeMachine, writeResults } from '../test/support/report.js';

const QUICK = {
  rounds: 5,
  contenders: ['none', 'nftables', 'veer', 'fast'],
  paths: ['pod-local', 'outside-remote'],
  measures: ['connections', 'iperf3'],
};

const some = (name, table) => new Option(`--${name} <name...>`).choices(Object.keys(table));
const command = new Command('npm run bench --')
  .option('--rounds <n>', 'rounds of each case (default: 11 to 101, by case)', (text) =>
    Math.max(1, Number.parseInt(text) || 1),
  )
  .addOption(some('contenders', CONTENDERS))
  .addOption(some('paths', PATHS))
  .addOption(some('measures', MEASURES))
  .option('--other <dir>', 'a built checkout of veer, to run as the contender "other"', (text) =>
    resolve(text),
  )
  .option('--headline', 'only the cases of the last table')
  .addOption(new Option('--quick', 'a few of each, in under a minute').implies(QUICK))
  .option('--out <dir>', 'where paths.json and paths.svg go', join(REPOSITORY, 'out/bench'));
const options = command.parse().opts();

const otherMain = options.other && join(options.other, 'dist/cli/main.js');
if (otherMain && !existsSync(otherMain)) command.error(`${otherMain} is missing; run scripts/build there`);
if (!otherMain && options.contenders?.includes('other')) command.error('the contender "other" needs --other');
const cases = selectCases(options);
if (cases.length === 0) command.error('none of these measures runs on these paths with these contenders');

const packages = cases.flatMap(({ measure }) => MEASURES[measure].packages ?? []);
if (packages.length > 0)
  execFileSync(join(REPOSITORY, 'scripts/setup-neighbours'), packages, { stdio: 'inherit' });
// Importing the lab starts this program again with no route out, so the packages have to come first.
const { runCases } = await import('./paths/run.js');
const results = summarise(await runCases(cases, otherMain));

const machine = describeMachine();
writeResults(options.out, { 'paths.json': { machine, results }, 'paths.svg': chartOf(results) });
console.log(
  [
    machine,
    'Medians of the rounds, ± half the interquartile range. In bold: the median ratio to the faster kube-proxy mode in\n' +
      "the same round; for traffic that is not a Service's, to no proxy; for the crowded veer, to veer.",
    ...tablesOf(results),
    ...headlineTableOf(results),
    `JSON and chart: ${options.out}`,
  ].join('\n\n'),
);
