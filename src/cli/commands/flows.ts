// Declares `veer flows`.
import type { Command } from 'commander';
import { selectServices, type EndSelection } from '../monitor/selection.js';
import { addFlowsOptions, serviceCommand, type CommonOptions } from './filters.js';
import { examples } from './options.js';
import { untilInputEndsOption } from './until-input-ends.js';

interface Options extends CommonOptions, EndSelection {
  readonly state?: readonly string[];
  readonly limit?: number;
}

export function addFlowsCommand(program: Command): void {
  addFlowsOptions(serviceCommand(program, 'flows'))
    .addOption(untilInputEndsOption())
    .summary("List this node's flows")
    .description(
      "List the flow table, in no order. The node's own TCP has no flows where socket hooks (--cgroup-root) serve it.",
    )
    .addHelpText(
      'after',
      examples(
        ['Who uses a Service', 'veer flows shop/cart'],
        ['Which backends do not answer', 'veer flows --state=unanswered'],
        ['Which client a backend sees as 172.18.0.2:41002', 'veer flows --address=172.18.0.2 --port=41002'],
      ),
    )
    .action(async (service: string | undefined, options: Options) => {
      const { pinDir, output, address, port, state, limit } = options;
      const filter = { ...selectServices(service, options.namespace), address, port, states: state, limit };
      const { printFlows } = await import('../monitor/flows.js');
      await printFlows(pinDir, filter, output);
    });
}
