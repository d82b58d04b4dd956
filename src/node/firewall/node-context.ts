// The node's devices and addresses, in the form that the firewall analysis needs.
import { FAMILIES, familyOf, parseCidr, type Family } from '../../support/address.js';
import { hookConfigOf } from '../devices/hook-config.js';
import type { NetworkView } from '../devices/view.js';
import type { NamedDevice } from './matching.js';
import { rangeOf, rangesOfAddresses, subtract, union, type Ranges } from './ranges.js';

export interface NodeContext {
  readonly devices: readonly NamedDevice[];
  /** The source addresses that masqueraded flows get on the devices. */
  readonly sources: Ranges;
  /** Every source address that a socket of the node may use to call a Service. */
  readonly addresses: Ranges;
}

/** These addresses never leave the node or their link, and each new pod's veth adds one. */
const UNROUTABLE = union(['127.0.0.0/8', '::1/128', 'fe80::/10'].map((text) => rangeOf(parseCidr(text)!)));

export function nodeContextOf(view: NetworkView): NodeContext {
  // IP's hooks see a bridge, and never its ports.
  const configs = [...view.devices.links.values()]
    .map((link) => hookConfigOf(link, view))
    .filter(({ link, routed }) => link === routed);
  const sources = new Set(
    configs.flatMap((config) => FAMILIES.flatMap((family) => config.sources[family] ?? [])),
  );
  const routed = [...view.localRoutes.ranges()].map((text) => rangeOf(parseCidr(text)!));
  return {
    devices: configs.map(({ link: { name, ifindex }, kind }) => ({ name, ifindex, isPod: kind === 'pod' })),
    sources: rangesOfAddresses(sources),
    addresses: subtract(union([...rangesOfAddresses(view.devices.addresses()), ...routed]), UNROUTABLE),
  };
}

/** The families that the cluster uses, as far as this node shows. */
export function familiesOf({ nodeAddresses, podCidrs, settings }: NetworkView): Family[] {
  const ranges = [...podCidrs, ...settings.clusterCidrs].map(({ address }) => address);
  const used = new Set([...nodeAddresses, ...ranges].map(familyOf));
  return FAMILIES.filter((family) => used.has(family));
}
