// The connections that show whether a node serves Services, and the temporary Services that they go to.
import type { V1DaemonSet, V1EndpointSlice, V1Pod, V1Service } from '@kubernetes/client-node';
import { familyOf } from '../support/address.js';
import { pathOf, type Api, type Stored } from './api.js';
import { SYSTEM_NAMESPACE } from './daemon-sets.js';
import { POD_START_MS, unprivilegedPod, type NodeSteps } from './node-steps.js';
import { isReady, nameOf, type Node } from './nodes.js';
import { PodError } from './pod-problems.js';
import { CANARY_PORT, type Target } from './steps.js';
import type { Workspace } from './workspace.js';

const CANARY_BACKENDS = 2;
/** Ends the backends of a run that was killed. */
const CANARY_LIFETIME_MS = 24 * 3_600_000;
const SERVICE_NAME_LABEL = 'kubernetes.io/service-name';

export interface Check extends Target {
  readonly from: 'pod' | 'node';
}

const SOURCES = ['pod', 'node'] as const;
const checkFrom = (from: Check['from'], target: Target): Check => ({
  ...target,
  from,
  name: `from ${from === 'pod' ? 'a pod' : 'the node'} to ${target.name}`,
});
export const fromBoth = (targets: readonly Target[]): Check[] =>
  SOURCES.flatMap((from) => targets.map((target) => checkFrom(from, target)));

/** Resolves to the checks that failed, each with its cause. */
export async function runChecks(
  steps: NodeSteps,
  checks: readonly Check[],
  waitMs: number,
): Promise<Map<string, string>> {
  const failures = await Promise.all(
    SOURCES.map((from) => {
      const targets = checks.filter((check) => check.from === from);
      return targets.length > 0 ? steps.connect(from, targets, waitMs) : Promise.resolve({});
    }),
  );
  return new Map(failures.flatMap((each) => Object.entries<string>(each)));
}

export const describeFailures = (failures: Iterable<readonly [string, string]>): string =>
  [...failures].map(([name, cause]) => `${name} (${cause})`).join(', ');

export const addressesOf = (service: V1Service | undefined): string[] =>
  service?.spec?.clusterIPs?.filter((address) => address !== 'None') ?? [];

export async function apiServerTarget(api: Api): Promise<Target> {
  const service = await api.get<V1Service>(pathOf('services', 'default', 'kubernetes'));
  const [address = ''] = addressesOf(service);
  return {
    name: 'the Service kubernetes',
    address,
    port: service.spec!.ports![0]!.port,
    exchange: 'handshake',
  };
}

export async function findClusterDns(api: Api): Promise<Stored<V1Service> | undefined> {
  const query = { labelSelector: 'k8s-app=kube-dns' };
  const services = await api.list<V1Service>(pathOf('services', SYSTEM_NAMESPACE), query);
  // Some clusters have a Service for its metrics under the same label.
  const answersQueries = (service: V1Service): boolean =>
    addressesOf(service).length > 0 &&
    (service.spec?.ports ?? []).some(({ port, protocol }) => port === 53 && protocol === 'UDP');
  return services.find(answersQueries);
}

export function createCanaryService(
  workspace: Workspace,
  type: 'ClusterIP' | 'NodePort',
): Promise<Stored<V1Service>> {
  const metadata = workspace.metadata('canary');
  const selector = { 'kube-veer/canary': metadata.ownerReferences![0]!.uid };
  const ports = ['TCP', 'UDP'].map((protocol) => ({
    name: protocol.toLowerCase(),
    protocol,
    port: CANARY_PORT,
  }));
  return workspace.api.create<V1Service>(pathOf('services', workspace.namespace), {
    metadata,
    spec: { type, ipFamilyPolicy: 'PreferDualStack', selector, ports },
  });
}

