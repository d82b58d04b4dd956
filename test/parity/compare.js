// Runs the suite against kube-proxy and veer, and prints the outcomes side by side.
import { Command, Option } from 'commander';
import { FLAVOURS, startControlPlane } from '../lab/index.js';
import { combinations } from '../support/concurrency.js';
import { MODES } from '../support/parity/modes.js';
import { markdownTable } from '../support/report.js';
import { applicable, select, TAGS } from './selection.js';
import { runSuite } from './suite.js';

const some = (flag, help, choices, preset) => new Option(flag, help).choices(choices).default(preset);

const options = new Command('npm run test:parity --')
  .addOption(some('--proxy <names...>', 'proxies to run', ['nftables', 'veer'], ['nftables', 'veer']))
  .addOption(some('--flavour <names...>', 'CNI flavours', FLAVOURS, FLAVOURS))
  .addOption(some('--mode <names...>', "veer's modes", Object.keys(MODES), ['sockets']))
  .addOption(some('--family <numbers...>', "the cluster's IP families", ['4', '6'], ['4', '6']))
  .addOption(new Option('--all', 'every mode on every flavour').implies({ mode: Object.keys(MODES) }))
  .addOption(new Option('--tag <names...>', 'only the behaviours with any of these tags').choices(TAGS))
  .option('--match <pattern>', 'only the behaviours whose names match', (text) => new RegExp(text, 'i'))
  .option('--verbose', 'print each behaviour as it ends')
  .parse()
  .opts();

const columns = options.proxy.flatMap((proxy) =>
  proxy === 'veer'
    ? options.mode.map((mode) => ({ title: `veer ${mode}`, proxy, mode }))
    : [{ title: 'kube-proxy', proxy }],
);
const behaviours = select({ tags: options.tag }).filter(({ name }) => options.match?.test(name) ?? true);
const rows = new Map(behaviours.map(({ name }) => [name, { failedOn: new Map(), differences: new Set() }]));

function reporter({ title }, flavour) {
  return async (name, run) => {
    const { failedOn, differences } = rows.get(name);
    const start = performance.now();
    if (!failedOn.has(title)) failedOn.set(title, []);
    try {
      for (const difference of await run()) differences.add(difference);
      if (options.verbose) console.error(`  ${Math.round(performance.now() - start)} ms: ${name}`);
    } catch (error) {
      failedOn.get(title).push(flavour);
      const detail = [error.message, error.drops].filter(Boolean).join('\n');
      console.error(`FAILED under ${title} on ${flavour}: ${name}\n${detail.replace(/^/gm, '    ')}`);
      process.exitCode = 1;
    }
  };
}

function cell(failed) {
  if (!failed) return '-';
  return failed.length > 0 ? `FAILED on ${failed.join(', ')}` : 'ok';
}

function printComparison() {
  const lines = [['Behaviour', ...columns.map(({ title }) => title), 'Deliberate differences']];
  for (const [name, { failedOn, differences }] of rows) {
    if (failedOn.size === 0) continue;
    lines.push([name, ...columns.map(({ title }) => cell(failedOn.get(title))), [...differences].join('; ')]);
  }
  console.log(markdownTable(lines[0], lines.slice(1)));
}

const families = options.family.map(Number);
const runs = combinations(options.flavour, columns).filter(
  ([flavour, { proxy, mode }]) => applicable(behaviours, { proxy, flavour, mode, families }).length > 0,
);
if (runs.length === 0) {
  console.error('these options select no behaviour; the names and tags are in test/parity/behaviours');
  process.exit(2);
}

const controlPlane = await startControlPlane({ families });
try {
  for (const [flavour, column] of runs) {
    console.error(`${column.title} on ${flavour}`);
    const { proxy, mode } = column;
    const report = reporter(column, flavour);
    const cached = await runSuite({ proxy, mode, flavour }, { controlPlane, behaviours, report });
    if (proxy === 'veer') console.error(`  ${cached} flows began under a cached verdict`);
  }
} finally {
  await controlPlane.close();
}
printComparison();
