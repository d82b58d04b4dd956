// Decides what kind each device is, such as an uplink or a pod's veth.
// These are pure functions of what netlink reports.
import { cidrContains, familyOf, type Cidr } from '../../support/address.js';
import type { Devices } from './devices.js';
import type { Link } from '../netlink/links.js';

/** Routes may lead over a `stacked` device, but its parent's hooks serve it. */
export type DeviceKind = 'uplink' | 'pod' | 'loopback' | 'bridge' | 'stacked' | 'ignored';

export interface Role {
  readonly kind: DeviceKind;
  /** The reason, as shown to the operator. */
  readonly why: string;
}

/** What is known of the node when a device is classified. */
export interface DeviceContext {
  readonly devices: Devices;
  /** The Node's addresses, the primary one of each family first. */
  readonly nodeAddresses: readonly string[];
  readonly podCidrs: readonly Cidr[];
  /** --devices, if it is given. */
  readonly uplinkNames: RegExp | undefined;
  /** The gateways of the device's routes. Undefined stands for a default route without a gateway. */
  gatewaysOf(ifindex: number): readonly (string | undefined)[];
  /** The ports on which a bridge was last seen to reach its gateways. */
  gatewayPortsOf(bridge: number): readonly number[];
}

export const ETHERNET = 1;
const LOOPBACK = 772;
/** ARPHRD_ PPP, RAWIP, TUNNEL, TUNNEL6, SIT, IPGRE, IP6GRE and NONE: tc sees their packets from the IP header on. */
const HEADERLESS = new Set([512, 519, 768, 769, 776, 778, 823, 0xfffe]);
const NOT_ENTRY_POINTS = new Set(['dummy', 'ifb', 'vrf', 'openvswitch']);
const GUEST_DEVICES = new Set(['macvtap', 'ipvtap']);
const STACKED = new Set(['macvlan', 'ipvlan', 'vlan']);
/** Any other master, such as a bond, receives its ports' packets again, so only the master is hooked. */
const TRANSPARENT_MASTERS = new Set(['bridge', 'vrf', 'openvswitch']);

export const isPair = (link: Link): boolean => link.kind === 'veth' || link.kind === 'netkit';
export const headerLengthOf = (link: Link): number => (HEADERLESS.has(link.hardwareType) ? 0 : 14);

/** Names in which * matches any text. */
export function namePattern(names: readonly string[]): RegExp | undefined {
  const escaped = names.map((name) => name.replace(/[^\w*]/g, '\\$&').replace(/\*+/g, '.*'));
  return names.length > 0 ? new RegExp(`^(?:${escaped.join('|')})$`) : undefined;
}

/** The device that holds this one's addresses and routes: its bridge, or itself. */
export function routedLinkOf(link: Link, devices: Devices): Link {
  const master = devices.links.get(link.master);
  return master?.kind === 'bridge' ? master : link;
}

/** The device under a macvlan, ipvlan or VLAN, if it is in this namespace. */
function parentOf(link: Link, devices: Devices): Link | undefined {
  return STACKED.has(link.kind) && link.peerNetns === -1 ? devices.links.get(link.peer) : undefined;
}

/** Whether a hook on the parent can tell this device's frames from the parent's, by a MAC address or a VLAN id. */
function hasOwnFrames(link: Link, parent: Link): boolean {
  return link.kind === 'vlan' ? link.vlanId !== 0 : link.kind === 'macvlan' && link.mac !== parent.mac;
}

export function hasHookedMacvlans(link: Link, context: DeviceContext): boolean {
  return context.devices
    .dependentsOf(link.ifindex)
    .some((other) => other.kind === 'macvlan' && classify(other, context).kind === 'uplink');
}