/** Resolves to a backend of the Service once it is Ready. Rejects with a PodError if it cannot run. */
export async function startCanaryPod(
  workspace: Workspace,
  service: V1Service,
  agent: V1DaemonSet,
  node: string,
  timeoutMs: number,
): Promise<V1Pod> {
  const spec = unprivilegedPod(agent, { name: 'serve' }, false);
  spec.containers[0]!.readinessProbe = { tcpSocket: { port: CANARY_PORT }, periodSeconds: 1 };
  const run = { purpose: 'canary', node, spec, timeoutMs };
  const created = await workspace.createPod(
    { ...run, timeoutMs: CANARY_LIFETIME_MS },
    service.spec!.selector,
  );
  return workspace.waitFor(created, run, (pod) => isReady(pod) && pod);
}

/** A NodePort Service with backends on two nodes. Of the cluster's own Services, only those meant for everyone are called. */
export class Canary {
  private constructor(
    private readonly service: Stored<V1Service>,
    private readonly others: readonly Target[],
  ) {}

  static async create(workspace: Workspace, agent: V1DaemonSet, nodes: readonly Node[]): Promise<Canary> {
    const { api } = workspace;
    const service = await createCanaryService(workspace, 'NodePort');
    const startOn = (node: Node): Promise<unknown> =>
      startCanaryPod(workspace, service, agent, nameOf(node), POD_START_MS);
    // The second node may be one that is not migrated yet, and lacks the image.
    await Promise.all(
      nodes
        .filter(isReady)
        .slice(0, CANARY_BACKENDS)
        .map((node, index) =>
          startOn(node).catch((error: unknown) => {
            if (index === 0 || !(error instanceof PodError)) throw error;
          }),
        ),
    );
    const queries = addressesOf(await findClusterDns(api))
      .slice(0, 1)
      .map((address): Target => ({ name: 'cluster DNS', address, port: 53, exchange: 'query' }));
    return new Canary(service, [await apiServerTarget(api), ...queries]);
  }

  checksOf(node: Node): Check[] {
    const targetsAt = (what: string, address: string, field: 'port' | 'nodePort'): Target[] =>
      this.service.spec!.ports!.map((port) => ({
        name: `${what} over ${familyOf(address)} ${port.protocol}`,
        address,
        port: port[field]!,
        exchange: port.protocol === 'TCP' ? 'greeting' : 'query',
      }));
    const clusterIps = addressesOf(this.service);
    const nodeAddresses = clusterIps.flatMap(
      (ip) =>
        node.status?.addresses?.find(
          ({ type, address }) => type === 'InternalIP' && familyOf(address) === familyOf(ip),
        )?.address ?? [],
    );
    return fromBoth([
      ...clusterIps.flatMap((address) => targetsAt('a cluster IP', address, 'port')),
      ...nodeAddresses.flatMap((address) => targetsAt('a node port', address, 'nodePort')),
      ...this.others,
    ]);
  }
}

/**
 * Gives `use` a new Service. Only a proxy that follows the API server now can serve it. Its backends are the API
 * servers, which every node can reach, so that a rollback needs no other pod.
 */
export async function withNewService<T>(
  workspace: Workspace,
  use: (target: Target) => Promise<T>,
): Promise<T> {
  const { api, namespace } = workspace;
  const query = { labelSelector: `${SERVICE_NAME_LABEL}=kubernetes` };
  const [{ addressType, endpoints, ports }] = (await api.list<V1EndpointSlice>(
    pathOf('endpointslices', 'default'),
    query,
  )) as [Stored<V1EndpointSlice>];
  const service = await api.create<V1Service>(pathOf('services', namespace), {
    metadata: workspace.metadata('canary'),
    spec: { ipFamilies: [addressType], ports: [{ name: ports![0]!.name, port: CANARY_PORT }] },
  });
  const { name, uid } = service.metadata;
  try {
    const ownerReferences = [{ apiVersion: 'v1', kind: 'Service', name, uid }];
    const metadata = { name, labels: { [SERVICE_NAME_LABEL]: name }, ownerReferences };
    await api.create<V1EndpointSlice>(pathOf('endpointslices', namespace), {
      metadata,
      addressType,
      endpoints,
      ports,
    });
    return await use({
      name: 'a new Service',
      address: addressesOf(service)[0]!,
      port: CANARY_PORT,
      exchange: 'handshake',
    });
  } finally {
    await api.delete(pathOf('services', namespace, name));
  }
}
