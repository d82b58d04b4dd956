// Declares `veer run`, which starts the agent, or does one of kube-proxy's one-off jobs such as --cleanup.
import { Option, type Command } from 'commander';
import { writeFile } from 'node:fs/promises';
import type { Texts } from '../../config/catalog.js';
import type { Definition } from '../../config/definition.js';
import { INAPPLICABLE } from '../../config/inapplicable.js';
import { KUBE_PROXY_FLAGS } from '../../config/kube-proxy-flags.js';
import { VEER_FLAGS } from '../../config/veer-flags.js';
import { codeOf, messageOf, OperatorError } from '../../support/errors.js';
import { packageVersion } from '../../support/version.js';
import { examples, givenFlags, optionOf } from './options.js';

async function writeConfiguration(path: string, configuration: object): Promise<void> {
  const { stringify } = await import('yaml');
  try {
    await writeFile(path, stringify(configuration, { sortMapEntries: true, version: '1.1' }));
  } catch (cause) {
    const problem = `cannot write ${path} (${codeOf(cause) ?? messageOf(cause)})`;
    throw new OperatorError(problem, 'give --write-config-to a file in a writable directory', { cause });
  }
}

async function run(flags: Texts): Promise<void> {
  const { loadSettings } = await import('../../config/load.js');
  const { settings, notices, configuration } = await loadSettings(flags);
  const { createLogger } = await import('../../support/log.js');
  const log = createLogger(settings.logLevel);
  for (const { level, message } of notices) log[level](message);

  if (settings.writeConfigTo !== undefined) return writeConfiguration(settings.writeConfigTo, configuration);
  if (settings.cleanup) {
    const { cleanUp } = await import('../teardown/cleanup.js');
    await cleanUp(settings.pinDir, log);
    return;
  }
  if (settings.initOnly) {
    const { loadConntrackModules } = await import('../../node/conntrack/modules.js');
    await loadConntrackModules(log);
    const { tuneConntrack } = await import('../../node/sysctls.js');
    return tuneConntrack(settings, log);
  }
  if (settings.configFile !== undefined) {
    const { watchConfigFile } = await import('../../config/watch.js');
    watchConfigFile(flags, settings, log, () => {
      // Exit with status 1, as kube-proxy does, so that Restart=on-failure starts veer again. Services keep
      // working.
      log.warn(`${settings.configFile} has changed; exiting, to be started again with the new settings`);
      process.exit(1);
    });
  }
  const { runAgent } = await import('../../agent/start.js');
  await runAgent(settings, log);
}

function addGroup(
  command: Command,
  heading: string,
  definitions: readonly Definition[],
  describe: (definition: Definition) => string,
): void {
  for (const definition of definitions) {
    if (definition.flag) command.addOption(optionOf(definition, describe(definition)).helpGroup(heading));
  }
}

function withDefault({ help, default: fallback }: Definition): string {
  return fallback ? `${help} (default: ${fallback})` : help;
}

export function addRunCommand(program: Command): void {
  const command = program
    .command('run')
    .summary('Serve Services on this node')
    .description('Serve Services on this node. They keep working after the agent exits, until veer cleanup.');
  addGroup(command, "veer's flags:", Object.values(VEER_FLAGS), withDefault);
  addGroup(command, "kube-proxy's flags:", Object.values(KUBE_PROXY_FLAGS), withDefault);
  addGroup(
    command,
    "kube-proxy's flags that are accepted and do not apply:",
    INAPPLICABLE,
    ({ help }) => help,
  );
  command
    .addOption(new Option('--version [raw]', 'Print the version and exit.'))
    .addHelpText(
      'after',
      examples(
        [
          "In kube-proxy's place, with its ConfigMap",
          'veer run --config=/var/lib/kube-proxy/config.conf --hostname-override="$NODE_NAME"',
        ],
        ['With flags alone', 'veer run --kubeconfig=proxy.kubeconfig --cluster-cidr=10.244.0.0/16'],
        ['With XDP on the NICs', "veer run --kubeconfig=proxy.kubeconfig --devices='ens*' --xdp=auto"],
      ),
    )
    .action(async () => {
      const flags = givenFlags(command);
      // In kube-proxy, any other value only overrides the version that is reported, so veer runs as usual.
      if (/^(true|raw)$/.test(flags.get('version') ?? '')) console.log(packageVersion());
      else await run(flags);
    });
}
