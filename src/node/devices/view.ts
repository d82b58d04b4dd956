// Combines the netlink mirrors of devices, routes and XDP features into one view of the node's network.
import { isDeepStrictEqual } from 'node:util';
import type { Settings } from '../../config/settings.js';
import type { NodeRecord } from '../../kube/records.js';
import { parseCidr, type Cidr } from '../../support/address.js';
import { messageOf } from '../../support/errors.js';
import type { Logger } from '../../support/log.js';
import { fallbackSources, type Sources } from './addresses.js';
import { isPair, namePattern, whyOutward } from './classify.js';
import { Devices } from './devices.js';
import { Gateways } from './gateways.js';
import { LocalRoutes } from './local-routes.js';
import type { Channel } from '../netlink/channel.js';
import {
  ADDRESS_HEADER_BYTES,
  AddressMessage,
  LINK_HEADER_BYTES,
  LinkMessage,
  NETCONF_HEADER_BYTES,
  NetconfMessage,
} from '../netlink/links.js';
import { NETLINK_GENERIC, NETLINK_ROUTE, type Message } from '../netlink/message.js';
import { Mirror } from '../netlink/mirror.js';
import { bridgePortOf } from '../netlink/neighbours.js';
import { parseRoute, ROUTE_HEADER_BYTES, RouteMessage } from '../netlink/routes.js';
import { QdiscMessage, TC_HEADER_BYTES } from '../netlink/traffic-control.js';
import { findNetdevFamily, XdpFeatures, type XdpSupport } from '../netlink/xdp-features.js';
import type { HookContext } from './hook-config.js';

const Group = {
  LINK: 1,
  TC: 4,
  IPV4_ADDRESS: 5,
  IPV4_ROUTE: 7,
  IPV6_ADDRESS: 9,
  IPV6_ROUTE: 11,
  IPV4_NETCONF: 24,
  IPV6_NETCONF: 25,
} as const;

/** What is kept of the routes. */
class Routes {
  /** The smallest MTU of any route since the routes were last dumped, including routes that have been deleted. */
  smallestMtu = 0xffff;

  constructor(
    readonly gateways: Gateways,
    readonly local: LocalRoutes,
  ) {}

  apply(message: Message): void {
    const route = parseRoute(message.body);
    if (!route) return;
    this.smallestMtu = Math.min(this.smallestMtu, route.mtu || Infinity);
    this.gateways.apply(message, route);
    this.local.apply(message);
  }
}

export interface ViewListener {
  /** The hook config of this device may have changed, or the device is gone. */
  onDevice(ifindex: number): void;
  onAddress(address: string): void;
  /** A local route for this range came or went. */
  onLocalRange?(range: string): void;
  /** Any device or address may have changed. */
  onEverything(): void;
  onOverflow(): void;
  /** There are changes for flush() to report. */
  onPending(): void;
}

/** The node's network, kept current. Routes have a socket of their own, so a flood of them delays no pod. */
export class NetworkView implements HookContext {
  nodeAddresses: readonly string[] = [];
  podCidrs: readonly Cidr[] = [];
  fallbackSources: Sources = { IPv4: undefined, IPv6: undefined };
  readonly uplinkNames: RegExp | undefined;
  readonly #devices: Mirror<Devices>;
  readonly #routes: Mirror<Routes>;
  #xdpFeatures: Mirror<XdpFeatures> | undefined;
  #gatewayPorts = new Map<number, number[]>();
  /** Bridges that face other machines, each with the ports on which the choice of its uplink depended. */
  readonly #outwardBridges = new Map<number, string>();
  readonly #touched = new Set<number>();

