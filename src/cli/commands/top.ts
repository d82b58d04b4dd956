// Declares `veer top`.
import type { Command } from 'commander';
import { oneOf } from '../../config/values.js';
import type { Sort } from '../monitor/top-view.js';
import { selectServices } from '../monitor/selection.js';
import { COUNT, PERIOD, serviceCommand, typedOption, type CommonOptions } from './filters.js';
import { examples } from './options.js';

const SORTS = oneOf<Sort>('connections', 'bytes', 'failures');

interface Options extends CommonOptions {
  readonly sort: Sort;
  readonly interval: number;
  readonly count?: number;
}

export function addTopCommand(program: Command): void {
  serviceCommand(program, 'top')
    .summary('Watch connections, bytes and failures by Service')
    .description(
      "Show this node's rates by Service. A flow hands over its bytes once a second and when it ends. The" +
        " node's own TCP counts connections but no bytes where socket hooks (--cgroup-root) serve it.",
    )
    .addOption(typedOption('--sort <key>', 'connections, bytes or failures.', SORTS, 'connections'))
    .addOption(typedOption('--interval <duration>', 'Time between samples.', PERIOD, '2s'))
    .addOption(typedOption('--count <number>', 'Print this many samples and end.', COUNT))
    .addHelpText(
      'after',
      examples(
        ['Live; c, b and f sort, and q quits', 'veer top'],
        ['What failed in ten seconds', 'veer top --sort=failures --interval=10s --count=1'],
      ),
    )
    .action(async (service: string | undefined, options: Options) => {
      const { pinDir, output, sort, interval, count } = options;
      const selection = selectServices(service, options.namespace);
      const { top } = await import('../monitor/top.js');
      await top(pinDir, selection, { output, sort, intervalMs: interval, count });
    });
}
