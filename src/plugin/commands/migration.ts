// Declares `kubectl veer preflight`, `migrate` and `rollback`.
import { Option, type Command } from 'commander';
import { examples, outputOption } from '../../cli/commands/options.js';
import { print, type Format } from '../../cli/output/output.js';
import { parseValue } from '../../config/catalog.js';
import { duration, integer, splitList } from '../../config/values.js';
import { DEFAULT_TIMEOUT_MS } from '../../migration/node-steps.js';
import { selectNodes } from '../../migration/nodes.js';
import { planInstallation } from '../installation.js';
import type { GlobalOptions } from '../kubectl.js';
import { migrate, type MigrateOptions, type WalkOptions } from '../migrate.js';
import { describePreflight } from '../preflight-report.js';
import { preflight } from '../preflight.js';
import { rollback } from '../rollback.js';
import { inSession, type Session } from '../session.js';
import { nodesOption } from './options.js';

function addChartOptions(command: Command, helmFlags: string[]): Command {
  for (const name of ['values', 'set', 'set-string'])
    command.on(`option:${name}`, (text: string) => helmFlags.push(`--${name}=${text}`));
  return command
    .option(
      '-f, --values <file>',
      "The chart's values, over those carried over from kube-proxy. Can be repeated.",
    )
    .option('--set <key=value>', 'One such value, as helm takes it. Can be repeated.')
    .option('--set-string <key=value>', 'The same, always as text.')
    .addOption(
      new Option('--ignore <checks>', 'Take the errors of these checks for warnings.')
        .argParser(splitList)
        .default([], 'none'),
    );
}

function addWalkOptions(command: Command): Command {
  return command
    .option('--dry-run', 'Check and print the plan, and change no node.')
    .option(
      '--parallel <count>',
      'How many nodes at once.',
      (text) => parseValue(integer(1, 1000), text, '--parallel'),
      1,
    )
    .addOption(
      new Option('--timeout <duration>', 'How long a proxy may take to start or stop on a node.')
        .default(DEFAULT_TIMEOUT_MS, '5m')
        .argParser((text) => parseValue(duration, text, '--timeout')),
    )
    .option(
      '--kube-proxy-image <image>',
      "The image that removes kube-proxy's rules, where kube-proxy is no DaemonSet.",
    );
}

export function addMigrationCommands(program: Command, globals: () => GlobalOptions): void {
  const helmFlags: string[] = [];
  const addCommand = (name: string): Command => program.command(name).addOption(nodesOption());
  const withSession = <T>(command: (session: Session) => Promise<T>): Promise<T> =>
    inSession(globals(), command);

  addChartOptions(addCommand('preflight'), helmFlags)
    .summary('Check every node, and say how to mend what is wrong')
    .description(
      "Check each node's kernel, capabilities, seccomp, CNI, firewall and other software, from a short-lived pod like" +
        " veer's own. It exits with 1 if veer would break Services on some node.",
    )
    .addOption(outputOption())
    .addHelpText(
      'after',
      examples([
        'Before anything changes',
        'kubectl veer preflight --set image.repository=REGISTRY/kube-veer',
      ]),
    )
    .action(async ({ nodes, ignore, output }: { nodes?: string; ignore: string[]; output: Format }) => {
      const { report } = await withSession(async (session) => {
        const installation = await planInstallation(session, helmFlags);
        const selected = await selectNodes(session.api, installation.agent, nodes);
        // An add-on manager stands in the way of `migrate` alone.
        return preflight(session, installation, selected, [...ignore, 'addon-manager']);
      });
      if (!report.ready) process.exitCode = 1;
      print(output, report, describePreflight);
    });

  addWalkOptions(addChartOptions(addCommand('migrate'), helmFlags))
    .summary('Install veer, and switch the nodes from kube-proxy')
    .description(
      "Run preflight, and install the chart with kube-proxy's settings. Then, node by node: start veer, stop kube-proxy," +
        ' remove its rules and check real connections. A node that fails goes back to kube-proxy, and the migration stops.' +
        ' You can interrupt it, and run it again.',
    )
    .addHelpText(
      'after',
      examples(
        ['One node first', 'kubectl veer migrate --nodes=worker-1'],
        ['Then the rest', 'kubectl veer migrate --parallel=5'],
      ),
    )
    .action((options: Omit<MigrateOptions, 'helmFlags'>) =>
      withSession((session) => migrate(session, { ...options, helmFlags })),
    );

  addWalkOptions(addCommand('rollback'))
    .summary('Give the nodes back to kube-proxy')
    .description(
      'Node by node: start kube-proxy, check that it serves, drain veer and remove its programs. After the last node,' +
        " kube-proxy's DaemonSet is as it was. You can interrupt it, and run it again.",
    )
    .addHelpText('after', examples(['Every node', 'kubectl veer rollback --parallel=5']))
    .action((options: WalkOptions) => withSession((session) => rollback(session, options)));
}
