// `kubectl veer check`: chooses the nodes, probes from a temporary pod on each, and gathers the findings.
import type { Probe } from '../../cli/probe/report.js';
import { addressesOf, findClusterDns } from '../../migration/checks.js';
import { unprivilegedPod } from '../../migration/node-steps.js';
import { isReady, nameOf } from '../../migration/nodes.js';
import { createExpiringJob } from '../../migration/owners.js';
import { inParallel } from '../../migration/wait.js';
import { Workspace } from '../../migration/workspace.js';
import { familyOf } from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';
import { counted, listOf } from '../../support/words.js';
import type { Agents } from '../agents.js';
import { note } from '../notes.js';
import { NodeError } from '../remote-command.js';
import { findingsOf, unservedDnsFindings } from './findings.js';
import { Mesh } from './mesh.js';
import { FULL_MESH, peersOf } from './pairs.js';
import type { CheckReport, Pair, Trial } from './report.js';
import { sharedAddressFindings, uncheckedFindings } from './unchecked.js';

/** A node's commands list no more backends of one Service. */
const MOST_NODES = 1000;
/** Each takes a kubectl on this machine. */
const NODES_AT_ONCE = 16;

export interface CheckOptions {
  readonly nodes?: string;
  /** How long a pod may take to start, in milliseconds. */
  readonly timeout: number;
}

interface Results {
  readonly pairs: Pair[];
  readonly dns: Trial[];
  /** The probes of DNS that veer itself turned away, by node. */
  readonly unserved: Map<string, Probe>;
  readonly failed: NodeError[];
}

async function inWorkspace<T>(agents: Agents, work: (workspace: Workspace) => Promise<T>): Promise<T> {
  const { api, namespace, daemonSet } = agents;
  const interrupted = new Promise<never>((_, reject) => {
    agents.onInterrupt = () => reject(new OperatorError('interrupted', "the check's pods are removed"));
  });
  // The signal may come before the race below has begun.
  interrupted.catch(() => {});
  const owner = await createExpiringJob(api, namespace, unprivilegedPod(daemonSet, { name: 'serve' }, false));
  const workspace = new Workspace(api, namespace, owner);
  try {
    return await Promise.race([interrupted, workspace.lost, work(workspace)]);
  } finally {
    await workspace.close();
  }
}

/** A node runs one probe at a time, so the nodes work side by side and each one's probes in a row. */
async function probeAll(mesh: Mesh, dnsAddresses: readonly string[]): Promise<Results> {
  const results: Results = { pairs: [], dns: [], unserved: new Map(), failed: [] };
  const plans = mesh.families.map((family) => ({ family, peers: peersOf(mesh.nodes(family)) }));
  await inParallel(mesh.nodes(), NODES_AT_ONCE, async (node) => {
    try {
      for (const { family, peers } of plans.filter((plan) => plan.peers.has(node))) {
        results.pairs.push(...(await mesh.probePeers(node, peers.get(node)!, family)));
        const address = dnsAddresses.find((each) => familyOf(each) === family);
        if (!address) continue;
        const { probe, trials } = await mesh.probeDns(node, address);
        results.dns.push(...trials);
        if (probe.explanation) results.unserved.set(node, probe);
      }
    } catch (error) {
      if (!(error instanceof NodeError)) throw error;
      results.failed.push(error);
    }
  });
  const keyOf = ({ family, from, to, address }: Trial): string => `${family} ${from} ${to} ${address}`;
  for (const trials of [results.pairs, results.dns]) trials.sort((a, b) => (keyOf(a) < keyOf(b) ? -1 : 1));
  return results;
}

export async function check(agents: Agents, options: CheckOptions): Promise<CheckReport> {
  const [{ running, failed, withoutVeer }, dnsService] = await Promise.all([
    agents.nodes(options.nodes),
    findClusterDns(agents.api),
  ]);
  if (running.length > MOST_NODES) {
    throw new OperatorError(
      `one check takes ${MOST_NODES} nodes at most, not ${running.length}`,
      'check a part of the cluster at a time, with --nodes and a label selector',
    );
  }
  const ready = running.filter(isReady);
  const unusable = [
    ...failed,
    ...running
      .filter((node) => !isReady(node))
      .map(nameOf)
      .map((node) => new NodeError(node, 'the Node is not Ready', `see "kubectl describe node ${node}"`)),
  ];
  if (ready.length === 0)
    throw unusable[0] ?? new OperatorError('no node runs veer', 'see "kubectl get nodes"');

  return inWorkspace(agents, async (workspace) => {
    note(`Starting ${counted(ready.length, 'temporary pod')} in ${agents.namespace}.`);
    const mesh = await Mesh.start(agents, workspace, ready.map(nameOf), options.timeout);
    const { families } = mesh;
    note(`Probing from ${counted(mesh.nodes().length, 'node')}.`);
    const { pairs, dns, unserved, failed: silent } = await probeAll(mesh, addressesOf(dnsService));
    const addressless = families.flatMap((family) => {
      const served = new Set(mesh.nodes(family));
      const reason = `its pods get no ${family} address`;
      return mesh
        .nodes()
        .filter((node) => !served.has(node))
        .map((node) => new NodeError(node, reason, `give the CNI an ${family} range there`));
    });
    const findings = [
      ...sharedAddressFindings(ready),
      // A node that is down may be the cause of the findings that follow.
      ...uncheckedFindings([...unusable, ...mesh.failed, ...addressless, ...silent]),
      ...(await findingsOf({ pairs, dns, families }, (trial) => mesh.probeAgain(trial))),
      ...unservedDnsFindings(unserved, dns),
    ];
    const notes = [
      ...(dnsService
        ? []
        : ['DNS was not probed: kube-system has no Service for it with the label k8s-app=kube-dns.']),
      ...(withoutVeer.length > 0
        ? [`Left out, because veer does not run there: ${listOf(withoutVeer)}.`]
        : []),
    ];
    const nodes = [...ready.map(nameOf), ...unusable.map(({ node }) => node)].sort();
    const sampled = mesh.nodes().length > FULL_MESH;
    return { ok: findings.length === 0, nodes, families, sampled, pairs, dns, findings, notes };
  });
}
