// Declares `kubectl veer top`.
import type { Command } from 'commander';
import { addTopOptions } from '../../cli/commands/filters.js';
import { examples } from '../../cli/commands/options.js';
import { withAgents } from '../agents.js';
import { MOST_WATCHED_NODES } from '../fleet.js';
import type { GlobalOptions } from '../kubectl.js';
import { top, type TopOptions } from '../merged/top.js';
import { serviceArguments } from '../names.js';
import { passedOn, serviceCommand } from './options.js';

export function addTopCommand(program: Command, globals: () => GlobalOptions): void {
  const command = addTopOptions(serviceCommand(program, 'top'));
  const flags = passedOn(command, ['interval']);
  command
    .summary('Watch connections, bytes and failures by Service, over all nodes')
    .description(`Run "veer top" on every node, at most ${MOST_WATCHED_NODES}, and sum the rates by Service.`)
    .addHelpText(
      'after',
      examples(
        ['Live; c, b and f sort, and q quits', 'kubectl veer top'],
        ['What failed in ten seconds', 'kubectl veer top -n shop --sort=failures --interval=10s --count=1'],
      ),
    )
    .action((service: string | undefined, options: TopOptions) =>
      withAgents(globals(), async (agents) =>
        top(agents, [...flags, ...(await serviceArguments(agents, service))], options),
      ),
    );
}
