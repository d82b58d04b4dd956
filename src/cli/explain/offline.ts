// Answers from a saved file. The agent's own model plans the Services, and model/decision.ts decides on the
// flow.
import { fullNameOf, serviceIdOf } from '../../compile/ids.js';
import { firstAddressesOf } from '../../compile/node-config.js';
import { quote } from '../../config/catalog.js';
import type { Settings } from '../../config/settings.js';
import type { NodeRecord, ServiceRecord, SliceRecord } from '../../kube/records.js';
import { PortListSize } from '../../layout/layout.generated.js';
import { compareClaims } from '../../model/claims.js';
import { decideFlow, type NewFlow, type PodRule } from '../../model/decision.js';
import { forwardingAt, type Forwarding } from '../../model/forwarding.js';
import { nodeAddressesInUse } from '../../model/node-addresses.js';
import type { Backend, Frontend, PlanContext } from '../../model/plan.js';
import { hasPort, isLeftToANode, onCalledPort, type Ports } from '../../model/port-ranges.js';
import { planService } from '../../model/service.js';
import { DEFAULT_WEIGHT } from '../../model/weights.js';
import { coversLoopback, isLoopback, isNodePortAddress } from '../../node/devices/addresses.js';
import {
  canonicalAddress,
  cidrContains,
  familyOf,
  formatCidr,
  parseCidr,
  type Family,
} from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';
import { listOf } from '../../support/words.js';
import type { Query, Target } from './query.js';
import type { Snapshot } from './snapshot.js';
import type {
  BackendFlow,
  Client,
  Exit,
  Records,
  Decision,
  ServiceFrontend,
  DataSource,
} from './data-source.js';

export interface Assumptions {
  /** The agent's flags, as far as they were given. */
  readonly settings: Settings;
  /** Neither --cluster-cidr nor --config was given, so the Nodes' podCIDRs are used instead. */
  readonly guessesClusterCidr: boolean;
  readonly nodeName: string | undefined;
}

interface Claimed {
  readonly kind: Frontend['kind'];
  readonly service: ServiceRecord;
  readonly frontend: ServiceFrontend;
  readonly match: NewFlow['match'];
  /** What an echo request to the address meets, if the Service has it answered. */
  readonly pingMatch: NewFlow['match'];
}

const cidrsOf = (texts: readonly string[]) => texts.flatMap((text) => parseCidr(text) ?? []);
const addressesOf = (node: NodeRecord) => node.addresses.flatMap((text) => canonicalAddress(text) ?? []);
const keyOf = ({ address, port, lastPort = 0, protocol }: Target & Ports) =>
  `${address} ${port} ${lastPort} ${protocol}`;

/** Looks in the slices first, because some CNIs ignore podCIDRs. */
function nodeOfPod(address: string, { nodes, slices }: Snapshot): string | undefined {
  if (nodes.some((node) => addressesOf(node).includes(address))) return undefined;
  for (const { endpoints } of slices) {
    const nodeName = endpoints.find((endpoint) => endpoint.address === address)?.nodeName;
    if (nodeName) return nodeName;
  }
  return nodes.find((node) => cidrsOf(node.podCIDRs).some((cidr) => cidrContains(cidr, address)))?.name;
}

/** The node named by --node, else the node that has the destination's address, else the client's node. */
function decidingNode(
  { source, destination }: Query,
  snapshot: Snapshot,
  given: string | undefined,
): NodeRecord {
  const { nodes } = snapshot;
  const ownerOf = (address = '') => nodes.find((node) => addressesOf(node).includes(address))?.name;
  const name =
    given ??
    ('address' in destination ? ownerOf(destination.address) : undefined) ??
    (source && (ownerOf(source) ?? nodeOfPod(source, snapshot))) ??
    (nodes.length === 1 ? nodes[0]!.name : undefined);
  const node = nodes.find((each) => each.name === name);
  if (node) return node;
  if (name && nodes.length === 0)
    return { name, uid: '', zone: '', addresses: [], podCIDRs: [], leaving: false };
  throw new OperatorError(
    name
      ? `${snapshot.name} holds no Node ${quote(name)}`
      : 'the answer depends on the node that gets the packet',
    `name it with --node${nodes.length > 0 ? `; there are ${listOf(nodes.map((each) => each.name))}` : ''}`,
  );
}

