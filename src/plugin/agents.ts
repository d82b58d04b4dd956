// Finds the agents' pods and runs `veer` in them. It only reads and execs, so it needs neither helm nor a Lease.
import type { V1Pod } from '@kubernetes/client-node';
import { constants } from 'node:os';
import { selectServices } from '../cli/monitor/selection.js';
import { Api, ApiError, hasCode, pathOf, type Stored } from '../migration/api.js';
import { findAgent, flagOf, SYSTEM_NAMESPACE } from '../migration/daemon-sets.js';
import { nameOf, podsOf, runsOn, selectNodes, type DaemonSet, type Node } from '../migration/nodes.js';
import { problemOf } from '../migration/pod-problems.js';
import { OperatorError } from '../support/errors.js';
import { connect, contextNamespace, privateDirectory, type GlobalOptions } from './kubectl.js';
import { NodeError, RemoteCommand } from './remote-command.js';

/** How long a node may take to answer, unless a command says otherwise. */
export const ANSWER_TIMEOUT_MS = 30_000;

const SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

type Pod = Stored<V1Pod>;

export interface Nodes {
  /** The nodes whose agent runs. */
  readonly running: readonly Node[];
  /** The nodes that should have an agent and have none. If no agent runs at all, that is every node. */
  readonly failed: readonly NodeError[];
  /** The nodes that are not meant to run veer just now, such as those still on kube-proxy. */
  readonly withoutVeer: readonly string[];
}

/** An agent that is not Ready can still be asked, and is the one most worth asking. */
function isRunning({ spec, status }: Pod): boolean {
  const name = spec?.containers[0]?.name;
  return status?.containerStatuses?.some((each) => each.name === name && each.state?.running) ?? false;
}

export class Agents {
  /** veer's. */
  readonly namespace: string;
  /** If set, a first Ctrl-C calls this in place of ending the process. A second one ends it. */
  onInterrupt: (() => void) | undefined;
  readonly #pods = new Map<string, Pod | undefined>();
  #workloadNamespace: Promise<string> | undefined;

  constructor(
    readonly api: Api,
    readonly daemonSet: DaemonSet,
    private readonly options: GlobalOptions,
  ) {
    this.namespace = daemonSet.metadata.namespace!;
  }

  /** --namespace, if it was given. */
  get givenNamespace(): string | undefined {
    return this.options.namespace;
  }

