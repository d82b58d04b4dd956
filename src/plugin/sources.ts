// Finds the pod or node that a source's name or address stands for.
import type { V1Node, V1Pod } from '@kubernetes/client-node';
import { pathOf, type Api } from '../migration/api.js';
import { isReady, nameOf, type Node } from '../migration/nodes.js';
import { canonicalAddress, cidrContains, parseCidr } from '../support/address.js';
import { OperatorError } from '../support/errors.js';
import { nearestName } from '../support/nearest.js';
import type { Agents } from './agents.js';
import {
  ambiguity,
  findAll,
  podsBehind,
  referencesOf,
  titleOf,
  type Pod,
  type Reference,
} from './objects.js';

/** How many of a workload's nodes are searched for an agent. */
const MOST_NODES_TRIED = 20;

export interface Source {
  /** Undefined for an outside client, and for the word node. */
  readonly node?: string;
  /** One for each family. None stands for the node itself. */
  readonly addresses: readonly string[];
  readonly pod?: Pod;
  readonly notes: readonly string[];
}

const addressesOf = ({ status }: Pod): string[] =>
  (status?.podIPs ?? []).flatMap(({ ip }) => canonicalAddress(ip) ?? []);

/** A finished pod still shows its address, which another pod may have by now. */
const hasNetwork = (pod: Pod): boolean =>
  addressesOf(pod).length > 0 && !['Succeeded', 'Failed'].includes(pod.status?.phase ?? '');

export const listNodes = (api: Api): Promise<Node[]> => api.list<V1Node>(pathOf('nodes'));

export const withAddress = (nodes: readonly Node[], address: string): string[] =>
  nodes
    .filter(({ status }) => status?.addresses?.some((each) => canonicalAddress(each.address) === address))
    .map(nameOf);

export async function requireNode(api: Api, name: string): Promise<string> {
  if (/^[a-z\d]/.test(name) && (await api.find(pathOf('nodes', undefined, name)))) return name;
  const guess = nearestName(name, (await listNodes(api)).map(nameOf));
  throw new OperatorError(
    `there is no node "${name}"`,
    guess ? `did you mean ${guess}?` : 'see "kubectl get nodes"',
  );
}

/** Prefers a pod on `wantedNode`, then one that is Ready, on a node that has an agent. */
async function choosePod(
  agents: Agents,
  pods: readonly Pod[],
  wantedNode: string | undefined,
): Promise<Pod | undefined> {
  const rank = (pod: Pod) =>
    Number(pod.spec?.nodeName === wantedNode) * 4 +
    Number(!pod.metadata.deletionTimestamp) * 2 +
    Number(isReady(pod));
  const ranked = pods.filter(hasNetwork).sort((a, b) => rank(b) - rank(a));
  const nodes = [...new Set(ranked.map(({ spec }) => spec!.nodeName!))];
  for (const node of nodes.slice(0, MOST_NODES_TRIED))
    if (await agents.hasAgent(node)) return ranked.find(({ spec }) => spec?.nodeName === node);
  return ranked[0];
}

export function sourcesNamed(name: string, namespace: string): Reference[] {
  return referencesOf(name, ['pods', 'deployments', 'services'], namespace);
}

/** A workload or a Service stands for one of its pods. */
export async function findPod(
  agents: Agents,
  references: readonly Reference[],
  wantedNode: string | undefined,
): Promise<Source> {
  const all = await findAll(agents.api, references);
  const [found] = all;
  const pods = await podsBehind(agents.api, found);
  const pod = await choosePod(agents, pods, wantedNode);
  if (!pod) {
    const problem =
      found.kind === 'pods' ? `is ${pods[0]?.status?.phase}, so it has no address` : 'has no running pod';
    throw new OperatorError(`the ${titleOf(found)} ${problem}`, 'give --from a pod that runs, or node/NAME');
  }
  const { nodeName: node, hostNetwork } = pod.spec!;
  const where = hostNetwork ? `which uses the network of ${node}` : `on ${node}`;
  const notes = [...ambiguity(all), `From the pod ${pod.metadata.namespace}/${nameOf(pod)}, ${where}.`];
  return { node, addresses: hostNetwork ? [] : addressesOf(pod), pod, notes };
}

/** An address that no pod and no node has is an outside client's. */
export async function findAddress(
  api: Api,
  address: string,
  nodes: () => Promise<Node[]>,
  wantedNode: string | undefined,
): Promise<Source> {
  const podWith = async (fieldSelector: string) =>
    (await api.list<V1Pod>(pathOf('pods'), { fieldSelector })).find(
      (pod) => hasNetwork(pod) && !pod.spec?.hostNetwork && addressesOf(pod).includes(address),
    );
  const source = (node: string | undefined, pod?: Pod): Source => ({
    ...{ node, pod, addresses: [address] },
    notes: pod ? [`From the pod ${pod.metadata.namespace}/${nameOf(pod)}, on ${node}.`] : [],
  });
  const pod = await podWith(`status.podIP=${address}`);
  if (pod) return source(pod.spec?.nodeName, pod);
  const owners = withAddress(await nodes(), address);
  if (wantedNode && owners.includes(wantedNode)) return source(wantedNode);
  if (owners.length === 1) return source(owners[0]);
  if (owners.length > 1)
    throw new OperatorError(
      `${owners.length} nodes have the address ${address}`,
      `name one, as in node/${owners[0]}`,
    );
  // The API server selects pods by their first address only, so one of the other family is found by its node's range.
  const ranged = (await nodes()).find(({ spec }) =>
    spec?.podCIDRs?.some((text) => cidrContains(parseCidr(text)!, address)),
  );
  return ranged
    ? source(nameOf(ranged), await podWith(`spec.nodeName=${nameOf(ranged)}`))
    : source(undefined);
}
