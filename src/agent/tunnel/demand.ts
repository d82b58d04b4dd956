// Records which Services ask for the tunnel, and which nodes have their backends.

import type { ServicePlan } from '../../model/plan.js';
import { FAMILIES, type Family } from '../../support/address.js';
import { tunnelledServiceBytes } from '../costs.js';

/** The name of the node of an endpoint that names none. */
export const NO_NODE = '';

export interface Request {
  /** The other nodes with a backend that takes new flows. */
  readonly hosts: Readonly<Record<Family, readonly string[]>>;
  readonly families: readonly Family[];
  readonly usesMaglev: boolean;
}

function requestOf(plan: ServicePlan | undefined): Request | undefined {
  const ports = plan?.ports.filter(({ forwarding }) => forwarding !== 'masquerade');
  if (!ports?.length) return undefined;
  const hosts = { IPv4: new Set<string>(), IPv6: new Set<string>() };
  for (const { family, cluster } of ports) {
    for (const { local, endpoint } of cluster) if (!local) hosts[family].add(endpoint?.nodeName ?? NO_NODE);
  }
  return {
    hosts: { IPv4: [...hosts.IPv4], IPv6: [...hosts.IPv6] },
    families: FAMILIES.filter((family) => ports.some((port) => port.family === family)),
    usesMaglev: ports.some(({ balancing }) => balancing.algorithm === 'maglev'),
  };
}

export class Demand {
  readonly requests = new Map<string, Request>();
  /** By node, the number of Services that have a backend there. */
  readonly hosts = { IPv4: new Map<string, number>(), IPv6: new Map<string, number>() };
  /** By family, the number of Services that ask. */
  readonly families = { IPv4: 0, IPv6: 0 };
  bytes = 0;
  #maglevServices = 0;

  /** `onHost` is called when a node gets its first backend in a family, or loses its last. */
  constructor(private readonly onHost: (name: string, family: Family) => void) {}

  get usesMaglev(): boolean {
    return this.#maglevServices > 0;
  }

  /** Returns whether the Service asks for the tunnel, or did until now. */
  follow(fullName: string, plan: ServicePlan | undefined): boolean {
    const [before, after] = [this.requests.get(fullName), requestOf(plan)];
    // Adding first keeps a node that stays from seeming to go and come.
    if (after) this.#count(after, 1);
    if (before) this.#count(before, -1);
    if (after) this.requests.set(fullName, after);
    else this.requests.delete(fullName);
    return (before ?? after) !== undefined;
  }

  #count({ hosts, families, usesMaglev }: Request, step: 1 | -1): void {
    if (usesMaglev) this.#maglevServices += step;
    this.bytes += step * tunnelledServiceBytes(hosts.IPv4.length + hosts.IPv6.length);
    for (const family of families) {
      this.families[family] += step;
      const counts = this.hosts[family];
      for (const name of hosts[family]) {
        const before = counts.get(name) ?? 0;
        if (before + step === 0) counts.delete(name);
        else counts.set(name, before + step);
        if (before === 0 || before + step === 0) this.onHost(name, family);
      }
    }
  }
}