  constructor(
    readonly settings: Settings,
    private readonly log: Logger,
    private readonly listener: ViewListener,
  ) {
    this.uplinkNames = namePattern(settings.devices);
    this.#routes = new Mirror({
      ...this.#mirrorOptions(NETLINK_ROUTE),
      groups: [Group.IPV4_ROUTE, Group.IPV6_ROUTE],
      dumps: [[RouteMessage.GET, Buffer.alloc(ROUTE_HEADER_BYTES)]],
      create: () =>
        new Routes(
          new Gateways({ onChange: this.#touch, onUnsure: () => this.#routes.reload() }),
          new LocalRoutes((range) => listener.onLocalRange?.(range)),
        ),
    });
    this.#devices = new Mirror({
      ...this.#mirrorOptions(NETLINK_ROUTE),
      groups: [
        Group.LINK,
        Group.TC,
        Group.IPV4_ADDRESS,
        Group.IPV6_ADDRESS,
        Group.IPV4_NETCONF,
        Group.IPV6_NETCONF,
      ],
      dumps: [
        [LinkMessage.GET, Buffer.alloc(LINK_HEADER_BYTES)],
        [AddressMessage.GET, Buffer.alloc(ADDRESS_HEADER_BYTES)],
        [QdiscMessage.GET, Buffer.alloc(TC_HEADER_BYTES)],
        [NetconfMessage.GET, Buffer.alloc(NETCONF_HEADER_BYTES)],
      ],
      create: () =>
        new Devices({
          onChange: this.#touch,
          onAddress: (address) => listener.onAddress(address),
          onRoutesInDoubt: (ifindex) => {
            if (this.gatewaysOf(ifindex).length > 0 || this.localRoutes.areOn(ifindex)) this.#routes.reload();
          },
        }),
    });
  }

  get devices(): Devices {
    return this.#devices.current;
  }

  get smallestRouteMtu(): number {
    return this.#routes.current.smallestMtu;
  }

  get localRoutes(): LocalRoutes {
    return this.#routes.current.local;
  }

  async start(): Promise<void> {
    await this.#routes.start();
    await this.#devices.start();
    const family = this.settings.xdp === 'off' ? undefined : await findNetdevFamily();
    if (!family) return;
    const create = (): XdpFeatures => new XdpFeatures(this.#touch);
    this.#xdpFeatures = new Mirror({ ...this.#mirrorOptions(NETLINK_GENERIC), ...family, create });
    await this.#xdpFeatures.start();
  }

  close(): void {
    for (const mirror of [this.#devices, this.#routes, this.#xdpFeatures]) mirror?.close();
  }

  gatewaysOf(ifindex: number): (string | undefined)[] {
    return this.#routes.current.gateways.of(ifindex);
  }

  gatewayPortsOf(bridge: number): readonly number[] {
    return this.#gatewayPorts.get(bridge) ?? [];
  }

  xdpSupportOf(ifindex: number): XdpSupport | undefined {
    return this.#xdpFeatures?.current.of(ifindex);
  }

  setNode(node: Pick<NodeRecord, 'addresses' | 'podCIDRs'> | undefined): void {
    const { nodeIpOverride } = this.settings;
    const addresses = [...(nodeIpOverride ? [nodeIpOverride] : []), ...(node?.addresses ?? [])];
    const podCidrs = (node?.podCIDRs ?? []).flatMap((text) => parseCidr(text) ?? []);
    if (isDeepStrictEqual([addresses, podCidrs], [this.nodeAddresses, this.podCidrs])) return;
    [this.nodeAddresses, this.podCidrs] = [addresses, podCidrs];
    this.#touchEverything();
  }

  /** Reports to the listener every device that the changes so far may affect. */
  flush(): void {
    if (this.#touched.size === 0) return;
    const fallback = fallbackSources(this, [...this.#routes.current.gateways.devices()]);
    if (!isDeepStrictEqual(fallback, this.fallbackSources)) {
      this.fallbackSources = fallback;
      this.listener.onEverything();
    }
    // Which port leads out of a bridge depends on its other ports.
    for (const [bridge, ports] of this.#outwardBridges) {
      if (this.#decidingPorts(bridge) !== ports) this.#touched.add(bridge);
    }
    for (const ifindex of this.#touched) {
      const link = this.devices.links.get(ifindex);
      const isOutwardBridge = link?.kind === 'bridge' && whyOutward(link, this) !== undefined;
      if (isOutwardBridge) this.#outwardBridges.set(ifindex, this.#decidingPorts(ifindex));
      else this.#outwardBridges.delete(ifindex);
      this.listener.onDevice(ifindex);
      for (const port of this.devices.portsOf(ifindex)) this.listener.onDevice(port);
    }
    this.#touched.clear();
  }

  /**
   * Finds the ports by which each outward bridge reaches its gateways.
   * If it knows none now, the last result stays.
   */
  async locateGateways(channel: Channel): Promise<void> {
    const located = new Map<number, number[]>();
    for (const bridge of [...this.#outwardBridges.keys()]) {
      const ports = new Set<number>();
      for (const gateway of this.gatewaysOf(bridge)) {
        const port = gateway === undefined ? undefined : await bridgePortOf(channel, bridge, gateway);
        if (port !== undefined) ports.add(port);
      }
      const before = this.gatewayPortsOf(bridge);
      located.set(bridge, ports.size > 0 ? [...ports].sort((a, b) => a - b) : [...before]);
      if (!isDeepStrictEqual(located.get(bridge), before)) this.#touch(bridge);
    }
    this.#gatewayPorts = located;
  }

  /**
   * A key for what decides a bridge's uplink:
   * its oldest veth, the ports with a gateway, and the ports that are not veths.
   */
  #decidingPorts(bridge: number): string {
    let oldest = Infinity;
    const others: number[] = [];
    for (const ifindex of this.devices.portsOf(bridge)) {
      const port = this.devices.links.get(ifindex);
      if (port && isPair(port) && !this.gatewayPortsOf(bridge).includes(ifindex))
        oldest = Math.min(oldest, ifindex);
      else others.push(ifindex);
    }
    return [oldest, ...others].join();
  }

  readonly #touch = (ifindex: number): void => {
    this.#touched.add(ifindex);
    this.listener.onPending();
  };

  #touchEverything(): void {
    for (const ifindex of this.devices.links.keys()) this.#touch(ifindex);
    this.listener.onEverything();
  }

  #mirrorOptions(protocol: number) {
    return {
      protocol,
      onReload: () => this.#touchEverything(),
      onOverflow: () => this.listener.onOverflow(),
      onFailure: (error: unknown) => this.log.warn(`cannot read the network's state: ${messageOf(error)}`),
    };
  }
}
