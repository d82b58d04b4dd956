// The parts of `services`, `flows`, `top`, `trace` and the per-Service metrics that need no node.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { SeriesSelector } from '../../dist/metrics/service-ports.js';
import { createProgram } from '../../dist/cli/program.js';
import { clip } from '../../dist/cli/output/screen.js';
import { includesService, selectServices } from '../../dist/cli/monitor/selection.js';
import { trafficBetween } from '../../dist/cli/monitor/top.js';

const HOUR = 3_600_000;

test('a port keeps its metrics until it is deleted, or idles for an hour while another is active', () => {
  const selector = new SeriesSelector(2);
  const choose = (activity, now) =>
    selector
      .choose(new Map(Object.entries(activity)), now)
      .sort()
      .join();
  assert.equal(choose({ a: 5, b: 1, c: 9 }, 0), 'a,c');
  assert.equal(choose({ a: 5, b: 900, c: 9 }, HOUR - 1), 'a,c');
  assert.equal(choose({ a: 6, b: 900, c: 9 }, HOUR), 'a,c');
  assert.equal(choose({ a: 6, b: 901, c: 9 }, HOUR + 1), 'a,b');
  assert.equal(choose({ b: 901, c: 9 }, HOUR + 2), 'b,c');
});

test('a rate never falls below zero when ports go or start over', () => {
  const port = (connections) => ({
    service: 'a/b',
    connections,
    bytesToBackends: 0,
    bytesFromBackends: 0,
    unanswered: 0,
    turnedAway: 0,
  });
  const counters = (counts) => new Map(Object.entries(counts).map(([id, count]) => [id, port(count)]));
  const [{ perSecond, total }] = trafficBetween(
    counters({ kept: 10, gone: 500, anew: 90 }),
    counters({ kept: 14, anew: 2, added: 4 }),
    2,
  );
  assert.deepEqual([perSecond.connections, total.connections], [5, 20]);
});

test('a line is clipped by its visible width, and keeps its colour codes', () => {
  const line = 'web \x1b[31m1234\x1b[0m';
  assert.deepEqual([clip(line, 8), clip(line, 7)], [line, 'web \x1b[31m12\x1b[0m…']);
});

test('Services are named as in kubectl', () => {
  const selected = (...args) =>
    ['default/web', 'shop/web', 'shop/webapp', 'shops/web'].filter((name) =>
      includesService(selectServices(...args), name),
    );
  assert.deepEqual(selected('web'), ['default/web']);
  assert.deepEqual(selected('web', 'shop'), ['shop/web']);
  assert.deepEqual(selected(undefined, 'shop'), ['shop/web', 'shop/webapp']);
  for (const bad of [['a/b/c'], ['/web'], ['x'.repeat(64)], ['shop/web', 'other'], [undefined, '']])
    assert.throws(() => selectServices(...bad), { name: 'OperatorError' });
});

const mistakes = [
  [['trace', '--verdict=lost'], /--verdict cannot be "lost".*opened, refused, dropped/],
  [['trace', '--verdict=,'], /--verdict cannot be/],
  [['trace', '--rate=0'], /--rate cannot be "0"/],
  [['flows', '--address=web'], /--address cannot be "web"; give an IP address or a CIDR/],
  [['flows', '--port=65536'], /--port cannot be/],
  [['top', '--interval=1ms'], /give a duration from 100ms to 24h/],
];
for (const [args, message] of mistakes) {
  test(`veer ${args.join(' ')} is refused`, () =>
    assert.rejects(
      createProgram().parseAsync([...args, '--pin-dir=/nonexistent'], { from: 'user' }),
      message,
    ));
}

test('every command in the help has examples, and all but the agent have -o', () => {
  const program = createProgram();
  const listed = program.createHelp().visibleCommands(program);
  for (const command of program.commands.filter((each) => listed.includes(each))) {
    let help = '';
    command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp();
    assert.match(help, new RegExp(`Examples:.*veer ${command.name()}`, 's'));
    assert.equal(help.includes('-o, --output'), command.name() !== 'run', command.name());
  }
});
