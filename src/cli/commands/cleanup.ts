// Declares `veer cleanup`.
import type { Command } from 'commander';
import { toJson, type Format } from '../output/output.js';
import { examples, outputOption, pinDirOption } from './options.js';

export function addCleanupCommand(program: Command): void {
  program
    .command('cleanup')
    .summary('Remove all that veer put on this node')
    .description(
      "Detach veer's hooks and remove its maps. Stop the agent first. Connections that veer translated will break.",
    )
    .addOption(outputOption())
    .addOption(pinDirOption())
    .addHelpText(
      'after',
      examples(['After the agent has stopped', 'veer cleanup --pin-dir=/sys/fs/bpf/veer']),
    )
    .action(async ({ pinDir, output }: { pinDir: string; output: Format }) => {
      const { createLogger } = await import('../../support/log.js');
      const { cleanUp } = await import('../teardown/cleanup.js');
      const result = await cleanUp(pinDir, createLogger('info'));
      if (output === 'json') console.log(toJson(result));
    });
}
