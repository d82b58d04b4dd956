// Coexistence with the CNI bandwidth plugin. The plugin limits what a pod sends with an ingress qdisc, whose
// one filter redirects every packet to an ifb device. A device cannot have both that qdisc and clsact, and
// the plugin fails if clsact is there first.
import type { Devices } from '../devices/devices.js';
import type { Filter } from '../netlink/traffic-control.js';

/**
 * How long a new pod's veth is left without clsact. No event says when its CNI plugins have finished, and a
 * pod without a hook is served less well,
 * so the longer wait is only for a node on which the plugin is in use.
 */
export function cniWaitMs({ links }: Devices): number {
  for (const { kind, name } of links.values()) if (kind === 'ifb' && name.startsWith('bwp')) return 5000;
  return 2000;
}

/** A redirect to an ifb device is harmless: the filter looks at no address, and the device returns every packet. */
export function isShapingRedirect({ redirectsTo }: Filter, devices: Devices): boolean {
  return redirectsTo !== undefined && devices.links.get(redirectsTo)?.kind === 'ifb';
}

/** The plugin's filter, if these are the filters of its ingress qdisc. */
export function bandwidthFilter(filters: readonly Filter[], devices: Devices): Filter | undefined {
  const [only, another] = filters;
  return only && !another && isShapingRedirect(only, devices) ? only : undefined;
}
