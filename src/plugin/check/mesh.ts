// A pod on each node behind one Service, and the probes from those pods.
import type { V1Service } from '@kubernetes/client-node';
import { setTimeout as sleep } from 'node:timers/promises';
import { NO_ELIGIBLE_BACKEND, type BackendProbe, type Probe } from '../../cli/probe/report.js';
import { addressesOf, createCanaryService, startCanaryPod } from '../../migration/checks.js';
import { PodError } from '../../migration/pod-problems.js';
import { CANARY_PORT } from '../../migration/steps.js';
import { inParallel } from '../../migration/wait.js';
import type { Workspace } from '../../migration/workspace.js';
import { canonicalAddress, familyOf, formatHostPort, type Family } from '../../support/address.js';
import type { Agents } from '../agents.js';
import { probeOn, probeWithListeners, type Backend, type ProbeQuery } from '../probe/listeners.js';
import { NodeError } from '../remote-command.js';
import type { Pair, Trial } from './report.js';

const PODS_AT_ONCE = 100;
/** The pauses before a probe is tried again, while an agent may not have heard of the newest pods. */
const PAUSES_MS = [1000, 4000];
/** A node that took this long to fail is not merely behind. */
const RETRY_FOR_MS = 10_000;
const LISTENER_PATIENCE_MS = 10_000;

function trialOf(from: string, backend: BackendProbe): Trial {
  const { address, node: to, result, cause, on, message, fix, drop, tunnel, milliseconds, size } = backend;
  const family = familyOf(address);
  return { from, to, family, address, result, cause, on, message, fix, drop, tunnel, milliseconds, size };
}

const isBehind = (node: string): NodeError =>
  new NodeError(
    node,
    "the agent has not received the check's Service and pods from the API server",
    "see the agent's log, and whether large packets from the API server reach the node",
  );

export class Mesh {
  /** The addresses of each node's pod. */
  readonly #pods = new Map<string, string[]>();
  /** What each trial was a part of. */
  readonly #queries = new WeakMap<Trial, ProbeQuery>();
  /** The nodes whose pod did not start. */
  readonly failed: NodeError[] = [];

  private constructor(
    private readonly agents: Agents,
    private readonly service: V1Service,
  ) {}

  static async start(
    agents: Agents,
    workspace: Workspace,
    nodes: readonly string[],
    timeoutMs: number,
  ): Promise<Mesh> {
    const mesh = new Mesh(agents, await createCanaryService(workspace, 'ClusterIP'));
    await inParallel(nodes, PODS_AT_ONCE, async (node) => {
      try {
        const { status } = await startCanaryPod(workspace, mesh.service, agents.daemonSet, node, timeoutMs);
        mesh.#pods.set(node, status?.podIPs?.flatMap(({ ip }) => canonicalAddress(ip) ?? []) ?? []);
      } catch (error) {
        if (!(error instanceof PodError)) throw error;
        mesh.failed.push(new NodeError(node, `the check's pod does not start (${error.reason})`, error.fix));
      }
    });
    return mesh;
  }

  get families(): Family[] {
    return addressesOf(this.service).map(familyOf);
  }

  /** The nodes whose pod runs, or has an address of this family. */
  nodes(family?: Family): string[] {
    return [...this.#pods.keys()].filter((node) => !family || this.#addressOf(node, family)).sort();
  }

  /** Rejects with a NodeError if the node cannot probe. */
  async probePeers(node: string, peers: readonly string[], family: Family): Promise<Pair[]> {
    const clusterIP = addressesOf(this.service).find((address) => familyOf(address) === family)!;
    const query = this.#queryOf(node, `${formatHostPort(clusterIP, CANARY_PORT)}/tcp`, family);
    const backends = peers.map((peer) => ({ node: peer, address: this.#addressOf(peer, family)! }));
    const deadline = performance.now() + RETRY_FOR_MS;
    for (let tries = 0; ; tries++) {
      try {
        return this.#pairsOf(query, backends, await probeOn(this.agents, query, backends));
      } catch (error) {
        const mayPass =
          error instanceof NodeError && tries < PAUSES_MS.length && performance.now() < deadline;
        if (!mayPass)
          throw error instanceof NodeError && error.reason.includes(NO_ELIGIBLE_BACKEND)
            ? isBehind(node)
            : error;
        await sleep(PAUSES_MS[tries]);
      }
    }
  }

  async probeDns(node: string, address: string): Promise<{ probe: Probe; trials: Trial[] }> {
    const query = this.#queryOf(node, `${formatHostPort(address, 53)}/udp`, familyOf(address));
    const probe = await probeOn(this.agents, query);
    return { probe, trials: probe.backends.map((backend) => this.#remember(trialOf(node, backend), query)) };
  }

  /** Listens on the backend's node this time. Resolves to undefined if the probe cannot run. */
  async probeAgain(trial: Trial): Promise<Trial | undefined> {
    const backend = { node: trial.to, address: trial.address };
    try {
      const [again] = (
        await probeWithListeners(this.agents, this.#queries.get(trial)!, [backend], LISTENER_PATIENCE_MS)
      ).backends;
      return again && { ...trialOf(trial.from, again), to: trial.to };
    } catch (error) {
      if (!(error instanceof NodeError)) throw error;
    }
  }

  #addressOf(node: string, family: Family): string | undefined {
    return this.#pods.get(node)?.find((address) => familyOf(address) === family);
  }

  #queryOf(node: string, destination: string, family: Family): ProbeQuery {
    return { node, from: this.#addressOf(node, family)!, destination };
  }

  #remember<T extends Trial>(trial: T, query: ProbeQuery): T {
    this.#queries.set(trial, query);
    return trial;
  }

  #pairsOf(query: ProbeQuery, backends: readonly Backend[], probe: Probe): Pair[] {
    return backends.map(({ node, address }) => {
      const backend = probe.backends.find((each) => each.address === address);
      if (backend) return this.#remember({ ...trialOf(query.node, backend), to: node! }, query);
      const { explanation, summary } = probe;
      if (
        !explanation ||
        (!explanation.frontend && !explanation.draining) ||
        explanation.reason === 'no_backend'
      )
        throw isBehind(query.node);
      throw new NodeError(
        query.node,
        `veer turns the check away (${summary.replace(/\.$/, '')})`,
        'run "kubectl veer doctor"',
      );
    });
  }
}
