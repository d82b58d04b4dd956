// Answers from the pinned `explain` program, the maps and the routes. It writes nothing and sends nothing.
import { askAgent } from '../../control/socket.js';
import type { Status } from '../../control/status.js';
import { ALGORITHM_NUMBERS, FRONTEND_KINDS, PROTOCOL_NUMBERS } from '../../compile/compile.js';
import { FORWARDING_NUMBERS } from '../../compile/forwarding.js';
import { PING_PROTOCOL } from '../../compile/ping.js';
import { readConfig } from '../../dataplane/config-map.js';
import { openPinned, type Dataplane } from '../../dataplane/dataplane.js';
import { readAnalysis } from '../../dataplane/firewall-map.js';
import * as layout from '../../layout/layout.generated.js';
import { Arrival, ConfigFlag, DeviceKind, FrontendFlag } from '../../layout/layout.generated.js';
import { requireOwnNamespace } from '../../dataplane/load.js';
import type { PodRule } from '../../model/decision.js';
import type { Backend } from '../../model/plan.js';
import { PeerMaps } from '../../dataplane/peer-maps.js';
import { PinDirectory } from '../../dataplane/pins.js';
import { readOtherProxy } from '../../dataplane/presence-map.js';
import { hasSocketHooks } from '../../node/hooks/sockets.js';
import { isHooked } from '../../node/hooks/present.js';
import { lackOfSlots, sourceOf } from '../state/flow-capacity.js';
import { samplePinnedTable } from '../state/flow-sources.js';
import { withChannel } from '../../node/netlink/channel.js';
import { LINK_HEADER_BYTES, LinkMessage, parseLink } from '../../node/netlink/links.js';
import { NETLINK_ROUTE } from '../../node/netlink/message.js';
import { bridgePortOf } from '../../node/netlink/neighbours.js';
import { routeTo, type ChosenRoute } from '../../node/netlink/routes.js';
import { familyOf, formatCidr, type Family } from '../../support/address.js';
import { messageOf, OperatorError } from '../../support/errors.js';
import { keyOf, nameOf } from '../state/enums.js';
import { suitsSocketHook, wayOf, type FlowWay } from '../state/firewall-ways.js';
import { describeOtherProxy } from '../state/other-proxy.js';
import { podCidrOf, serviceNamesIn, valuesIn } from '../state/pinned.js';
import { needsFlow, readChosenSet } from './backend-set.js';
import type { Target } from './query.js';
import type {
  BackendFlow,
  Client,
  Exit,
  Records,
  Decision,
  ServiceFrontend,
  DataSource,
} from './data-source.js';

/** The agent can retire a backend set between the program's run and the lookup of the set's slots. */
const ATTEMPTS = 5;
export const ARRIVALS = { node: Arrival.NODE, pod: Arrival.POD, uplink: Arrival.UPLINK } as const;
/** By enum range_scope. */
const SOURCE_LIMITS = ['loadBalancerSourceRanges', 'veer.io/source-ranges'] as const;

function regionDeviceOf({ arrival }: Client, device: layout.DeviceLink | undefined): number {
  if (arrival === 'node') return layout.RegionDevice.NODE;
  // When a client's bridge port is unknown, `device` is the bridge itself, which has no peer namespace.
  const isLonePod =
    device?.kind === DeviceKind.POD && device.peerNetns >= 0 && device.routedIfindex === device.ifindex;
  return !device || isLonePod ? layout.RegionDevice.POD : device.routedIfindex;
}

export class LiveSource implements DataSource {
  readonly name = "this node's maps";
  readonly #config: layout.Config;
  readonly #pins: PinDirectory;
  readonly #services: ReadonlyMap<bigint, string>;
  readonly #devices: ReadonlyMap<number, layout.Device>;
  readonly #deviceNames = new Map<number, string>();
  #status: Status | undefined;
  #whyNoStatus = 'No agent is running';

