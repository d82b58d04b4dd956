#!/usr/bin/env node
// The `kubectl veer` executable. It runs on the operator's machine, so nothing that it imports may load the addon.
import { newProgram, runProgram } from '../cli/executable.js';
import { VERSION } from './chart.js';
import { addCheckCommand } from './commands/check.js';
import { addDoctorCommand } from './commands/doctor.js';
import { addExplainCommand } from './commands/explain.js';
import { addFlowsCommand } from './commands/flows.js';
import { addMigrationCommands } from './commands/migration.js';
import { addProbeCommand } from './commands/probe.js';
import { addStatusCommand } from './commands/status.js';
import { addTopCommand } from './commands/top.js';
import { addTraceCommand } from './commands/trace.js';
import { addKubectlFlags, type GlobalOptions } from './kubectl.js';

const COMMANDS = [
  // In the order of the help.
  addProbeCommand,
  addCheckCommand,
  addExplainCommand,
  addDoctorCommand,
  addStatusCommand,
  addTopCommand,
  addFlowsCommand,
  addTraceCommand,
  addMigrationCommands,
];

const KUBECTL_FLAGS_HELP =
  '\nIt takes kubectl\'s flags, such as --kubeconfig, --context and --as. "kubectl options" lists them.';

const program = newProgram('kubectl veer', VERSION)
  .description('Find out why a Service fails, and move a cluster from kube-proxy to veer and back.')
  .option(
    '-n, --namespace <name>',
    "The namespace of pods and Services. For preflight, migrate and rollback it is veer's, which defaults to" +
      ' where it is installed, or kube-system.',
  )
  .addHelpText('afterAll', KUBECTL_FLAGS_HELP);
program.configureHelp({ ...program.configureHelp(), showGlobalOptions: true });
const kubectlFlags = addKubectlFlags(program);
const globals = (): GlobalOptions => ({
  kubectlFlags,
  namespace: program.opts<{ namespace?: string }>().namespace,
});
for (const addCommand of COMMANDS) addCommand(program, globals);

await runProgram(program);
// kubectl's proxy lives for as long as this process does. Pipes are asynchronous on macOS, so the output goes first.
process.stdout.write('', () => process.stderr.write('', () => process.exit()));
