// Declares `kubectl veer trace`.
import type { Command } from 'commander';
import { addTraceOptions } from '../../cli/commands/filters.js';
import { examples } from '../../cli/commands/options.js';
import { withAgents } from '../agents.js';
import { MOST_WATCHED_NODES } from '../fleet.js';
import type { GlobalOptions } from '../kubectl.js';
import { trace, type TraceOptions } from '../merged/trace.js';
import { serviceArguments } from '../names.js';
import { passedOn, serviceCommand } from './options.js';

export function addTraceCommand(program: Command, globals: () => GlobalOptions): void {
  const command = addTraceOptions(serviceCommand(program, 'trace'));
  const flags = passedOn(command, ['address', 'port', 'verdict', 'rate', 'duration']);
  command
    .summary('Stream the new flows, refusals and drops of all nodes')
    .description(
      `Run "veer trace" on every node, at most ${MOST_WATCHED_NODES}. --rate is for each node, and --count for all` +
        ' together. One trace runs at a time on a node.',
    )
    .addHelpText(
      'after',
      examples(
        ['What is turned away, and why', 'kubectl veer trace --verdict=refused,dropped'],
        ["Ten seconds of one Deployment's Service", 'kubectl veer trace -n shop deploy/cart --duration=10s'],
      ),
    )
    .action((service: string | undefined, options: TraceOptions) =>
      withAgents(globals(), async (agents) =>
        trace(agents, [...flags, ...(await serviceArguments(agents, service))], options),
      ),
    );
}
