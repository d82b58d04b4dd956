// Declares `veer top`.
import type { Command } from 'commander';
import type { Sort } from '../monitor/top-view.js';
import { selectServices } from '../monitor/selection.js';
import { addTopOptions, serviceCommand, type CommonOptions } from './filters.js';
import { examples } from './options.js';
import { untilInputEndsOption } from './until-input-ends.js';

interface Options extends CommonOptions {
  readonly sort: Sort;
  readonly interval: number;
  readonly count?: number;
}

export function addTopCommand(program: Command): void {
  addTopOptions(serviceCommand(program, 'top'))
    .addOption(untilInputEndsOption())
    .summary('Watch connections, bytes and failures by Service')
    .description(
      "Show this node's rates by Service, and the backends that are failing. Naming a Service shows all its" +
        ' backends that have had traffic. A flow hands over its bytes once a second and when it ends. The' +
        " node's own TCP adds no bytes where socket hooks (--cgroup-root) serve it.",
    )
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
