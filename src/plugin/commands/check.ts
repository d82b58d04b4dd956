// Declares `kubectl veer check`.
import { Option, type Command } from 'commander';
import { examples, outputOption } from '../../cli/commands/options.js';
import { print, type Format } from '../../cli/output/output.js';
import { parseValue } from '../../config/catalog.js';
import { duration } from '../../config/values.js';
import { withAgents } from '../agents.js';
import { check, type CheckOptions } from '../check/check.js';
import { describeCheck } from '../check/describe.js';
import type { GlobalOptions } from '../kubectl.js';
import { nodesOption } from './options.js';

export function addCheckCommand(program: Command, globals: () => GlobalOptions): void {
  program
    .command('check')
    .summary('Probe between the nodes and to cluster DNS, and name the common cause')
    .description(
      "Start a small pod on each node, behind a temporary Service in veer's namespace. Probe from each pod to the" +
        ' others, or to ten of them, and to cluster DNS. It exits with 1 if a probe fails or a node cannot be checked.',
    )
    .addOption(nodesOption())
    .addOption(
      new Option('--timeout <duration>', "How long a node's pod may take to start.")
        .default(30_000, '30s')
        .argParser((text) => parseValue(duration, text, '--timeout')),
    )
    .addOption(outputOption())
    .addHelpText(
      'after',
      examples(
        ['The whole cluster', 'kubectl veer check'],
        ['A new node and two old ones', 'kubectl veer check --nodes=worker-1,worker-2,worker-9'],
      ),
    )
    .action((options: CheckOptions & { readonly output: Format }) =>
      withAgents(globals(), async (agents) => {
        const report = await check(agents, options);
        if (!report.ok) process.exitCode = 1;
        print(options.output, report, describeCheck);
      }),
    );
}
