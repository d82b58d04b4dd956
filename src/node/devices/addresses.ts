// Which of the machine's addresses serve node ports, and which one SNAT uses on each device.
import type { Settings } from '../../config/settings.js';
import { cidrContains, FAMILIES, familyOf, type Family } from '../../support/address.js';
import type { DeviceContext } from './classify.js';
import type { InterfaceAddress } from '../netlink/links.js';

export type Sources = Readonly<Record<Family, string | undefined>>;

export const isLoopback = (address: string): boolean => address === '::1' || address.startsWith('127.');

/**
 * Whether --nodeport-addresses selects the address.
 * As in kube-proxy, a family that the flag omits is all selected.
 */
export function isNodePortAddress(
  address: string,
  choice: Settings['nodePortAddresses'],
  nodeAddresses: readonly string[],
): boolean {
  const family = familyOf(address);
  if (choice === 'primary') {
    // Nothing is served until the Node is known.
    return (
      nodeAddresses.length > 0 &&
      address === (nodeAddresses.find((own) => familyOf(own) === family) ?? address)
    );
  }
  const ranges = choice.filter((cidr) => familyOf(cidr.address) === family);
  return ranges.length === 0 || ranges.some((cidr) => cidrContains(cidr, address));
}

/** kube-proxy opens node ports on a local route's range only where it opens them on every address of the family. */
export function servesEveryAddress(family: Family, choice: Settings['nodePortAddresses']): boolean {
  if (choice === 'primary') return false;
  const ranges = choice.filter((cidr) => familyOf(cidr.address) === family);
  return ranges.length === 0 || ranges.some(({ prefixLength }) => prefixLength === 0);
}

const canBeSource = (entry: InterfaceAddress | undefined, family: Family): entry is InterfaceAddress =>
  entry !== undefined && entry.global && entry.usable && familyOf(entry.address) === family;

function sourceOn(ifindex: number, family: Family, context: DeviceContext): string | undefined {
  const candidates = context.devices.addressesOf(ifindex).filter((entry) => canBeSource(entry, family));
  const nodes = context.nodeAddresses.find((own) => candidates.some(({ address }) => address === own));
  return nodes ?? (candidates.find(({ secondary }) => !secondary) ?? candidates[0])?.address;
}

/** The sources for devices without an address: the Node's address, else that of a device with a gateway, else any. */
export function fallbackSources(context: DeviceContext, gatewayDevices: readonly number[]): Sources {
  const firstLocal = (addresses: Iterable<string>, family: Family): string | undefined => {
    for (const address of addresses)
      if (canBeSource(context.devices.findAddress(address), family)) return address;
    return undefined;
  };
  const choose = (family: Family): string | undefined =>
    firstLocal(context.nodeAddresses, family) ??
    gatewayDevices.map((ifindex) => sourceOn(ifindex, family, context)).find(Boolean) ??
    firstLocal(context.devices.addresses(), family);
  return { IPv4: choose('IPv4'), IPv6: choose('IPv6') };
}

/** The families in which the device has no source of its own. */
export function borrowedFamilies(ifindex: number, context: DeviceContext): Family[] {
  return FAMILIES.filter((family) => sourceOn(ifindex, family, context) === undefined);
}

export function sourcesOn(ifindex: number, context: DeviceContext, fallback: Sources): Sources {
  return {
    IPv4: sourceOn(ifindex, 'IPv4', context) ?? fallback.IPv4,
    IPv6: sourceOn(ifindex, 'IPv6', context) ?? fallback.IPv6,
  };
}
