// veer beside kube-proxy and no proxy at all, on every path, in interleaved rounds. docs/performance.md has the method.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { Command, Option } from 'commander';
import { startLab } from '../lab/index.js';
import { REPOSITORY } from '../lab/tools.js';
import { CONTENDERS, reusePorts, setUpContender } from './paths/contenders.js';
import { crowd } from './paths/crowd.js';
import { buildTools, MEASURES, PATHS } from './paths/measures.js';
import { chartOf, summarise, tablesOf } from './paths/summary.js';
import { describeMachine, writeResults } from './report.js';

const QUICK = {
  rounds: 5,
  contenders: ['none', 'nftables', 'veer', 'fast'],
  paths: ['pod-local', 'outside-remote'],
  measures: ['connections', 'iperf3'],
};

const some = (name, table) =>
  new Option(`--${name} <name...>`).choices(Object.keys(table)).default(Object.keys(table), 'all');
const command = new Command('npm run bench --')
  .option('--rounds <n>', 'rounds of each measure', (text) => Math.max(1, Number.parseInt(text) || 1), 21)
  .addOption(some('contenders', CONTENDERS))
  .addOption(some('paths', PATHS))
  .addOption(some('measures', MEASURES))
  .addOption(new Option('--quick', 'a few of each, in under a minute').implies(QUICK))
  .option('--out <dir>', 'where paths.json and paths.svg go', join(REPOSITORY, 'out/bench'));
const options = command.parse().opts();

function progress(text) {
  if (process.stderr.isTTY) process.stderr.write(`\r\x1b[K${text}`);
  else if (!/round (?!1 )/.test(text)) console.error(text);
}

// The lab, the API server and the proxies keep off the core that is measured.
execFileSync('taskset', ['-a', '-p', '-c', '0', String(process.pid)]);
progress('starting the lab');
const lab = await startLab({
  families: [4],
  proxy: 'none',
  nodeCount: Math.max(3, options.contenders.length * 2),
});
const tools = await buildTools(lab);
reusePorts(lab.ext);
const contenders = [];
for (const [index, name] of options.contenders.entries()) {
  progress(`setting up ${CONTENDERS[name].label}`);
  contenders.push(await setUpContender(lab, name, index, tools.connections));
}
await lab.settled();
// This replaces maps behind the agent's back, so no later change would reach that node's programs.
for (const contender of contenders) if (contender.crowded) await crowd(contender);

const samples = {};
for (const name of Object.keys(MEASURES).filter((each) => options.measures.includes(each))) {
  const measure = MEASURES[name];
  for (const contender of contenders) await measure.prepare?.(contender);
  for (const path of options.paths.filter((each) => measure.paths?.includes(each) ?? true)) {
    const entrants = contenders.filter(
      (each) => (each.only?.includes(path) ?? true) && PATHS[path].of(each, lab),
    );
    // Round 0 warms up. The order turns, so that nobody always follows the same neighbour.
    for (let round = 0; round <= options.rounds; round++) {
      progress(`${name}, ${PATHS[path].label}: round ${round} of ${options.rounds}`);
      for (const turn of entrants.keys()) {
        const contender = entrants[(turn + round) % entrants.length];
        const [client, to] = PATHS[path].of(contender, lab);
        const sample = await measure.take({ lab, tools, contender, client, to });
        for (const [figure, value] of Object.entries(sample)) {
          const byContender = ((samples[figure] ??= {})[path] ??= {});
          byContender[contender.name] ??= [];
          if (round > 0) byContender[contender.name].push(value);
        }
      }
    }
  }
}
progress('\n');
await lab.close();

const results = summarise(samples);
const machine = describeMachine();
writeResults(options.out, {
  'paths.json': { machine, rounds: options.rounds, results },
  'paths.svg': chartOf(results),
});
console.log(
  [
    machine,
    `Medians of ${options.rounds} rounds, ± half the interquartile range. In bold: the median ratio to the faster kube-proxy\n` +
      "mode in the same round; for traffic that is not a Service's, to no proxy; for the crowded veer, to veer.",
    ...tablesOf(results),
    `JSON and chart: ${options.out}`,
  ].join('\n\n'),
);