  /** --namespace, or else the context's. */
  async workloadNamespace(): Promise<string> {
    return (
      this.options.namespace ?? (this.#workloadNamespace ??= contextNamespace(this.options.kubectlFlags))
    );
  }

  /** `wanted` is --nodes. This lists every agent's pod, which a command about one node need not do. */
  async nodes(wanted?: string): Promise<Nodes> {
    const [nodes, pods] = await Promise.all([
      selectNodes(this.api, this.daemonSet, wanted),
      podsOf(this.api, this.daemonSet),
    ]);
    for (const node of nodes) this.#pods.set(nameOf(node), undefined);
    for (const pod of pods) this.#remember(pod);
    const running = nodes.filter((node) => this.#runningPod(nameOf(node)));
    const absent = nodes.filter((node) => !this.#runningPod(nameOf(node)));
    const isMissed = (node: Node) => running.length === 0 || runsOn(this.daemonSet, node);
    return {
      running,
      failed: absent.filter(isMissed).map((node) => this.#whyAbsent(node)),
      withoutVeer: absent.filter((node) => !isMissed(node)).map(nameOf),
    };
  }

  async hasAgent(node: string): Promise<boolean> {
    if (!this.#pods.has(node)) {
      const pods = await podsOf(this.api, this.daemonSet, { fieldSelector: `spec.nodeName=${node}` });
      for (const pod of pods) this.#remember(pod);
    }
    return this.#runningPod(node) !== undefined;
  }

  /** Starts `veer ARGS` on the node, with the agent's --pin-dir. Rejects with a NodeError if no agent runs there. */
  async start(node: string, [command, ...args]: readonly string[]): Promise<RemoteCommand> {
    if (!(await this.hasAgent(node))) {
      const object = await this.api.find<Node>(pathOf('nodes', undefined, node));
      throw object ? this.#whyAbsent(object) : new NodeError(node, 'the Node is gone', 'run this again');
    }
    const pod = this.#runningPod(node)!;
    const { name: container, image = '' } = pod.spec!.containers[0]!;
    // During a rollout, the pod's flags may differ from the DaemonSet's.
    const pinDir = flagOf({ spec: { selector: {}, template: pod } }, 'pin-dir');
    return new RemoteCommand(
      { node, namespace: this.namespace, name: nameOf(pod), container, image },
      [command!, ...(pinDir ? [`--pin-dir=${pinDir}`] : []), ...args],
      this.options.kubectlFlags,
    );
  }

  /** What `veer ARGS -o json` prints on the node, even if it exits with 1. Otherwise it rejects with a NodeError. */
  async json<T>(node: string, [name, ...args]: readonly string[], timeoutMs = ANSWER_TIMEOUT_MS): Promise<T> {
    const command = await this.start(node, [name!, '--output=json', ...args]);
    command.expectWithin(timeoutMs);
    let text = '';
    for await (const line of command.lines) text += line;
    await command.failure;
    return command.parse<T>(text);
  }

  /** A node may have two pods for a moment, of which one runs. */
  #remember(pod: Pod): void {
    const node = pod.spec?.nodeName;
    if (node && !this.#runningPod(node)) this.#pods.set(node, pod);
  }

  #runningPod(node: string): Pod | undefined {
    const pod = this.#pods.get(node);
    return pod && isRunning(pod) ? pod : undefined;
  }

  #whyAbsent(node: Node): NodeError {
    const name = nameOf(node);
    const pod = this.#pods.get(name);
    const see = (what: string) => `see "kubectl describe -n ${this.namespace} ${what}"`;
    if (pod) {
      const { initContainerStatuses = [], containerStatuses = [] } = pod.status ?? {};
      const problem = [...initContainerStatuses, ...containerStatuses].map(problemOf).find(Boolean);
      const reason = `the agent does not run (${problem ?? `its pod is ${pod.status?.phase}`})`;
      return new NodeError(name, reason, see(`pod/${nameOf(pod)}`));
    }
    return runsOn(this.daemonSet, node)
      ? new NodeError(name, 'the agent has no pod there', see(`daemonset/${nameOf(this.daemonSet)}`))
      : new NodeError(
          name,
          'this node does not use veer',
          `"kubectl veer migrate --nodes=${name}" switches it`,
        );
  }
}

async function findInstalled(api: Api): Promise<DaemonSet> {
  // A user whose rights end at veer's usual namespace may not look in all of them.
  const found = await findAgent(api).catch(async (error: unknown) => {
    const usual = hasCode(error, 403) && (await findAgent(api, SYSTEM_NAMESPACE));
    if (!usual) throw error;
    return usual;
  });
  if (found) return found;
  throw new OperatorError(
    'veer is not installed in this cluster',
    'check the context, or run "kubectl veer migrate"',
  );
}

export async function withAgents<T>(
  options: GlobalOptions,
  command: (agents: Agents) => Promise<T>,
): Promise<T> {
  // This checks the name, which goes into paths and selectors.
  selectServices(undefined, options.namespace);
  let agents: Agents | undefined;
  for (const signal of SIGNALS) {
    process.on(signal, () => {
      const handler = agents?.onInterrupt;
      // An exit, unlike a death by signal, removes the directory and stops the remote commands.
      if (!handler) process.exit(128 + constants.signals[signal]);
      agents!.onInterrupt = undefined;
      handler();
    });
  }
  try {
    const api = new Api((await connect(options.kubectlFlags, privateDirectory())).transport);
    agents = new Agents(api, await findInstalled(api), options);
    return await command(agents);
  } catch (error) {
    // An ApiError asks for an administrator, which these commands do not need.
    if (error instanceof ApiError && error.code === 403)
      throw new OperatorError(error.reason, 'ask for that right');
    throw error;
  }
}
