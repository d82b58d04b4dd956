// Declares `veer status`.
import type { Command } from 'commander';
import { print } from '../output/output.js';
import type { CommonOptions } from './filters.js';
import { examples, outputOption, pinDirOption } from './options.js';

export function addStatusCommand(program: Command): void {
  program
    .command('status')
    .summary('Show the agent, hooks, tables and drops of this node')
    .description(
      'Show what the pinned maps hold, and what the agent knows if one runs. "veer doctor" judges it.',
    )
    .addOption(outputOption())
    .addOption(pinDirOption())
    .addHelpText(
      'after',
      examples(['At a glance', 'veer status'], ['Drops by reason', 'veer status -o json | jq .drops']),
    )
    .action(async ({ pinDir, output }: CommonOptions) => {
      const { readStatus } = await import('../monitor/status.js');
      const { describeStatus } = await import('../monitor/status-view.js');
      print(output, await readStatus(pinDir), describeStatus);
    });
}