export class OfflineSource implements DataSource {
  readonly name: string;
  readonly nodeName: string;
  readonly masqueradeAll: boolean;
  readonly draining = false;
  readonly #node: NodeRecord;
  readonly #context: PlanContext;
  readonly #records = new Map<string, Records & { slices: SliceRecord[] }>();
  readonly #clusterIPs = new Set<string>();
  readonly #frontends = new Map<string, Claimed>();
  readonly #pings = new Map<string, NewFlow['match']>();
  readonly #problems: { service: string; message: string }[] = [];

  constructor(
    private readonly snapshot: Snapshot,
    private readonly assumptions: Assumptions,
    query: Query,
  ) {
    const { settings } = assumptions;
    this.#node = decidingNode(query, snapshot, assumptions.nodeName);
    this.name = snapshot.name;
    this.nodeName = this.#node.name;
    this.masqueradeAll = settings.masqueradeAll;
    const context = (this.#context = {
      nodeName: this.nodeName,
      zone: this.#node.zone,
      nodeHints: settings.nodeHints,
      nodeAddresses: addressesOf(this.#node),
      proxyName: settings.serviceProxyName,
      apiServers: [],
      nodeAddressesInUse: nodeAddressesInUse(snapshot.services, snapshot.nodes, settings.answerPing),
      serviceCidrs: snapshot.serviceCidrs.flatMap(({ cidrs }) => cidrsOf(cidrs)),
      answerPing: settings.answerPing,
      allowedExternalIPs: settings.allowedExternalIps,
      forwarding: settings.forwarding,
    });
    for (const service of snapshot.services)
      this.#records.set(fullNameOf(service), { service, slices: [], context });
    for (const slice of snapshot.slices)
      this.#records.get(`${slice.namespace}/${slice.serviceName}`)?.slices.push(slice);
    for (const claim of [...this.#records.values()]
      .flatMap((each) => this.#claimsOf(each))
      .sort(compareClaims)) {
      const isOverruled = claim.kind !== 'clusterIP' && this.#clusterIPs.has(claim.frontend.address);
      const key = keyOf(claim.frontend);
      if (!isOverruled && !this.#frontends.has(key)) this.#frontends.set(key, claim);
      const { address } = claim.frontend;
      if (!isOverruled && !this.#pings.get(address)) this.#pings.set(address, claim.pingMatch);
    }
  }

  podRule(family: Family): PodRule {
    const { settings, guessesClusterCidr } = this.assumptions;
    const mode = settings.detectLocalMode;
    if (mode !== 'ClusterCIDR' && mode !== 'NodeCIDR') return { by: 'device' };
    const nodes = mode === 'NodeCIDR' ? [this.#node] : guessesClusterCidr ? this.snapshot.nodes : undefined;
    const all = nodes?.flatMap((node) => cidrsOf(node.podCIDRs)) ?? settings.clusterCidrs;
    const cidrs = all.filter(({ address }) => familyOf(address) === family).map(formatCidr);
    return cidrs.length > 0 ? { by: 'cidr', cidrs } : { by: 'nothing' };
  }

  nodePortAddress(family: Family): string | undefined {
    return this.#context.nodeAddresses.find(
      (own) => familyOf(own) === family && this.#isNodePortAddress(own),
    );
  }

  serviceNames(): Iterable<string> {
    return this.#records.keys();
  }

  frontends(wanted: (frontend: ServiceFrontend) => boolean): ServiceFrontend[] {
    return [...this.#frontends.values()].map(({ frontend }) => frontend).filter(wanted);
  }

  recordsOf(service: string): Promise<Records | undefined> {
    return Promise.resolve(this.#records.get(service));
  }

  decide(source: string | undefined, target: Target): Promise<Decision> {
    const client = this.#locate(source, target);
    const claim = this.#find(target, client);
    const decideFor = (match: NewFlow['match']) =>
      decideFlow(
        { client, destination: target.address, match },
        {
          pods: this.podRule(familyOf(target.address)),
          masqueradeAll: this.masqueradeAll,
          rejectsUnmatched: this.#context.proxyName === undefined,
          clusterIPs: this.#clusterIPs,
          serviceCidrs: this.#context.serviceCidrs,
        },
      );
    const { backends, masquerades, ...decision } = decideFor(claim?.match);
    const pingMatch = this.#pings.get(target.address);
    return Promise.resolve({
      ...decision,
      pingReason: pingMatch && decideFor(pingMatch).reason,
      client,
      frontend: claim?.frontend,
      // The model's backends also carry their endpoints, which must not reach the JSON output.
      backends: backends.map(({ address, port, local, weight = DEFAULT_WEIGHT }) =>
        onCalledPort({ address, port, local, weight }, target.port),
      ),
      flowTo: (backend) => {
        const forwarding = claim?.frontend.forwarding ?? 'masquerade';
        const plain = { masquerades: masquerades(backend) };
        if (forwarding === 'masquerade') return plain;
        const isNode = this.snapshot.nodes.some((node) =>
          Object.values(firstAddressesOf(node.addresses)).includes(client.address),
        );
        if (
          decision.sourceClass !== 'outside' ||
          client.arrival !== 'uplink' ||
          isNode ||
          client.address === backend.address
        )
          return { ...plain, fallback: 'inside_client' };
        const planned = backends.find(({ address }) => address === backend.address);
        return this.#outsideFlowTo(planned ?? backend, forwarding);
      },
    });
  }

  /** Follows bpf/service/forwarding.h, and assumes that every node answers. */
  #outsideFlowTo({ address, local, endpoint }: Backend, forwarding: Forwarding): BackendFlow {
    if (local) return { masquerades: false };
    const { nodes } = this.snapshot;
    const node = nodes.find(({ name }) => name === endpoint?.nodeName);
    const peer = firstAddressesOf(node?.addresses ?? [])[familyOf(address)];
    return peer || (nodes.length === 0 && endpoint?.nodeName)
      ? { masquerades: false, tunnel: { forwarding, peer } }
      : { masquerades: true, fallback: 'unknown_node' };
  }

  exitTo({ address, local }: Backend): Promise<Exit> {
    const isHost = this.#context.nodeAddresses.includes(address);
    return Promise.resolve({ to: isHost ? 'host' : local ? 'pod' : 'network' });
  }

  notesOn({ frontend }: Decision, target: Target): string[] {
    const { snapshot, assumptions } = this;
    const notes = [...snapshot.notes];
    for (const { service, message } of this.#problems) {
      if (service === frontend?.service || message.includes(` ${target.address} `))
        notes.push(`${service}: ${message}.`);
    }
    if (snapshot.nodes.length === 0)
      notes.push("The file holds no Node, so this node's addresses and zone are unknown.");
    if (
      frontend &&
      assumptions.guessesClusterCidr &&
      assumptions.settings.detectLocalMode === 'ClusterCIDR'
    ) {
      notes.push("The Nodes' podCIDRs stand in for the agent's --cluster-cidr. Pass that flag to be sure.");
    }
    if (frontend && frontend.forwarding !== 'masquerade')
      notes.push(
        "A file does not show whether a node answers on the tunnel's port. If not, the flow is masqueraded.",
      );
    if (frontend?.lastPort !== undefined && this.#context.nodeAddresses.includes(target.address))
      notes.push("A file does not show this node's sockets, which come before a port range at its address.");
    if (!frontend && snapshot.serviceCidrs.length === 0) {
      notes.push('The file holds no ServiceCIDR. veer drops what goes to an unused address in one.');
    }
    return [
      ...notes,
      "A file shows no routes, no state of clients or backends, and none of the agent's flags.",
    ];
  }

  #claimsOf({ service, slices, context }: Records): Claimed[] {
    const name = fullNameOf(service);
    const plan = planService(service, slices, context);
    for (const address of plan.clusterIPs) this.#clusterIPs.add(address);
    for (const { message } of plan.problems) this.#problems.push({ service: name, message });
    if (plan.excess !== undefined) {
      const message = `the Service at ${plan.clusterIPs.join(' and ')} keeps its last state, which a file does not show: ${plan.excess}`;
      this.#problems.push({ service: name, message });
    }
    return plan.ports.flatMap((port) => {
      const { protocol, affinitySeconds, balancing } = port;
      const shared = {
        service: name,
        serviceId: serviceIdOf(name, port),
        protocol,
        affinitySeconds,
        ...balancing,
      };
      return port.frontends.map((planned): Claimed => {
        const { kind, address, port: number, lastPort, local } = planned;
        const { outsideRanges } = plan;
        const outside = kind === 'clusterIP' ? undefined : outsideRanges?.[port.family];
        const ping = plan.pings?.get(address);
        const frontend = {
          ...shared,
          kind,
          address,
          port: number,
          ...(lastPort !== undefined && { lastPort }),
          policy: local ? 'Local' : 'Cluster',
          forwarding: forwardingAt(planned, port.forwarding),
          outside: !outside ? 'open' : outside.length > 0 ? 'in_ranges' : 'closed',
          ping: ping?.state ?? 'off',
        } as const;
        const match = { frontend: planned, sets: port, outsideRanges };
        // A ping needs no particular backend, so any one stands for those that are ready.
        const ready = [{ address, port: number, local }];
        const sets = { cluster: ready, local: ping?.isReadyHere ? ready : [] };
        const pingMatch = ping?.state === 'answers' ? { ...match, sets } : undefined;
        return { kind, service, frontend, match, pingMatch };
      });
    });
  }

  #locate(source: string | undefined, target: Target): Client {
    const own = this.#context.nodeAddresses;
    if (source === undefined) {
      const primary = own.find((address) => familyOf(address) === familyOf(target.address));
      return { address: primary ?? target.address, arrival: 'node' };
    }
    if (own.includes(source) || isLoopback(source)) return { address: source, arrival: 'node' };
    return {
      address: source,
      arrival: nodeOfPod(source, this.snapshot) === this.nodeName ? 'pod' : 'uplink',
    };
  }

  #find(target: Target, client: Client): Claimed | undefined {
    const { settings } = this.assumptions;
    const { address } = target;
    const exact = this.#frontends.get(keyOf(target));
    if (exact && exact.kind !== 'nodePort') return exact;
    const servesNodePorts = address.startsWith('127.')
      ? client.arrival === 'node' && settings.localhostNodePorts && coversLoopback(settings.nodePortAddresses)
      : this.#context.nodeAddresses.includes(address) && this.#isNodePortAddress(address);
    const nodePort = this.#frontends.get(
      keyOf({ ...target, address: familyOf(address) === 'IPv4' ? '0.0.0.0' : '::' }),
    );
    if (servesNodePorts && nodePort) return nodePort;
    const range = this.#rangeWith(target);
    const facts = {
      isOwnAddress: this.#context.nodeAddresses.includes(address),
      isNodePort: nodePort !== undefined,
    };
    return range && !isLeftToANode(range.match!.frontend, target, client.arrival, facts) ? range : undefined;
  }

  /** The frontends are in the order of their claims, as in an address's list of ranges. */
  #rangeWith({ address, port, protocol }: Target): Claimed | undefined {
    return [...this.#frontends.values()]
      .filter(
        ({ frontend: it }) => it.lastPort !== undefined && it.address === address && it.protocol === protocol,
      )
      .slice(0, PortListSize.RANGES)
      .find(({ frontend }) => hasPort(frontend, port));
  }

  #isNodePortAddress(address: string): boolean {
    return isNodePortAddress(
      address,
      this.assumptions.settings.nodePortAddresses,
      this.#context.nodeAddresses,
    );
  }
}
