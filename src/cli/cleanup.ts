import type { Command } from 'commander';
import { examples, pinDirOption } from './options.js';

export function addCleanupCommand(program: Command): void {
  program
    .command('cleanup')
    .summary('Remove all that veer put on this node')
    .description(
      "Detach veer's hooks and remove its maps. Stop the agent first. Connections that veer translated will break.",
    )
    .addOption(pinDirOption())
    .addHelpText(
      'after',
      examples(['After the agent has stopped', 'veer cleanup --pin-dir=/sys/fs/bpf/veer']),
    )
    .action(async ({ pinDir }: { pinDir: string }) => {
      const { createLogger } = await import('../support/log.js');
      const { cleanUp } = await import('../agent/cleanup.js');
      await cleanUp(pinDir, createLogger('info'));
    });
}
