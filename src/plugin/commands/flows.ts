// Declares `kubectl veer flows`.
import type { Command } from 'commander';
import { addFlowsOptions } from '../../cli/commands/filters.js';
import { examples } from '../../cli/commands/options.js';
import { withAgents } from '../agents.js';
import type { GlobalOptions } from '../kubectl.js';
import { flows, type FlowsOptions } from '../merged/flows.js';
import { serviceArguments } from '../names.js';
import { passedOn, serviceCommand } from './options.js';

export function addFlowsCommand(program: Command, globals: () => GlobalOptions): void {
  const command = addFlowsOptions(serviceCommand(program, 'flows'));
  const flags = passedOn(command, ['address', 'port', 'state', 'limit']);
  command
    .summary('List the flows of all nodes')
    .description(
      'Run "veer flows" on every node, and list the flows with their nodes. --limit is for all together.',
    )
    .addHelpText(
      'after',
      examples(
        ['Who uses a Service', 'kubectl veer flows cart.shop'],
        ['Which backends do not answer', 'kubectl veer flows --state=unanswered'],
      ),
    )
    .action((service: string | undefined, options: FlowsOptions) =>
      withAgents(globals(), async (agents) =>
        flows(agents, [...flags, ...(await serviceArguments(agents, service))], options),
      ),
    );
}
