// The options that several of the plugin's commands share.
import { Option, type Command } from 'commander';
import { outputOption } from '../../cli/commands/options.js';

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
