// usage: node scripts/run-tests.js [OPTION]... FILE...
// Runs test files, the longest first, so that no long file is left to run alone at the end. `node --test` cannot do
// that, because it sorts its files by name.
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { relative } from 'node:path';
import { PassThrough, Readable } from 'node:stream';
import { run } from 'node:test';
import * as reporters from 'node:test/reporters';
import { Command, InvalidArgumentError, Option } from 'commander';
import { joinRuns } from './lib/join-runs.js';
import { schedule } from './lib/schedule.js';
import { watchSpareCores } from './lib/spare-cores.js';

/** The seconds that each file took in the last recorded run. */
const DURATIONS = 'test/durations.json';

function positiveNumber(text) {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError('Give a whole number above 0.');
  return Number(text);
}

const collect = (value, values = []) => [...values, value];

const command = new Command('npm test --')
  .argument('<files...>')
  .option('--test-name-pattern <pattern>', 'only the tests whose names match', collect)
  .option('--test-only', 'only the tests that have the option "only"')
  .option(
    '--test-concurrency <files>',
    'how many files run at once (default: one more than there are cores, and more while the cores have room)',
    positiveNumber,
  )
  .option('--test-timeout <ms>', 'how long a file may take', positiveNumber, 900_000)
  .addOption(new Option('--test-reporter <name>').choices(['spec', 'tap', 'dot', 'junit']).default('spec'))
  .addOption(
    new Option('--record-durations', `write how long each file took to ${DURATIONS}`).conflicts([
      'testNamePattern',
      'testOnly',
    ]),
  )
  .parse();
const options = command.opts();

const durations = JSON.parse(readFileSync(DURATIONS, 'utf8'));
/** A file that is new or renamed may be long, so it starts before the others. */
const expectedSeconds = (file) => durations[file] ?? Number.MAX_SAFE_INTEGER;
const files = command.args
  .map((file) => relative('.', file))
  .sort((one, other) => expectedSeconds(other) - expectedSeconds(one));

function record({ name, nesting, details }) {
  if (nesting === 0 && files.includes(name) && details.passed)
    durations[name] = Math.ceil(details.duration_ms / 1000);
}

function writeDurations() {
  const existing = Object.keys(durations).filter((file) => existsSync(file));
  writeFileSync(DURATIONS, `${JSON.stringify(durations, existing.sort(), 2)}\n`);
}

// The optimizer of Node.js 20 starts early, and takes a tenth of all the tests' CPU for processes that end before it pays
// off. The test files inherit this flag, and pass it on as NODE in test/lab/tools.js. Later versions have no such flag.
if (process.versions.node.startsWith('20.')) process.execArgv.push('--interrupt-budget=1000000');

/** Runs one file, and keeps its events in `kept` until the reporter gets to them. */
async function runFile(file, kept) {
  const events = run({
    files: [file],
    timeout: options.testTimeout,
    testNamePatterns: options.testNamePattern,
    only: options.testOnly,
  });
  events.on('test:fail', ({ todo }) => {
    if (!todo) process.exitCode = 1;
  });
  if (options.recordDurations) events.on('test:complete', record).on('end', writeDurations);
  for await (const event of events) kept.write(event);
  kept.end();
}

// Each run listens for the process's errors.
process.setMaxListeners(0);
const spareCores = watchSpareCores();
const runs = files.map(() => new PassThrough({ objectMode: true }));
schedule(
  files.map((file, index) => () => runFile(file, runs[index])),
  {
    least: options.testConcurrency ?? availableParallelism() + 1,
    most: options.testConcurrency ?? 2 * availableParallelism() + 1,
  },
);
Readable.from(joinRuns(runs, () => [`spare_cores ${spareCores().toFixed(2)}`]))
  .compose(options.testReporter === 'spec' ? new reporters.spec() : reporters[options.testReporter])
  .pipe(process.stdout);
