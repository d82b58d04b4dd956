// Declares `kubectl veer probe`.
import type { Command } from 'commander';
import { examples } from '../../cli/commands/options.js';
import { backendOption, requireBackendCount, sampleOption } from '../../cli/commands/probe-options.js';
import { print, type Format } from '../../cli/output/output.js';
import type { Choice } from '../../cli/probe/choice.js';
import { describeProbe } from '../../cli/probe/sentences.js';
import { withAgents } from '../agents.js';
import type { GlobalOptions } from '../kubectl.js';
import { resolveQuery } from '../names.js';
import { note } from '../notes.js';
import { probe } from '../probe/probe.js';
import { queryCommand } from './options.js';

interface Options extends Choice {
  readonly from: string;
  readonly node?: string;
  readonly output: Format;
}

export function addProbeCommand(program: Command, globals: () => GlobalOptions): void {
  queryCommand(program, 'probe')
    .summary("Send real packets to a Service's backends, and say where they fail")
    .description(
      'Run "veer probe" on the source\'s node, and watch for its packets on the nodes of the backends. It exits with 1' +
        ' unless every backend that it tries answers.',
    )
    .addOption(sampleOption())
    .addOption(backendOption())
    .addHelpText(
      'after',
      examples(
        ['A Deployment, to a Service', 'kubectl veer probe -n shop --from deploy/web cart:http'],
        ['A node, to cluster DNS', 'kubectl veer probe --from node/worker-1 kube-dns.kube-system:53/udp'],
      ),
    )
    .action((destination: string, options: Options) => {
      requireBackendCount(options.backend);
      return withAgents(globals(), async (agents) => {
        const query = await resolveQuery(agents, options.from, destination, options);
        query.notes.forEach(note);
        const result = await probe(agents, query, options);
        if (!result.ok) process.exitCode = 1;
        print(options.output, result, describeProbe);
      });
    });
}
