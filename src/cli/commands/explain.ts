// Declares `veer explain`.
import { Option, type Command } from 'commander';
import { KUBE_PROXY_FLAGS } from '../../config/kube-proxy-flags.js';
import { VEER_FLAGS } from '../../config/veer-flags.js';
import type { Query } from '../explain/query.js';
import type { DataSource } from '../explain/data-source.js';
import { print, type Format } from '../output/output.js';
import { OperatorError } from '../../support/errors.js';
import { addAgentFlags, examples, givenAgentFlags, outputOption, pinDirOption } from './options.js';

interface Options {
  readonly from: string;
  readonly filename?: string;
  readonly node?: string;
  readonly pinDir: string;
  readonly output: Format;
}

/**
 * The agent's flags that affect a verdict. They apply only to a file, because a live node's maps reflect
 * them.
 */
const AGENT_FLAGS = [
  KUBE_PROXY_FLAGS.clusterCidrs,
  KUBE_PROXY_FLAGS.masqueradeAll,
  KUBE_PROXY_FLAGS.nodePortAddresses,
  KUBE_PROXY_FLAGS.proxyMode,
  KUBE_PROXY_FLAGS.configFile,
  VEER_FLAGS.answerPing,
  VEER_FLAGS.preferFlags,
  VEER_FLAGS.serviceProxyName,
  VEER_FLAGS.forwarding,
];

async function dataSourceFor(query: Query, options: Options, command: Command): Promise<DataSource> {
  const flags = givenAgentFlags(command, AGENT_FLAGS);
  if (options.filename === undefined) {
    const [stray] = options.node === undefined ? flags.keys() : ['node'];
    if (stray) throw new OperatorError(`--${stray} applies only to a file`, 'add -f FILE, or leave it out');
    const { LiveSource } = await import('../explain/live.js');
    return LiveSource.open(options.pinDir);
  }
  const { loadSettings } = await import('../../config/load.js');
  const { readSnapshot } = await import('../explain/snapshot.js');
  const { OfflineSource } = await import('../explain/offline.js');
  const { settings } = await loadSettings(flags);
  const guessesClusterCidr = !flags.has('cluster-cidr') && !flags.has('config');
  const assumptions = { settings, guessesClusterCidr, nodeName: options.node };
  return new OfflineSource(await readSnapshot(options.filename), assumptions, query);
}

export function addExplainCommand(program: Command): void {
  const command = program
    .command('explain')
    .summary('Say what becomes of a new connection, and why')
    .description(
      'Say what this node does with a new connection, and why. It asks the real programs and maps, sends no' +
        ' packet and makes no flow. With -f it answers from a file, anywhere and without root.',
    )
    .argument(
      '<destination>',
      'IP:PORT, [IPv6]:PORT, or a Service with an optional :PORT: namespace/name, its DNS name, or a name in "default".' +
        ' Add /udp or /sctp if need be.',
    )
    .requiredOption(
      '--from <source>',
      "The client's IP address, or the word node for the node itself. With :PORT, Maglev's choice is shown.",
    )
    .option(
      '-f, --filename <file>',
      'The output of "kubectl get svc,endpointslices,nodes -A" in YAML or JSON; - is standard input.',
    )
    .addOption(outputOption())
    .addOption(pinDirOption())
    .addOption(
      new Option(
        '--node <name>',
        "The node that gets the packet. Defaults to the destination's or the client's.",
      ).helpGroup('With -f:'),
    );
  addAgentFlags(command, 'With -f:', AGENT_FLAGS)
    .addHelpText(
      'after',
      examples(
        ['A pod, to a Service by name', 'veer explain --from 10.244.1.10 kube-system/kube-dns:53/udp'],
        ['An outside client, to a node port', 'veer explain --from 203.0.113.2 192.168.50.11:30080'],
        [
          'On your own machine',
          'kubectl get svc,endpointslices,nodes -A -o json | veer explain -f - --node n1 --from node default/web',
        ],
      ),
    )
    .action(async (destination: string, options: Options) => {
      const { parseQuery } = await import('../explain/query.js');
      const { explain } = await import('../explain/explain.js');
      const { describe } = await import('../explain/sentences.js');
      const query = parseQuery(options.from, destination);
      print(options.output, await explain(query, await dataSourceFor(query, options, command)), describe);
    });
}