export function classify(link: Link, context: DeviceContext): Role {
  if (link.hardwareType === LOOPBACK) return { kind: 'loopback', why: 'the loopback device' };
  if (link.kind === 'bridge') return { kind: 'bridge', why: 'a bridge, hooked on its ports' };
  const unfit = whyUnfit(link, context.devices);
  if (unfit) return { kind: 'ignored', why: unfit };

  const parent = parentOf(link, context.devices);
  if (parent && !hasOwnFrames(link, parent)) return { kind: 'stacked', why: `hooked on ${parent.name}` };

  const detected = detect(link, context);
  const { uplinkNames } = context;
  if (!uplinkNames) return detected;
  const namedByBridge =
    detected.kind === 'uplink' && uplinkNames.test(routedLinkOf(link, context.devices).name);
  const namedByParent = link.kind === 'macvlan' && parent !== undefined && uplinkNames.test(parent.name);
  if (namedByBridge || namedByParent || uplinkNames.test(link.name))
    return { kind: 'uplink', why: 'named by --devices' };
  return detected.kind === 'uplink' ? { kind: 'ignored', why: 'not named by --devices' } : detected;
}

function whyUnfit(link: Link, devices: Devices): string | undefined {
  const master = devices.links.get(link.master);
  if (master && !TRANSPARENT_MASTERS.has(master.kind)) return `part of ${master.name}`;
  if (NOT_ENTRY_POINTS.has(link.kind)) return `no packet enters the node by a device of type ${link.kind}`;
  if (GUEST_DEVICES.has(link.kind) && link.peerNetns === -1) return "its packets are a guest's";
  if (link.hardwareType !== ETHERNET && !HEADERLESS.has(link.hardwareType))
    return 'neither Ethernet nor plain IP';
  return undefined;
}

function detect(link: Link, context: DeviceContext): Role {
  if (!isPair(link)) return { kind: 'uplink', why: link.kind ? `a device of type ${link.kind}` : 'a NIC' };
  const routed = routedLinkOf(link, context.devices);
  const outward = whyOutward(routed, context);
  if (outward && routed === link) return { kind: 'uplink', why: outward };
  if (outward && leadsOutOf(routed, link, context))
    return { kind: 'uplink', why: `the way out of ${routed.name}` };
  const upper = context.devices.dependentsOf(link.ifindex).find(({ kind }) => STACKED.has(kind));
  if (upper) return { kind: 'uplink', why: `the parent of ${upper.name}` };
  if (hasLocalPeer(link, context.devices))
    return { kind: 'ignored', why: 'both of its ends are on this node' };
  return { kind: 'pod', why: 'a veth with no gateway, subnet or Node address' };
}

function hasLocalPeer(link: Link, devices: Devices): boolean {
  return link.peerNetns === -1 && devices.links.get(link.peer)?.peer === link.ifindex;
}

/** Why the device faces other machines, if it does. A pod that routes for others does not count. */
export function whyOutward(link: Link, context: DeviceContext): string | undefined {
  const isPodAddress = (address: string): boolean =>
    context.podCidrs.some((cidr) => cidrContains(cidr, address));
  const addresses = context.devices.addressesOf(link.ifindex);
  if (addresses.some(({ address }) => context.nodeAddresses.includes(address)))
    return "it has the Node's address";
  if (context.gatewaysOf(link.ifindex).some((gateway) => gateway === undefined || !isPodAddress(gateway))) {
    return 'it has a route to a gateway';
  }
  // A subnet says nothing about a bridge, since a bridge for pods has one too.
  const hasSubnet = addresses.some(
    ({ address, prefixLength, global }) =>
      global && prefixLength < (familyOf(address) === 'IPv4' ? 32 : 128) && !isPodAddress(address),
  );
  return hasSubnet && link.kind !== 'bridge' ? 'it has an address in a subnet' : undefined;
}

/**
 * Whether the port is the bridge's uplink. Until the bridge has seen a gateway, the oldest port is the
 * likeliest, because pods are created after the node.
 */
function leadsOutOf(bridge: Link, port: Link, context: DeviceContext): boolean {
  const { links } = context.devices;
  const known = context
    .gatewayPortsOf(bridge.ifindex)
    .filter((seen) => links.get(seen)?.master === bridge.ifindex);
  if (known.length > 0) return known.includes(port.ifindex);
  return context.devices.everyPort(bridge.ifindex, (other) => isPair(other) && other.ifindex >= port.ifindex);
}
