// What one Service may ask for. A small object can describe a huge plan, because ports multiply both
// addresses and endpoints. So the products are counted first, and a Service past a limit is never planned.

import type { ServiceRecord } from '../kube/records.js';

/**
 * A Service at any one of these limits can be changed within a heap of 100 MB. The limits also bound how long
 * other Services wait while that Service is compiled.
 */
const SERVICE_LIMITS = {
  frontends: 32_768,
  /** Enough for the largest backend set in both families. */
  backends: 131_072,
  sourceRanges: 16_384,
} as const;

/**
 * The limit that a Service is past, if any. `backends` is the number of endpoints summed over its ports and
 * families. Invalid values are counted too, because validating them also takes time.
 */
export function excessOf(
  service: ServiceRecord,
  families: number,
  backends: number,
  portRanges: number,
): string | undefined {
  const { ports, externalIPs, ingress, sourceRanges } = service;
  const addresses = families + externalIPs.length + ingress.filter(({ mode }) => mode === 'VIP').length;
  const nodePorts = ports.filter(({ nodePort }) => nodePort !== 0).length;
  const frontends = (ports.length + portRanges) * addresses + nodePorts * families;
  const limit = (what: keyof typeof SERVICE_LIMITS) =>
    `and the limit for a Service is ${SERVICE_LIMITS[what]}`;

  if (frontends > SERVICE_LIMITS.frontends) {
    const ranges = portRanges > 0 ? `, its port ranges (${portRanges})` : '';
    const factors = `spec.ports (${ports.length})${ranges} and its cluster, external and load-balancer IPs (${addresses})`;
    return `${factors} make ${frontends} frontends, ${limit('frontends')}`;
  }
  if (backends > SERVICE_LIMITS.backends) {
    const factors = `spec.ports (${ports.length}) and the endpoints of its EndpointSlices`;
    return `${factors} make ${backends} backends, ${limit('backends')}`;
  }
  return sourceRanges.length > SERVICE_LIMITS.sourceRanges
    ? `spec.loadBalancerSourceRanges has ${sourceRanges.length} entries, ${limit('sourceRanges')}`
    : undefined;
}
