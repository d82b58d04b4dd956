// Links and their addresses, as rtnetlink reports them.
import { readAddress, type Family } from '../../support/address.js';
import { attributesOf, textOf } from './message.js';

export const LinkMessage = { NEW: 16, DELETE: 17, GET: 18 } as const;
export const AddressMessage = { NEW: 20, DELETE: 21, GET: 22 } as const;
export const NetconfMessage = { NEW: 80, DELETE: 81, GET: 82 } as const;
export const NETCONF_HEADER_BYTES = 4;
export const LOOPBACK_IFINDEX = 1;
export const LINK_HEADER_BYTES = 16;
export const ADDRESS_HEADER_BYTES = 8;
export const AddressFamily = { UNSPECIFIED: 0, INET: 2, BRIDGE: 7, INET6: 10 } as const;

const IFLA = { ADDRESS: 1, NAME: 3, MTU: 4, LINK: 5, MASTER: 10, LINKINFO: 18, LINK_NETNSID: 37 } as const;
const IFLA_INFO = { KIND: 1, DATA: 2 } as const;
const IFLA_VLAN_ID = 1;
const NETCONFA = { IFINDEX: 1, FORWARDING: 2 } as const;
const IFF_UP = 1;
const IFA = { ADDRESS: 1, LOCAL: 2 } as const;
const IFA_F = { SECONDARY: 1, DAD_FAILED: 8, DEPRECATED: 0x20, TENTATIVE: 0x40 } as const;

export interface Link {
  readonly ifindex: number;
  readonly name: string;
  /** As in `ip link add type KIND`. Empty for hardware and lo. */
  readonly kind: string;
  /** An ARPHRD_ number. */
  readonly hardwareType: number;
  readonly up: boolean;
  readonly mtu: number;
  /** In hex. */
  readonly mac: string;
  /** The ifindex of the bridge, bond or VRF that the device belongs to, or 0. */
  readonly master: number;
  /** A veth's peer or the device under a VLAN, or 0. */
  readonly peer: number;
  /** The id of the peer's network namespace, or -1 if the peer is in this namespace. */
  readonly peerNetns: number;
  /** Only for a VLAN device. */
  readonly vlanId?: number;
}

export interface InterfaceAddress {
  readonly ifindex: number;
  readonly address: string;
  readonly prefixLength: number;
  readonly global: boolean;
  /** Neither tentative nor deprecated. */
  readonly usable: boolean;
  /** An IPv4 address after the first of its subnet, or a temporary IPv6 one. */
  readonly secondary: boolean;
}

/** Undefined for a bridge's report on one of its ports, which has the same message type. */
export function parseLink(body: Buffer): Link | undefined {
  if (body[0] !== AddressFamily.UNSPECIFIED) return undefined;
  const attributes = attributesOf(body, LINK_HEADER_BYTES);
  // Wireless events come as link messages too, with little more than the name.
  const mtu = attributes.get(IFLA.MTU)?.readUInt32LE();
  if (mtu === undefined) return undefined;
  const info = attributesOf(attributes.get(IFLA.LINKINFO));
  const kind = textOf(info.get(IFLA_INFO.KIND)) ?? '';
  return {
    ifindex: body.readInt32LE(4),
    name: textOf(attributes.get(IFLA.NAME)) ?? '',
    kind,
    hardwareType: body.readUInt16LE(2),
    up: (body.readUInt32LE(8) & IFF_UP) !== 0,
    mtu,
    mac: attributes.get(IFLA.ADDRESS)?.toString('hex') ?? '',
    master: attributes.get(IFLA.MASTER)?.readUInt32LE() ?? 0,
    peer: attributes.get(IFLA.LINK)?.readUInt32LE() ?? 0,
    peerNetns: attributes.get(IFLA.LINK_NETNSID)?.readInt32LE() ?? -1,
    ...(kind === 'vlan' && {
      vlanId: attributesOf(info.get(IFLA_INFO.DATA)).get(IFLA_VLAN_ID)?.readUInt16LE(),
    }),
  };
}

export function parseAddress(body: Buffer): InterfaceAddress | undefined {
  if (body[0] !== AddressFamily.INET && body[0] !== AddressFamily.INET6) return undefined;
  const attributes = attributesOf(body, ADDRESS_HEADER_BYTES);
  // On a point-to-point device IFA_ADDRESS is the far end.
  const bytes = attributes.get(IFA.LOCAL) ?? attributes.get(IFA.ADDRESS);
  if (!bytes) return undefined;
  const flags = body.readUInt8(2);
  return {
    ifindex: body.readUInt32LE(4),
    address: addressText(bytes),
    prefixLength: body.readUInt8(1),
    global: body.readUInt8(3) === 0,
    usable: (flags & (IFA_F.DAD_FAILED | IFA_F.DEPRECATED | IFA_F.TENTATIVE)) === 0,
    secondary: (flags & IFA_F.SECONDARY) !== 0,
  };
}

export interface Netconf {
  readonly family: Family;
  readonly ifindex: number;
  /** Undefined in a message about another setting. */
  readonly forwards: boolean | undefined;
}

export function parseNetconf(body: Buffer): Netconf | undefined {
  if (body[0] !== AddressFamily.INET && body[0] !== AddressFamily.INET6) return undefined;
  const attributes = attributesOf(body, NETCONF_HEADER_BYTES);
  const ifindex = attributes.get(NETCONFA.IFINDEX)?.readInt32LE() ?? 0;
  const forwarding = attributes.get(NETCONFA.FORWARDING)?.readInt32LE();
  // Negative numbers stand for "all" and "default".
  if (ifindex <= 0) return undefined;
  const family = body[0] === AddressFamily.INET ? 'IPv4' : 'IPv6';
  return { family, ifindex, forwards: forwarding === undefined ? undefined : forwarding !== 0 };
}

export function addressText(bytes: Buffer): string {
  return bytes.length === 4 ? bytes.join('.') : readAddress(bytes, 0);
}
