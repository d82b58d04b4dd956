// The options that several of the plugin's commands share.
import { Option, type Command } from 'commander';
import { PERIOD, typedOption } from '../../cli/commands/filters.js';
import { outputOption } from '../../cli/commands/options.js';
import { ANSWER_TIMEOUT_MS } from '../agents.js';

export function nodesOption(): Option {
  return new Option(
    '--nodes <names|selector>',
    'Only these nodes: names with commas between them, or a label selector.',
  );
}

/** A command about one connection. Its destination, `from` and `node` go to `resolveQuery`. */
export function queryCommand(program: Command, name: string): Command {
  return program
    .command(name)
    .argument(
      '<destination>',
      'IP:PORT, [IPv6]:PORT, or a name with an optional :PORT: a Service (web, shop/web or its DNS name), or' +
        ' pod/NAME or deploy/NAME for the Service that selects it. Add /udp or /sctp if need be.',
    )
    .requiredOption(
      '--from <source>',
      'A pod (NAME or namespace/NAME), deploy/NAME or another workload, svc/NAME, node/NAME or an IP address,' +
        ' with an optional :PORT.',
    )
    .option('--node <name>', "The node that gets the packet. Defaults to the source's, or the destination's.")
    .addOption(outputOption());
}

export function timeoutOption(): Option {
  return typedOption(
    '--timeout <duration>',
    'How long a node may take to answer.',
    PERIOD,
    `${ANSWER_TIMEOUT_MS / 1000}s`,
  );
}

/** A command that asks every node. Its options are FleetOptions. */
export function fleetCommand(program: Command, name: string): Command {
  return program.command(name).addOption(nodesOption()).addOption(timeoutOption()).addOption(outputOption());
}

/** Such a command that also takes `[service]`, for `serviceArguments`. */
export function serviceCommand(program: Command, name: string): Command {
  return fleetCommand(program, name).argument(
    '[service]',
    'Only this Service: web, shop/web, its DNS name, or pod/NAME or deploy/NAME for the one that selects it.',
  );
}

/** Once the arguments are parsed, the list holds these options as they were typed, to be passed on to the nodes. */
export function passedOn(command: Command, names: readonly string[]): string[] {
  const given: string[] = [];
  for (const name of names) command.on(`option:${name}`, (text: string) => given.push(`--${name}=${text}`));
  return given;
}
