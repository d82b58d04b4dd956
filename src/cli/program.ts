// Assembles the `veer` command line from its commands.
import { Command, Help } from 'commander';
import { packageVersion } from '../support/version.js';
import { addCleanupCommand } from './commands/cleanup.js';
import { addMountBpffsCommand } from './commands/mount-bpffs.js';
import { addDrainCommand } from './commands/drain.js';
import { addDoctorCommand } from './commands/doctor.js';
import { addExplainCommand } from './commands/explain.js';
import { examples } from './commands/options.js';
import { addFlowsCommand } from './commands/flows.js';
import { addRunCommand } from './commands/run.js';
import { addServicesCommand } from './commands/services.js';
import { addStatusCommand } from './commands/status.js';
import { addTopCommand } from './commands/top.js';
import { addTraceCommand } from './commands/trace.js';

/**
 * Each command imports its implementation only when it runs, so that no command loads the code of the others.
 */
const COMMANDS = [
  addRunCommand,
  addStatusCommand,
  addServicesCommand,
  addFlowsCommand,
  addTopCommand,
  addTraceCommand,
  addExplainCommand,
  addDoctorCommand,
  addDrainCommand,
  addCleanupCommand,
  addMountBpffsCommand,
];

const WIDEST_TERM = 34;

/**
 * Commander lines descriptions up after the longest flag, and kube-proxy's flags are so long that no width
 * would be left.
 */
function formatItem(term: string, termWidth: number, description: string, helper: Help): string {
  const width = Math.min(termWidth, WIDEST_TERM);
  const row = (text: string): string =>
    Help.prototype.formatItem.call(helper, text, width, description, helper);
  return term.length > width ? `  ${term}\n${row('')}` : row(term);
}

export function createProgram(): Command {
  const program = new Command('veer')
    .description('Kubernetes Services in eBPF, in place of kube-proxy.')
    .version(packageVersion(), '--version', 'Print the version and exit.')
    .helpOption('-h, --help', 'Print this help and exit.')
    .helpCommand('help [command]', 'Print the help of a command')
    .enablePositionalOptions()
    .showSuggestionAfterError(false)
    .configureOutput({ outputError: () => {} })
    .configureHelp({ subcommandTerm: (command) => command.name(), formatItem })
    .exitOverride()
    .addHelpText(
      'after',
      examples(
        [
          'Serve Services on this node',
          'veer run --kubeconfig=proxy.kubeconfig --cluster-cidr=10.244.0.0/16',
        ],
        ['Take veer off this node', 'veer cleanup'],
      ),
    );
  for (const addCommand of COMMANDS) addCommand(program);
  return program;
}
