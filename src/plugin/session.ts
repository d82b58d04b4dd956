// What each command of the migration starts with and cleans up after: a connection, the migration's Lease, and signals.
import { ProgressDisplay } from '../cli/output/progress.js';
import { Api } from '../migration/api.js';
import { findAgent, SYSTEM_NAMESPACE } from '../migration/daemon-sets.js';
import { Workspace } from '../migration/workspace.js';
import { OperatorError } from '../support/errors.js';
import { Helm, releaseNameOf } from './helm.js';
import { connect, privateDirectory, type GlobalOptions } from './kubectl.js';

export interface Session {
  readonly api: Api;
  readonly helm: Helm;
  /** veer's. */
  readonly namespace: string;
  readonly workspace: Workspace;
  readonly progress: ProgressDisplay;
  /**
   * Runs work that is better finished than cut short. A first Ctrl-C only aborts `stop`, and a second ends the command.
   * At other times, the first one ends it.
   */
  changing<T>(work: (stop: AbortSignal) => Promise<T>): Promise<T>;
}

const SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'];

function handleSignals(progress: ProgressDisplay): Pick<Session, 'changing'> & { quit: Promise<never> } {
  const interrupted = new OperatorError(
    'interrupted',
    'every node serves, and the same command goes on from here',
  );
  const cutShort = new OperatorError(
    'interrupted',
    'a node may be half switched, so run the same command again soon',
  );
  const stop = new AbortController();
  let isChanging = false;
  const quit = new Promise<never>((_, reject) => {
    const onSignal = (): void => {
      if (!isChanging || stop.signal.aborted) {
        // One more signal also cuts the cleaning up short.
        for (const signal of SIGNALS) process.off(signal, onSignal);
        return reject(isChanging ? cutShort : interrupted);
      }
      progress.say('Finishing the nodes that have begun. Press Ctrl-C again to stop at once.');
      stop.abort(interrupted);
    };
    for (const signal of SIGNALS) process.on(signal, onSignal);
  });
  return {
    quit,
    async changing(work) {
      isChanging = true;
      const result = await work(stop.signal).finally(() => (isChanging = false));
      stop.signal.throwIfAborted();
      return result;
    },
  };
}

export async function inSession<T>(
  options: GlobalOptions,
  command: (session: Session) => Promise<T>,
): Promise<T> {
  const directory = privateDirectory();
  const progress = new ProgressDisplay();
  const { quit, changing } = handleSignals(progress);
  const connection = await Promise.race([connect(options.kubectlFlags, directory), quit]);
  const api = new Api(connection.transport);
  const installed = await Promise.race([findAgent(api), quit]);
  const namespace = installed?.metadata.namespace ?? options.namespace ?? SYSTEM_NAMESPACE;
  if (options.namespace && options.namespace !== namespace)
    throw new OperatorError(`veer is installed in the namespace ${namespace}`, 'leave out --namespace');

  const workspace = await Promise.race([Workspace.open(api, namespace, progress), quit]);
  const helm = new Helm(workspace.api, connection, directory, namespace, releaseNameOf(installed) ?? 'veer');
  try {
    const session = { api: workspace.api, helm, namespace, workspace, progress, changing };
    return await Promise.race([command(session), quit, workspace.lost]);
  } finally {
    progress.close();
    await workspace.close();
  }
}
