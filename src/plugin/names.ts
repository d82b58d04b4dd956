// Turns the source and destination that an operator typed into a node to ask, and arguments for `veer explain` there.
import type { V1EndpointSlice } from '@kubernetes/client-node';
import {
  parseDestination,
  parseQuery,
  parseSource,
  type Target,
  type TypedName,
} from '../cli/explain/query.js';
import { quote } from '../config/catalog.js';
import { pathOf } from '../migration/api.js';
import { isReady, nameOf, type Node } from '../migration/nodes.js';
import { familyOf, formatHostPort } from '../support/address.js';
import { OperatorError } from '../support/errors.js';
import type { Agents } from './agents.js';
import { destinationsNamed, findService, fullNameOf } from './destinations.js';
import { note } from './notes.js';
import type { Service } from './objects.js';
import {
  findAddress,
  findPod,
  listNodes,
  requireNode,
  sourcesNamed,
  withAddress,
  type Source,
} from './sources.js';

export interface ResolvedQuery {
  readonly node: string;
  /** This and `destination` are as `veer explain` takes them. Neither can be taken for a flag. */
  readonly from: string;
  readonly destination: string;
  /** Sentences that say what the names were taken for. */
  readonly notes: readonly string[];
}

const NODE = /^(?:no|nodes?)\/(.+)$/;

const badSource = (from: string) =>
  new OperatorError(
    `--from cannot be ${quote(from)}`,
    'give a pod, deploy/NAME, node/NAME or an IP address, with or without :PORT',
  );

const badDestination = (to: string) =>
  new OperatorError(
    `the destination cannot be ${quote(to)}`,
    'give IP:PORT, [IPv6]:PORT, a Service, pod/NAME or deploy/NAME, with :PORT and /udp or /sctp if need be',
  );

/** The address that the client would use: one of the destination's family, or of the Service's first. */
function addressFor(
  { addresses }: Source,
  target: Target | TypedName,
  service: Service | undefined,
): string | undefined {
  const families = 'address' in target ? [familyOf(target.address)] : (service?.spec?.ipFamilies ?? []);
  return (
    families.flatMap((family) => addresses.filter((each) => familyOf(each) === family))[0] ?? addresses[0]
  );
}

/** A load balancer sends a Service with the policy Local only to the nodes of its ready endpoints. */
async function anyNode(agents: Agents, service: Service | undefined): Promise<string> {
  const { running, failed } = await agents.nodes();
  const slices =
    service?.spec?.externalTrafficPolicy === 'Local'
      ? await agents.api.list<V1EndpointSlice>(pathOf('endpointslices', service.metadata.namespace), {
          labelSelector: `kubernetes.io/service-name=${nameOf(service)}`,
        })
      : [];
  const ready = slices
    .flatMap(({ endpoints }) => endpoints ?? [])
    .filter(({ conditions }) => conditions?.ready !== false);
  const serving = new Set(ready.map(({ nodeName }) => nodeName));
  const node = running.find((each) => serving.has(nameOf(each))) ?? running.find(isReady) ?? running[0];
  if (!node) throw failed[0] ?? new OperatorError('no node runs veer', 'see "kubectl get nodes"');
  return nameOf(node);
}

function textOf(target: Target | TypedName, service: Service | undefined): string {
  const suffix = target.protocol ? `/${target.protocol.toLowerCase()}` : '';
  if ('address' in target) return formatHostPort(target.address, target.port) + suffix;
  return `${fullNameOf(service!)}${target.port === undefined ? '' : `:${target.port}`}${suffix}`;
}

/** `options.node` is --node, the node that gets the packet. */
export async function resolveQuery(
  agents: Agents,
  from: string,
  to: string,
  options: { readonly node?: string } = {},
): Promise<ResolvedQuery> {
  const { api } = agents;
  const [typed, target] = [parseSource(from), parseDestination(to)];
  if (!typed) throw badSource(from);
  if (!target) throw badDestination(to);
  const wanted = options.node === undefined ? undefined : await requireNode(api, options.node);
  let listed: Promise<Node[]> | undefined;
  const nodes = () => (listed ??= listNodes(api));

  async function findSource({ name, address }: { name: string; address?: string }): Promise<Source> {
    if (address) return findAddress(api, address, nodes, wanted);
    if (name === 'node') return { addresses: [], notes: [] };
    const [, node] = NODE.exec(name) ?? [];
    if (node) return { node: await requireNode(api, node), addresses: [], notes: [] };
    const references = /^[\d.]*$/.test(name) ? [] : sourcesNamed(name, await agents.workloadNamespace());
    if (references.length === 0) throw badSource(from);
    return findPod(agents, references, wanted);
  }
  const source = await findSource(typed);
  const notes = [...source.notes];
  if (wanted && source.node && wanted !== source.node && source.addresses.length === 0)
    throw new OperatorError(`${from} is on ${source.node}, not ${wanted}`, 'leave out --node');

  let service: Service | undefined;
  if ('name' in target) {
    const references = destinationsNamed(
      target.name,
      await agents.workloadNamespace(),
      source.pod?.metadata.namespace,
    );
    if (references.length === 0) throw badDestination(to);
    const found = await findService(api, references, target);
    service = found.service;
    notes.push(...found.notes);
    const [own, its] = [source.pod?.metadata.namespace, service.metadata.namespace];
    if (own && own !== its && target.name === nameOf(service))
      notes.push(
        `That pod's DNS looks for ${target.name} in ${own}, so it must write ${target.name}.${its}.`,
      );
  }

  let node = wanted ?? source.node;
  if (node === undefined) {
    const owners = 'address' in target ? withAddress(await nodes(), target.address) : [];
    node = owners.length === 1 ? owners[0]! : await anyNode(agents, service);
    const who = typed.address ? `No pod or node has ${typed.address}. ` : '';
    notes.push(
      `${who}Asking ${node}${owners.length === 1 ? ', which has the destination' : '; --node names another'}.`,
    );
  }

  const client = addressFor(source, target, service) ?? 'node';
  const query = {
    from: typed.port === undefined ? client : formatHostPort(client, typed.port),
    destination: textOf(target, service),
  };
  // What the node would refuse is refused here, without a round trip.
  parseQuery(query.from, query.destination);
  return { node, ...query, notes };
}

/** The arguments that narrow a node's `top`, `flows` or `trace` to the named Service, or else to --namespace. */
export async function serviceArguments(agents: Agents, name: string | undefined): Promise<string[]> {
  if (name === undefined) return agents.givenNamespace ? [`--namespace=${agents.givenNamespace}`] : [];
  const references = destinationsNamed(name.toLowerCase(), await agents.workloadNamespace());
  if (references.length === 0)
    throw new OperatorError(
      `${quote(name)} is not a Service's name`,
      'give a Service with no port, pod/NAME or deploy/NAME',
    );
  const { service, notes } = await findService(agents.api, references);
  notes.forEach(note);
  return [fullNameOf(service)];
}
