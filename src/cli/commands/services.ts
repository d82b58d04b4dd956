// Declares `veer services`.
import type { Command } from 'commander';
import { selectServices } from '../monitor/selection.js';
import { serviceCommand, type CommonOptions } from './filters.js';
import { examples } from './options.js';

export function addServicesCommand(program: Command): void {
  serviceCommand(program, 'services')
    .summary('List the Services that this node serves')
    .description(
      "List each Service port as this node's maps hold it, with its balancing options and counters." +
        ' Naming a Service adds its backends, and how they have answered this node.',
    )
    .option('--backends', 'List backends in place of ports.')
    .addHelpText(
      'after',
      examples(
        ['All of them', 'veer services'],
        ['One, with the state and handshakes of each backend', 'veer services shop/cart'],
        ["A namespace's backends, for a script", 'veer services -n shop --backends -o json'],
      ),
    )
    .action(async (service: string | undefined, options: CommonOptions & { backends?: true }) => {
      const selection = selectServices(service, options.namespace);
      const { printServices } = await import('../monitor/services.js');
      await printServices(options.pinDir, selection, options.backends ?? false, options.output);
    });
}
