// Which of the Nodes' addresses Services use for port ranges or for answers to pings. Both are left to the node
// that has the address.

import type { NodeRecord, ServiceRecord } from '../kube/records.js';
import { canonicalAddress } from '../support/address.js';
import { asksForPing } from './ping.js';
import { rangePortsOf } from './port-ranges.js';

const NONE: readonly never[] = [];

/** The Service's external and load-balancer IPs, if it matters whether they are a Node's. */
export function addressesToCheck(service: ServiceRecord, answerPing: boolean): readonly string[] {
  if (rangePortsOf(service).length === 0 && !asksForPing(service, answerPing)) return NONE;
  const balancerIPs = service.ingress.flatMap(({ ip, mode }) => (mode === 'VIP' ? ip : []));
  return [...service.externalIPs, ...balancerIPs].flatMap((text) => canonicalAddress(text) ?? []);
}

/** For `PlanContext`. It leaves the other Nodes out, so that their coming and going plans no Service again. */
export function nodeAddressesInUse(
  services: Iterable<ServiceRecord>,
  nodes: Iterable<NodeRecord>,
  answerPing: boolean,
): string[] {
  const inUse = new Set<string>();
  for (const service of services)
    for (const address of addressesToCheck(service, answerPing)) inUse.add(address);
  const addresses = [...nodes].flatMap((node) =>
    node.addresses.flatMap((text) => canonicalAddress(text) ?? []),
  );
  return [...new Set(addresses.filter((address) => inUse.has(address)))].sort();
}
