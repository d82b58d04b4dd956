// What the firewall's rules may refer to on this node.
import { FAMILIES, familyOf, type Family } from '../../support/address.js';
import { planDevice } from '../plan.js';
import type { NetworkView } from '../view.js';
import { numberOf, only, union } from './ranges.js';
import type { NodeFacts } from './reading.js';

export function nodeFactsOf(view: NetworkView): NodeFacts {
  // IP's hooks see a bridge, and never its ports.
  const plans = [...view.devices.links.values()]
    .map((link) => planDevice(link, view))
    .filter(({ link, routed }) => link === routed);
  const sources = new Set(plans.flatMap((plan) => FAMILIES.flatMap((family) => plan.sources[family] ?? [])));
  return {
    devices: plans.map(({ link: { name, ifindex }, kind }) => ({ name, ifindex, isPod: kind === 'pod' })),
    sources: union([...sources].flatMap((address) => only(numberOf(address)))),
  };
}

/** The families that the cluster uses, as far as this node shows. */
export function familiesOf({ nodeAddresses, podCidrs, settings }: NetworkView): Family[] {
  const ranges = [...podCidrs, ...settings.clusterCidrs].map(({ address }) => address);
  const used = new Set([...nodeAddresses, ...ranges].map(familyOf));
  return FAMILIES.filter((family) => used.has(family));
}
