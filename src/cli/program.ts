// Assembles the `veer` command line from its commands.
import type { Command } from 'commander';
import { packageVersion } from '../support/version.js';
import { addCleanupCommand } from './commands/cleanup.js';
import { addMountBpffsCommand } from './commands/mount-bpffs.js';
import { addDrainCommand } from './commands/drain.js';
import { addDoctorCommand } from './commands/doctor.js';
import { addExplainCommand } from './commands/explain.js';
import { examples } from './commands/options.js';
import { addFlowsCommand } from './commands/flows.js';
import { addMigrationCommands } from './commands/migration.js';
import { addProbeCommands } from './commands/probe.js';
import { addRunCommand } from './commands/run.js';
import { addServicesCommand } from './commands/services.js';
import { addStatusCommand } from './commands/status.js';
import { addTopCommand } from './commands/top.js';
import { addTraceCommand } from './commands/trace.js';
import { newProgram } from './executable.js';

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
  addProbeCommands,
  addDoctorCommand,
  addDrainCommand,
  addCleanupCommand,
  addMountBpffsCommand,
  addMigrationCommands,
];

export function createProgram(): Command {
  const program = newProgram('veer', packageVersion())
    .description('Kubernetes Services in eBPF, in place of kube-proxy.')
    .enablePositionalOptions()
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
