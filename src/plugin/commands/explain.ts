// Declares `kubectl veer explain`.
import type { Command } from 'commander';
import { examples } from '../../cli/commands/options.js';
import type { Explanation } from '../../cli/explain/explain.js';
import { describe } from '../../cli/explain/sentences.js';
import { print, type Format } from '../../cli/output/output.js';
import { withAgents } from '../agents.js';
import type { GlobalOptions } from '../kubectl.js';
import { resolveQuery } from '../names.js';
import { note } from '../notes.js';
import { queryCommand, timeoutOption } from './options.js';

interface Options {
  readonly from: string;
  readonly node?: string;
  readonly timeout: number;
  readonly output: Format;
}

export function addExplainCommand(program: Command, globals: () => GlobalOptions): void {
  queryCommand(program, 'explain')
    .summary('Say what becomes of a new connection, and why')
    .description('Run "veer explain" on the node that gets the connection. It sends no packet.')
    .addOption(timeoutOption())
    .addHelpText(
      'after',
      examples(
        ['A Deployment, to a Service', 'kubectl veer explain -n shop --from deploy/web cart:http'],
        ['A node, to cluster DNS', 'kubectl veer explain --from node/worker-1 kube-dns.kube-system:53/udp'],
        ['An outside client, to a node port', 'kubectl veer explain --from 203.0.113.2 192.168.50.11:30080'],
      ),
    )
    .action((destination: string, options: Options) =>
      withAgents(globals(), async (agents) => {
        const query = await resolveQuery(agents, options.from, destination, options);
        query.notes.forEach(note);
        const args = ['explain', `--from=${query.from}`, query.destination];
        print(options.output, await agents.json<Explanation>(query.node, args, options.timeout), describe);
      }),
    );
}
