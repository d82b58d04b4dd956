// Declares `veer probe`, and the hidden command with which `kubectl veer probe` listens on a backend's node.
import { randomInt } from 'node:crypto';
import { Option, type Command } from 'commander';
import { integer } from '../../config/values.js';
import { print, type Format } from '../output/output.js';
import type { ProbeOptions } from '../probe/probe.js';
import { typedOption } from './filters.js';
import { examples, outputOption, pinDirOption } from './options.js';
import { backendOption, requireBackendCount, sampleOption } from './probe-options.js';

const ASK_THE_FAR_NODE = '"kubectl veer probe" also listens on the backend\'s node, and shows a drop there.';
const TICKETS = 2 ** 32;

const ticketOption = (): Option =>
  typedOption('--ticket <number>', 'Marks the packets.', integer(0, TICKETS - 1)).hideHelp();

interface Options extends Omit<ProbeOptions, 'ticket'> {
  readonly from: string;
  readonly ticket?: number;
  readonly output: Format;
}

/** A reading of the rules that took too long may still be going on. */
const exitOnceWritten = (): void => void process.stdout.write('', () => process.exit());

export function addProbeCommands(program: Command): void {
  program
    .command('probe')
    .summary('Send real packets to each backend, and say why any fails')
    .description(
      "Send real packets as a pod, the node or an outside client would, through this node's hooks and firewall, to each" +
        ' backend of a Service. It gives the cause and the fix for each that fails, and then exits with 1.',
    )
    .argument('<destination>', 'IP:PORT, [IPv6]:PORT or namespace/service[:port]; add /udp if need be.')
    .requiredOption('--from <source>', "The client's IP address, or the word node for the node itself.")
    .addOption(sampleOption())
    .addOption(backendOption())
    .addOption(ticketOption())
    .addOption(outputOption())
    .addOption(pinDirOption())
    .addHelpText(
      'after',
      examples(
        ['A pod, to a Service', 'veer probe --from 10.244.1.10 shop/cart'],
        ['The node, to cluster DNS', 'veer probe --from node kube-system/kube-dns:53/udp'],
      ),
    )
    .action(
      async (destination: string, { from, output, ticket = randomInt(TICKETS), ...options }: Options) => {
        requireBackendCount(options.backend);
        const { parseQuery } = await import('../explain/query.js');
        const { probe } = await import('../probe/probe.js');
        const { describeProbe } = await import('../probe/sentences.js');
        const report = await probe(parseQuery(from, destination), { ...options, ticket });
        if (!report.ok) process.exitCode = 1;
        const mayLieFar = report.backends.some(({ cause }) => cause === 'left_unanswered');
        print(output, report, (each) => [
          ...describeProbe(each),
          ...(mayLieFar ? ['', ASK_THE_FAR_NODE] : []),
        ]);
        exitOnceWritten();
      },
    );

  program
    .command('probe-listen', { hidden: true })
    .addOption(ticketOption().makeOptionMandatory())
    .addOption(outputOption())
    .addOption(pinDirOption())
    .action(async ({ pinDir, ticket }: { pinDir: string; ticket: number }) => {
      const { listen } = await import('../probe/listen.js');
      await listen(pinDir, ticket);
      exitOnceWritten();
    });
}
