// Declares `kubectl veer status`.
import type { Command } from 'commander';
import { examples } from '../../cli/commands/options.js';
import type { NodeStatus } from '../../cli/monitor/status-view.js';
import { print } from '../../cli/output/output.js';
import { withAgents } from '../agents.js';
import { Fleet, type FleetOptions } from '../fleet.js';
import type { GlobalOptions } from '../kubectl.js';
import { describeCluster } from '../merged/status.js';
import { fleetCommand } from './options.js';

export function addStatusCommand(program: Command, globals: () => GlobalOptions): void {
  fleetCommand(program, 'status')
    .summary("Show each node's agent, tables and drops")
    .description(
      'Run "veer status" on every node, and print a row for each. It exits with 1 when a node does not answer.',
    )
    .addHelpText(
      'after',
      examples(
        ['At a glance', 'kubectl veer status'],
        ['One node in full', 'kubectl veer status --nodes=worker-1'],
      ),
    )
    .action((options: FleetOptions) =>
      withAgents(globals(), async (agents) => {
        const fleet = await Fleet.open(agents, options);
        const answers = await fleet.ask((node) => agents.json<NodeStatus>(node, ['status'], options.timeout));
        const nodes = [...answers].map(([node, status]) => ({ node, ...status }));
        print(options.output, { nodes, ...fleet.gaps }, describeCluster);
        fleet.reportFailures();
      }),
    );
}
