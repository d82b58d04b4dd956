// The copy of the node's devices and addresses, which netlink messages keep current.
import { isDeepStrictEqual } from 'node:util';
import { FAMILIES, type Family } from '../../support/address.js';
import {
  AddressMessage,
  LinkMessage,
  LOOPBACK_IFINDEX,
  NetconfMessage,
  parseNetconf,
  parseAddress,
  parseLink,
  type InterfaceAddress,
  type Link,
} from '../netlink/links.js';
import type { Message } from '../netlink/message.js';
import { FilterMessage, ifindexOfTcMessage, parseQdisc, QdiscMessage } from '../netlink/traffic-control.js';

const LINK_LOCAL_V6 = /^fe[89ab][0-9a-f]:/;

export interface Qdiscs {
  root?: string;
  ingress?: string;
}

export interface DeviceListener {
  onChange(ifindex: number): void;
  /** The machine gained or lost this address. */
  onAddress(address: string): void;
  /** The kernel may have removed the device's IPv4 routes, which it does silently. */
  onRoutesInDoubt(ifindex: number): void;
}

/** The links, addresses, qdiscs and forwarding settings of this namespace. Link-local IPv6 addresses are left out. */
export class Devices {
  readonly links = new Map<number, Link>();
  readonly #ports = new Map<number, Set<number>>();
  /** For each device, the devices that name it as their parent or peer. */
  readonly #dependents = new Map<number, Set<number>>();
  readonly #forwarding = { IPv4: new Set<number>(), IPv6: new Set<number>() };
  readonly #addresses = new Map<number, Map<string, InterfaceAddress>>();
  readonly #records = new Map<string, Set<InterfaceAddress>>();
  readonly #qdiscs = new Map<number, Qdiscs>();

  constructor(private readonly listener: DeviceListener) {}

  portsOf(master: number): Iterable<number> {
    return this.#ports.get(master) ?? [];
  }

  everyPort(master: number, test: (port: Link) => boolean): boolean {
    for (const ifindex of this.portsOf(master)) {
      const port = this.links.get(ifindex);
      if (port && !test(port)) return false;
    }
    return true;
  }

