#!/usr/bin/env node
// The `veer` executable: runs a command and sets the exit status.
import { CommanderError } from 'commander';
import { codeOf } from '../support/errors.js';
import { describeFailure } from './failure.js';
import { withDashes } from './commands/options.js';
import { createProgram } from './program.js';

const EXIT_FAILURE = 1;
const EXIT_USAGE = 2;

const program = createProgram();
let command = program;
program.hook('preSubcommand', (_, subcommand) => {
  command = subcommand;
});

function fail(error: unknown): void {
  const isUsage = error instanceof CommanderError;
  // Commander also throws after it has printed the help or the version.
  if (isUsage && (error.exitCode === 0 || error.code === 'commander.help')) {
    process.exitCode = error.exitCode === 0 ? 0 : EXIT_USAGE;
    return;
  }
  // An explicit exit, because a failed start may leave sockets open.
  process.stderr.write(`${describeFailure(error, command)}\n`, () =>
    process.exit(isUsage ? EXIT_USAGE : EXIT_FAILURE),
  );
}

process.on('uncaughtException', fail);
// A reader such as head may close the pipe before the output ends, which is not a failure.
process.stdout.on('error', (error) => (codeOf(error) === 'EPIPE' ? process.exit() : fail(error)));
await program.parseAsync(process.argv.slice(2).map(withDashes), { from: 'user' }).catch(fail);
