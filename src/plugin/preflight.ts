// `kubectl veer preflight`: runs `veer doctor` on each node, in a pod like the agent's.
import type { V1ClusterRoleBinding, V1DaemonSet, V1PodSpec, V1ServiceAccount } from '@kubernetes/client-node';
import type { Report } from '../cli/doctor/doctor.js';
import { pathOf } from '../migration/api.js';
import { forEachNode } from '../migration/each-node.js';
import { NO_REQUESTS, POD_START_MS } from '../migration/node-steps.js';
import { isReady, nameOf, podSpecOf, refresh, type Node } from '../migration/nodes.js';
import { describeEnd, lastLineOf, PodError } from '../migration/pod-problems.js';
import { counted } from '../support/words.js';
import { clusterFindings } from './cluster-findings.js';
import type { Installation } from './installation.js';
import type { PreflightFinding, PreflightReport } from './preflight-report.js';
import type { Session } from './session.js';

/** These judge a running veer, and `veer doctor` is there for that. */
const AFTER_INSTALL = ['agent', 'hooks', 'tunnel', 'tables', 'services', 'maps', 'backends'];
/** A migration is what mends the findings of this check. */
const KUBE_PROXY_CHECK = 'kube-proxy';

/** Doctor reads what the agent would read. Before the chart is installed, it gets an account with kube-proxy's role. */
async function accountFor(
  { api, workspace, namespace }: Session,
  { agent, change, release }: Installation,
): Promise<string> {
  const own = podSpecOf(agent).serviceAccountName ?? 'default';
  // An install that was killed may have made the account, and not its binding.
  const isInstalled = !change || release?.status === 'deployed';
  if (isInstalled && (await api.find(pathOf('serviceaccounts', namespace, own)))) return own;
  const metadata = workspace.metadata('preflight');
  const name = nameOf(await api.create<V1ServiceAccount>(pathOf('serviceaccounts', namespace), { metadata }));
  await api.create<V1ClusterRoleBinding>(pathOf('clusterrolebindings'), {
    metadata: { name, labels: metadata.labels },
    roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: 'system:node-proxier' },
    subjects: [{ kind: 'ServiceAccount', namespace, name }],
  });
  return name;
}

function pick<T, Key extends keyof T>(object: T, ...keys: Key[]): Pick<T, Key> {
  return Object.fromEntries(keys.map((key) => [key, object[key]])) as Pick<T, Key>;
}

/** The agent's pod, less all that would change the node or claim room on it. */
function doctorPod(agent: V1DaemonSet, serviceAccountName: string, skipped: readonly string[]): V1PodSpec {
  const pod = podSpecOf(agent);
  const own = pod.containers[0]!;
  const container = {
    ...pick(
      own,
      'name',
      'image',
      'imagePullPolicy',
      'args',
      'env',
      'envFrom',
      'volumeMounts',
      'securityContext',
    ),
    command: ['veer', 'doctor', '--output=json', `--skip=${skipped.join()}`],
    resources: { ...NO_REQUESTS, limits: own.resources?.limits },
    terminationMessagePolicy: 'FallbackToLogsOnError',
  };
  return {
    ...pick(pod, 'hostNetwork', 'dnsPolicy', 'dnsConfig', 'hostAliases'),
    ...pick(pod, 'imagePullSecrets', 'securityContext', 'volumes'),
    serviceAccountName,
    automountServiceAccountToken: true,
    containers: [container],
  };
}

type NodeFinding = Omit<PreflightFinding, 'nodes'>;

const failure = (check: string, problem: string, fix: string): NodeFinding[] => [
  { severity: 'error', check, problem, fix },
];

async function examine({ workspace }: Session, node: Node, spec: V1PodSpec): Promise<NodeFinding[]> {
  if (!isReady(node))
    return failure('node', 'the Node is not Ready', 'wait for it, or leave it out with --nodes');
  let end;
  try {
    end = await workspace.run(
      { purpose: 'preflight', node: nameOf(node), spec, timeoutMs: POD_START_MS },
      { withLog: true },
    );
  } catch (error) {
    if (!(error instanceof PodError)) throw error;
    await refresh(workspace.api, node);
    return failure('pod', `veer's pod cannot run: ${error.reason}`, error.fix);
  }
  // The log also holds what went to standard error.
  const json = /^\{\n[^]*^\}$/m.exec(end.log ?? '')?.[0];
  if (!json)
    return failure(
      'settings',
      lastLineOf(end.log).replace(/^veer: /, '') || describeEnd(end),
      'correct the values',
    );
  const { findings, unchecked } = JSON.parse(json) as Report;
  // Most checks need the API server, so that one error explains them all.
  if (findings.some(({ check, severity }) => check === 'api' && severity === 'error')) return [...findings];
  const missed = unchecked
    .filter(({ why }) => why !== 'named by --skip' && why !== 'veer is not installed')
    .map(({ check, why }): NodeFinding => ({
      severity: 'warning',
      check,
      problem: `not checked: ${why}`,
      fix: 'run "veer doctor" on the node',
    }));
  return [...findings, ...missed];
}

export interface Preflight {
  readonly report: PreflightReport;
  /** The names of the nodes that have kube-proxy's rules. */
  readonly withKubeProxy: ReadonlySet<string>;
}

export async function preflight(
  session: Session,
  installation: Installation,
  nodes: readonly Node[],
  ignored: readonly string[],
): Promise<Preflight> {
  const { agent } = installation;
  session.progress.say(`Checking ${counted(nodes.length, 'node')}.`);
  // The agent's init container would mount the bpffs.
  const mountsBpffs = podSpecOf(agent).initContainers?.some(({ name }) => name === 'mount-bpffs');
  const spec = doctorPod(agent, await accountFor(session, installation), [
    ...AFTER_INSTALL,
    ...(mountsBpffs ? ['bpffs'] : []),
  ]);
  const byNode = new Map<Node, NodeFinding[]>();
  await forEachNode(session, nodes, {}, async (node) => byNode.set(node, await examine(session, node, spec)));

  // Nodes that are alike share one row.
  const rows = new Map<string, NodeFinding & { nodes: string[] }>();
  const withKubeProxy = new Set<string>();
  for (const node of nodes) {
    for (const finding of byNode.get(node) ?? []) {
      const key = JSON.stringify(finding);
      if (finding.check === KUBE_PROXY_CHECK) withKubeProxy.add(nameOf(node));
      else rows.set(key, { ...finding, nodes: [...(rows.get(key)?.nodes ?? []), nameOf(node)] });
    }
  }
  const findings = [...clusterFindings(installation, nodes), ...rows.values()]
    .map((each) => (ignored.includes(each.check) ? { ...each, severity: 'warning' as const } : each))
    .sort((one, other) => one.severity.localeCompare(other.severity));
  const ready = findings.every(({ severity }) => severity !== 'error');
  return { report: { ready, nodes: nodes.map(nameOf), findings }, withKubeProxy };
}