  private constructor(
    private readonly pinDir: string,
    private readonly dataplane: Dataplane,
  ) {
    requireOwnNamespace(pinDir, dataplane.map('config'));
    this.#config = readConfig(dataplane.map('config'));
    this.#pins = new PinDirectory(pinDir);
    this.#services = serviceNamesIn(dataplane);
    this.#devices = new Map(
      [...valuesIn(dataplane.map('devices'), layout.device)].map((each) => [each.link.ifindex, each]),
    );
  }

  static async open(pinDir: string): Promise<LiveSource> {
    const dataSource = new LiveSource(pinDir, openPinned(pinDir));
    const links = await withChannel(NETLINK_ROUTE, (channel) =>
      channel.dump(LinkMessage.GET, Buffer.alloc(LINK_HEADER_BYTES)),
    );
    for (const link of links.flatMap(({ body }) => parseLink(body) ?? []))
      dataSource.#deviceNames.set(link.ifindex, link.name);
    try {
      dataSource.#status = await askAgent<Status>(pinDir, { command: 'status' });
    } catch (error) {
      dataSource.#whyNoStatus = `The agent does not answer (${messageOf((error as Error).cause ?? error)})`;
    }
    return dataSource;
  }

  get nodeName(): string | undefined {
    return this.#status?.nodeName;
  }

  get masqueradeAll(): boolean {
    return (this.#config.flags & ConfigFlag.MASQUERADE_ALL) !== 0;
  }

  get draining(): boolean {
    return (this.#config.flags & ConfigFlag.DRAINING) !== 0;
  }

  podRule(family: Family): PodRule {
    const range = family === 'IPv4' ? this.#config.podsV4 : this.#config.podsV6;
    const cidr = podCidrOf(range);
    if (cidr) return { by: 'cidr', cidrs: [formatCidr(cidr)] };
    return { by: range.detection === layout.PodDetection.BY_DEVICE ? 'device' : 'nothing' };
  }

  nodePortAddress(family: Family): string | undefined {
    const served = [...valuesIn(this.dataplane.map('local_addresses'), layout.localAddress)]
      .flatMap(({ key, servesNodePorts }) =>
        servesNodePorts && familyOf(key.address) === family ? key.address : [],
      )
      .sort();
    // Prefer the Node's address, which the devices map holds as the loopback device's source.
    const loopback = [...this.#devices.values()].find(({ link }) => link.kind === DeviceKind.LOOPBACK);
    return (
      served.find((address) => address === loopback?.sourceV4 || address === loopback?.sourceV6) ?? served[0]
    );
  }

  serviceNames(): Iterable<string> {
    return this.#services.values();
  }

  frontends(wanted: (frontend: ServiceFrontend) => boolean): ServiceFrontend[] {
    const found = [];
    for (const stored of valuesIn(this.dataplane.map('frontends'), layout.frontend)) {
      const frontend = this.#describe(stored);
      if (frontend && wanted(frontend)) found.push(frontend);
    }
    return found;
  }

  async recordsOf(service: string): Promise<Records | undefined> {
    return this.#status && askAgent<Records>(this.pinDir, { command: 'records', service });
  }

  async decide(source: string | undefined, target: Target, sourcePort?: number): Promise<Decision> {
    const toTarget = await routeTo(target.address);
    const from =
      source ?? toTarget?.source ?? this.nodePortAddress(familyOf(target.address)) ?? target.address;
    const route = await routeTo(from);
    const isNode = source === undefined || route?.local === true;
    const device = isNode || !route ? undefined : await this.#ingressDeviceOf(from, route);
    const client: Client = {
      address: from,
      // Like the BPF programs, assume that a device missing from the devices map belongs to a new pod.
      arrival: isNode
        ? 'node'
        : route && (device?.kind ?? DeviceKind.POD) === DeviceKind.POD
          ? 'pod'
          : 'uplink',
      device: isNode || !route ? undefined : this.#deviceNames.get(device?.ifindex ?? route.ifindex),
    };
    const asked = this.#askProgram(client, target, device, sourcePort);
    // The programs also leave a ping to the kernel at a local address that the Node does not list.
    const decision: Decision =
      toTarget?.local && asked.frontend?.ping === 'answers'
        ? { ...asked, pingReason: undefined, frontend: { ...asked.frontend, ping: 'node_address' } }
        : asked;
    if (decision.atConnect || decision.outcome === 'pass') return decision;
    if (isNode && !toTarget) return { ...decision, outcome: 'drop', reason: 'no_route', backends: [] };
    if (decision.outcome !== 'translate') return decision;
    const sample = samplePinnedTable(this.pinDir, this.dataplane, 0);
    const reason = lackOfSlots(sample, sourceOf(sample, client));
    return reason ? { ...decision, outcome: 'drop', reason } : decision;
  }

  async exitTo({ address, local }: Backend, { atConnect }: Decision): Promise<Exit> {
    const route = await routeTo(address);
    if (!route) return { to: 'nowhere' };
    if (route.local) return { to: 'host' };
    const device = this.#devices.get(route.ifindex);
    const snat = familyOf(address) === 'IPv4' ? device?.sourceV4 : device?.sourceV6;
    return {
      to: local ? 'pod' : 'network',
      device: this.#deviceNames.get(route.ifindex),
      gateway: route.gateway,
      // After a socket hook, the kernel chooses the source.
      source: atConnect ? route.source : snat === '::' ? undefined : snat,
    };
  }

  notesOn({ client, frontend, outcome }: Decision, target: Target): string[] {
    const notes = [];
    if (client.arrival !== 'node' && !client.device)
      notes.push(`This node has no route back to ${client.address}.`);
    const [ifindex] = [...this.#deviceNames].find(([, name]) => name === client.device) ?? [];
    const isBridge = this.#devices.get(ifindex ?? 0)?.link.kind === DeviceKind.BRIDGE;
    if (ifindex && !isBridge && outcome !== 'pass' && !isHooked(this.#pins, ifindex)) {
      notes.push(`${client.device} has no hook, so its packets may fare otherwise. Run "veer doctor".`);
    }
    const otherProxy = readOtherProxy(this.dataplane);
    if (otherProxy) notes.push(`On this node, ${describeOtherProxy(otherProxy)}.`);
    if (!this.#status) {
      notes.push(
        `${this.#whyNoStatus}, so this is what the maps last held.`,
        'Node names, and the endpoints that are not eligible, are unknown.',
      );
    }
    const stale = Math.round(Math.max(0, ...Object.values(this.#status?.stalenessSeconds ?? {})));
    if (stale > 0) notes.push(`The agent has not heard from the API server for ${stale} s.`);
    for (const { namespace, name, message } of this.#status?.problems ?? []) {
      const service = `${namespace}/${name}`;
      if (service === frontend?.service || message.includes(` ${target.address} `))
        notes.push(`${service}: ${message}.`);
    }
    return notes;
  }

  /** Assumes that a client's packets come in by the device that the route back to the client uses. */
  async #ingressDeviceOf(address: string, route: ChosenRoute): Promise<layout.DeviceLink | undefined> {
    const routed = this.#devices.get(route.ifindex)?.link;
    if (routed?.kind !== DeviceKind.BRIDGE) return routed;
    const port = await withChannel(NETLINK_ROUTE, (channel) =>
      bridgePortOf(channel, route.ifindex, route.gateway ?? address),
    );
    const known = this.#devices.get(port ?? 0)?.link;
    if (known) return known;
    const leadsOut = [...this.#devices.values()].some(
      ({ link }) => link.routedIfindex === route.ifindex && link.kind === DeviceKind.UPLINK,
    );
    return { ...routed, kind: leadsOut ? DeviceKind.UPLINK : DeviceKind.POD };
  }

  #askProgram(
    client: Client,
    { address, port, protocol }: Target,
    device: layout.DeviceLink | undefined,
    clientPort?: number,
  ): Decision {
    const query = {
      client: client.address,
      destination: address,
      port,
      protocol: PROTOCOL_NUMBERS[protocol],
      arrival: ARRIVALS[client.arrival],
      deviceFlags: device?.flags ?? (client.arrival === 'pod' ? layout.DeviceFlag.POD_SOURCE : 0),
      byRoot: 1,
      device: regionDeviceOf(client, device),
      clientPort,
    };
    const ask = (given?: Backend, asked = query): layout.Decision => {
      const backend = given && { ...given, flags: given.local ? layout.BackendFlag.ON_NODE : 0 };
      const { data, retval } = this.dataplane
        .program('explain')
        .testRun({ data: layout.decision.encode({ query: asked, backend }) });
      if (retval !== 0) throw new Error(`the explain program failed with ${retval}`);
      return layout.decision.read(data, 0);
    };
    // Given a backend, the program applies the policy and chooses none.
    const echo = ask({ address, port: 1, local: false }, { ...query, protocol: PING_PROTOCOL, port: 0 });
    const isPinged = echo.frontend.key.protocol === PING_PROTOCOL;
    const analysis = readAnalysis(this.dataplane);
    for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
      const answer = ask();
      const [outcome, reason] = [
        nameOf(layout.Outcome, answer.outcome),
        nameOf(layout.DropReason, answer.reason),
      ];
      const matched = outcome !== 'pass' && reason !== 'undefined_port' && reason !== 'unallocated_address';
      const backends = outcome === 'translate' ? readChosenSet(this.dataplane, answer) : [];
      if (!backends) continue;
      const { backend: drawn, frontend } = answer;
      const backend = backends.find((each) => each.address === drawn.address && each.port === drawn.port);
      const isHashed = frontend.algorithm === layout.Algorithm.MAGLEV && clientPort !== undefined;
      const by = answer.sticky ? 'affinity' : isHashed ? 'maglev' : undefined;
      const hasSocketHook =
        client.arrival === 'node' &&
        protocol === 'TCP' &&
        outcome === 'translate' &&
        !needsFlow(frontend) &&
        hasSocketHooks(this.#pins);
      const wayIn = (each: layout.Decision): FlowWay => {
        const atConnect = hasSocketHook && suitsSocketHook(each);
        const way = atConnect ? ({ by: 'socket', reason: undefined } as const) : wayOf(each, analysis);
        // --fast-forward skips the firewall, so a forwarded flow never needs conntrack and is never closed.
        const skips = this.#config.flags & ConfigFlag.FAST_FORWARD && client.arrival !== 'node';
        return skips && way.by !== 'netfilter' ? { by: 'tc', reason: undefined } : way;
      };
      const way = wayIn(answer);
      return {
        client,
        outcome,
        reason,
        barredBy: reason === 'source_range' ? SOURCE_LIMITS[answer.barredBy] : undefined,
        pingReason: isPinged ? nameOf(layout.DropReason, echo.reason) : undefined,
        frontend: matched ? this.#describe(frontend) : undefined,
        sourceClass: nameOf(layout.SourceClass, answer.sourceClass),
        usesLocalSet: answer.usesLocalSet !== 0,
        backends,
        chosen: backend && by && { backend, by },
        atConnect: way.by === 'socket',
        way: matched ? way : undefined,
        flowTo: (given) => {
          const forBackend = ask(given);
          if (forBackend.outcome !== answer.outcome)
            throw new OperatorError('the Service changed while veer was explaining it', 'try again');
          return {
            masquerades: forBackend.masquerades !== 0,
            way: wayIn(forBackend),
            ...this.#tunnelIn(forBackend, given),
          };
        },
      };
    }
    throw new OperatorError(
      'the backend set keeps changing, or has a hole',
      'try again, then run "veer doctor"',
    );
  }

  #tunnelIn(answer: layout.Decision, { address, local }: Backend): Pick<BackendFlow, 'tunnel' | 'fallback'> {
    const fallback = nameOf(layout.Fallback, answer.fallback);
    if (fallback !== 'none') return { fallback };
    const forwarding = keyOf(FORWARDING_NUMBERS, answer.forwarding)!;
    if (local || forwarding === 'masquerade') return {};
    return {
      tunnel: { forwarding, peer: new PeerMaps(this.dataplane).addressOf(answer.node, familyOf(address)) },
    };
  }

  /** Undefined for a marker entry, which only records that an address is a cluster IP, or answers pings. */
  #describe(frontend: layout.Frontend): ServiceFrontend | undefined {
    const { key, serviceId, kind, flags, affinitySeconds, slowStartSeconds } = frontend;
    if (serviceId === 0n || key.protocol === PING_PROTOCOL) return undefined;
    return {
      service: this.#services.get(serviceId) ?? 'an unnamed Service',
      serviceId,
      kind: keyOf(FRONTEND_KINDS, kind)!,
      address: key.address,
      port: key.port,
      ...(key.lastPort > 0 && { lastPort: key.lastPort }),
      protocol: keyOf(PROTOCOL_NUMBERS, key.protocol)!,
      policy: flags & FrontendFlag.LOCAL_POLICY ? 'Local' : 'Cluster',
      forwarding: keyOf(FORWARDING_NUMBERS, frontend.forwarding)!,
      affinitySeconds,
      outside: nameOf(layout.Outside, frontend.outside),
      ping: nameOf(layout.Ping, frontend.ping),
      algorithm: keyOf(ALGORITHM_NUMBERS, frontend.algorithm)!,
      sideline: (flags & FrontendFlag.SIDELINE) !== 0,
      slowStartSeconds,
      weights: (flags & FrontendFlag.WEIGHTS) !== 0,
      drainDeadlineSeconds: frontend.drainDeadlineSeconds,
    };
  }
}
