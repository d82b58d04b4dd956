// Declares `kubectl veer doctor`.
import type { Command } from 'commander';
import { examples } from '../../cli/commands/options.js';
import type { Report } from '../../cli/doctor/doctor.js';
import { print } from '../../cli/output/output.js';
import { withAgents } from '../agents.js';
import { Fleet, type FleetOptions } from '../fleet.js';
import type { GlobalOptions } from '../kubectl.js';
import { describeReports, mergeReports } from '../merged/doctor.js';
import { fleetCommand, passedOn } from './options.js';

export function addDoctorCommand(program: Command, globals: () => GlobalOptions): void {
  const command = fleetCommand(program, 'doctor').option(
    '--skip <checks>',
    'Checks to leave out, with commas between them.',
  );
  const flags = passedOn(command, ['skip']);
  command
    .summary('Check every node that runs veer, and say how to mend what is wrong')
    .description(
      'Run "veer doctor" on every node, and print each finding once, with its nodes. It exits with 1 when a finding' +
        ' would break Services, or a node does not answer.',
    )
    .addHelpText(
      'after',
      examples(['Every node', 'kubectl veer doctor'], ['One pool', 'kubectl veer doctor --nodes=pool=edge']),
    )
    .action((options: FleetOptions) =>
      withAgents(globals(), async (agents) => {
        const fleet = await Fleet.open(agents, options);
        const reports = await fleet.ask((node) =>
          agents.json<Report>(node, ['doctor', ...flags], options.timeout),
        );
        const report = mergeReports(reports, fleet.gaps);
        if (!report.healthy) process.exitCode = 1;
        print(options.output, report, describeReports);
        fleet.reportFailures();
      }),
    );
}
