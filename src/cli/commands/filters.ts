// The arguments that `services`, `flows`, `top` and `trace` take, on a node and in the plugin.
import { Option, type Command } from 'commander';
import { parseValue } from '../../config/catalog.js';
import { duration, integer, listOf, oneOf, type ValueType } from '../../config/values.js';
import type { Format } from '../output/output.js';
import type { State } from '../monitor/flows-view.js';
import { parseAddressOrCidr } from '../monitor/selection.js';
import type { Sort } from '../monitor/top-view.js';
import { outputOption, pinDirOption } from './options.js';

export interface CommonOptions {
  readonly pinDir: string;
  readonly output: Format;
  readonly namespace?: string;
}

const STATES: readonly State[] = ['unanswered', 'answered', 'established', 'closing', 'closed', 'reset'];
const SORTS = oneOf<Sort>('connections', 'bytes', 'failures');
export const VERDICTS = ['opened', 'refused', 'dropped'];
const LONGEST_MS = 24 * 3_600_000;

const COUNT = integer(1);

export const PERIOD: ValueType<number> = {
  ...duration,
  expected: 'a duration from 100ms to 24h',
  parse(text) {
    const ms = duration.parse(text) ?? 0;
    return ms >= 100 && ms <= LONGEST_MS ? ms : undefined;
  },
};

export function typedOption<T>(
  flags: string,
  description: string,
  type: ValueType<T>,
  fallback?: string,
): Option {
  const option = new Option(flags, description);
  const parse = (text: string) => parseValue(type, text, option.long!);
  if (fallback !== undefined) option.default(parse(fallback), fallback);
  return option.argParser(parse);
}

function someOf(flags: string, words: readonly string[]): Option {
  const list = listOf(oneOf(...words));
  const type = { ...list, parse: (text: string) => (/\w/.test(text) ? list.parse(text) : undefined) };
  return typedOption(flags, `Only these, with commas between them: ${words.join(', ')}.`, type);
}

/** A command that takes `[service]` and --namespace, and reads the pins. */
export function serviceCommand(program: Command, name: string): Command {
  return program
    .command(name)
    .argument('[service]', 'Only this Service: namespace/name, or a name in --namespace or "default".')
    .option('-n, --namespace <name>', "Only this namespace's Services.")
    .addOption(outputOption())
    .addOption(pinDirOption());
}

function addressOption(): Option {
  return new Option(
    '--address <ip|cidr>',
    'Only where the client, frontend or backend has this address.',
  ).argParser(parseAddressOrCidr);
}

function portOption(): Option {
  return typedOption(
    '--port <number>',
    'Only where one of them has this port; with --address, the same one.',
    integer(1, 65535),
  );
}

export function addFlowsOptions(command: Command): Command {
  return command
    .addOption(addressOption())
    .addOption(portOption())
    .addOption(someOf('--state <states>', STATES))
    .addOption(typedOption('--limit <number>', 'List at most this many.', COUNT));
}

export function addTopOptions(command: Command): Command {
  return command
    .addOption(typedOption('--sort <key>', 'connections, bytes or failures.', SORTS, 'connections'))
    .addOption(typedOption('--interval <duration>', 'Time between samples.', PERIOD, '2s'))
    .addOption(typedOption('--count <number>', 'Print this many samples and end.', COUNT));
}

export function addTraceOptions(command: Command): Command {
  return command
    .addOption(addressOption())
    .addOption(portOption())
    .addOption(someOf('--verdict <verdicts>', VERDICTS))
    .addOption(typedOption('--rate <number>', 'The most lines in a second.', integer(1, 100_000), '500'))
    .addOption(typedOption('--count <number>', 'End after this many lines.', COUNT))
    .addOption(typedOption('--duration <duration>', 'End after this long.', PERIOD));
}