  /** The macvlans, VLANs and so on that have this parent. For a veth, also its peer if that is in this namespace. */
  dependentsOf(ifindex: number): Link[] {
    return [...(this.#dependents.get(ifindex) ?? [])].flatMap((other) => this.links.get(other) ?? []);
  }

  /**
   * The device to use in route lookups when lo does not forward: the oldest that forwards and has no master,
   * and so is in no VRF. Returns 0 if lo forwards or there is none.
   */
  forwarder(family: Family): number {
    const forwarding = this.#forwarding[family];
    if (forwarding.has(LOOPBACK_IFINDEX)) return 0;
    const candidates = [...forwarding].filter((ifindex) => {
      const link = this.links.get(ifindex);
      return link?.master === 0 && link.kind !== 'vrf';
    });
    return candidates.length > 0 ? Math.min(...candidates) : 0;
  }

  addressesOf(ifindex: number): InterfaceAddress[] {
    return [...(this.#addresses.get(ifindex)?.values() ?? [])];
  }

  /** Each local address once, although many devices may share it. */
  addresses(): Iterable<string> {
    return this.#records.keys();
  }

  /** One device's record of a local address. */
  findAddress(address: string): InterfaceAddress | undefined {
    return this.#records.get(address)?.values().next().value;
  }

  qdiscsOf(ifindex: number): Readonly<Qdiscs> {
    return this.#qdiscs.get(ifindex) ?? {};
  }

  apply({ type, body }: Message): void {
    if (type === LinkMessage.NEW || type === LinkMessage.DELETE) {
      const link = parseLink(body);
      if (link) this.setLink(link.ifindex, type === LinkMessage.NEW ? link : undefined);
    } else if (type === AddressMessage.NEW || type === AddressMessage.DELETE) {
      const address = parseAddress(body);
      if (address) this.setAddress(address, type === AddressMessage.NEW);
    } else if (type === QdiscMessage.NEW || type === QdiscMessage.DELETE) {
      const { ifindex, position, kind } = parseQdisc(body);
      if (position !== 'inner') this.setQdisc(ifindex, position, kind, type === QdiscMessage.NEW);
    } else if (type === FilterMessage.NEW || type === FilterMessage.DELETE) {
      this.listener.onChange(ifindexOfTcMessage(body));
    } else if (type === NetconfMessage.NEW || type === NetconfMessage.DELETE) {
      const netconf = parseNetconf(body);
      const forwards = type === NetconfMessage.NEW && netconf?.forwards;
      if (netconf && forwards !== undefined) this.#setForwarding(netconf.family, netconf.ifindex, forwards);
    }
  }

  setLink(ifindex: number, link: Link | undefined): void {
    const before = this.links.get(ifindex);
    if (isDeepStrictEqual(before, link)) return;
    if (before) this.#ports.get(before.master)?.delete(ifindex);
    if (before) this.#dependents.get(before.peer)?.delete(ifindex);
    if (link) {
      this.links.set(ifindex, link);
      if (link.peer && link.peerNetns === -1)
        this.#dependents.set(link.peer, (this.#dependents.get(link.peer) ?? new Set<number>()).add(ifindex));
      if (link.master)
        this.#ports.set(link.master, (this.#ports.get(link.master) ?? new Set<number>()).add(ifindex));
    } else {
      for (const address of this.addressesOf(ifindex)) this.setAddress(address, false);
      for (const table of [this.links, this.#ports, this.#dependents, this.#addresses, this.#qdiscs])
        table.delete(ifindex);
    }
    if (!link || (before?.up && !link.up)) this.listener.onRoutesInDoubt(ifindex);
    this.listener.onChange(ifindex);
    if (FAMILIES.some((family) => !this.#forwarding[family].has(LOOPBACK_IFINDEX)))
      this.listener.onChange(LOOPBACK_IFINDEX);
    // A device's role depends on its parent or peer, and the reverse.
    for (const dependent of this.dependentsOf(ifindex)) this.listener.onChange(dependent.ifindex);
    const { peer = 0, peerNetns } = link ?? before ?? {};
    if (peerNetns === -1 && this.links.has(peer)) this.listener.onChange(peer);
  }

  setAddress(entry: InterfaceAddress, present: boolean): void {
    const { ifindex, address, prefixLength } = entry;
    if (LINK_LOCAL_V6.test(address)) return;
    const key = `${address}/${prefixLength}`;
    const onDevice = this.#addresses.get(ifindex) ?? new Map<string, InterfaceAddress>();
    const before = onDevice.get(key);
    if (isDeepStrictEqual(before, present ? entry : undefined)) return;

    const wasLocal = this.#records.has(address);
    const records = this.#records.get(address) ?? new Set();
    if (before) records.delete(before);
    if (present) {
      this.#addresses.set(ifindex, onDevice.set(key, entry));
      this.#records.set(address, records.add(entry));
    } else {
      onDevice.delete(key);
      if (records.size === 0) this.#records.delete(address);
      this.listener.onRoutesInDoubt(ifindex);
    }
    if (wasLocal !== records.size > 0) this.listener.onAddress(address);
    this.listener.onChange(ifindex);
  }

  setQdisc(ifindex: number, position: keyof Qdiscs, kind: string, present: boolean): void {
    const qdiscs = this.qdiscsOf(ifindex);
    if (!this.links.has(ifindex) || present === (qdiscs[position] === kind)) return;
    this.#qdiscs.set(ifindex, { ...qdiscs, [position]: present ? kind : undefined });
    this.listener.onChange(ifindex);
  }

  #setForwarding(family: Family, ifindex: number, forwards: boolean): void {
    const forwarding = this.#forwarding[family];
    if (forwards) forwarding.add(ifindex);
    else forwarding.delete(ifindex);
    if (ifindex === LOOPBACK_IFINDEX || !forwarding.has(LOOPBACK_IFINDEX))
      this.listener.onChange(LOOPBACK_IFINDEX);
  }
}
