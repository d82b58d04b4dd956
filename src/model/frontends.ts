// Which addresses a Service may answer on, and from which sources.

import type { ServicePort, ServiceRecord } from '../kube/records.js';
import {
  canonicalAddress,
  containing,
  familyOf,
  formatCidr,
  formatHostPort,
  parseCidr,
  type Cidr,
  type Family,
} from '../support/address.js';
import type { Frontend, FrontendKind, PlanContext } from './plan.js';
import { quoted, type Report } from './problems.js';
import { isPort } from './targets.js';

const UNSPECIFIED: Record<Family, string> = { IPv4: '0.0.0.0', IPv6: '::' };
const ANY_SOURCE: readonly Cidr[] = [];

const RESERVED = Object.entries({
  unspecified: ['0.0.0.0/8', '::/128'],
  loopback: ['127.0.0.0/8', '::1/128'],
  'link-local': ['169.254.0.0/16', 'fe80::/10'],
  multicast: ['224.0.0.0/4', 'ff00::/8'],
  broadcast: ['255.255.255.255/32'],
}).flatMap(([name, ranges]) => ranges.map((range) => ({ name, range: parseCidr(range)! })));

/** An external or load-balancer IP. */
export interface ExternalAddress {
  readonly kind: FrontendKind;
  readonly address: string;
  readonly sourceRanges: readonly Cidr[];
}

const nameOf = (kind: FrontendKind) => (kind === 'loadBalancer' ? 'load-balancer IP' : 'external IP');

function whyForbidden(address: string, context: PlanContext): string | undefined {
  const holds = containing(address);
  const reserved = RESERVED.find(({ range }) => holds(range));
  if (reserved) return `it is ${reserved.name}`;
  const serviceCidr = context.serviceCidrs.find(holds);
  if (serviceCidr) return `it lies in the cluster IP range ${formatCidr(serviceCidr)}`;
  return context.allowedExternalIPs?.some(holds) === false
    ? 'it is outside --allowed-external-ips'
    : undefined;
}

function sourceRangesOf(
  service: ServiceRecord,
  family: Family,
  balancerIPs: readonly string[],
  context: PlanContext,
  report: Report,
): readonly Cidr[] {
  const ranges = new Map<string, Cidr>();
  const add = (range: Cidr) => ranges.set(formatCidr(range), range);
  for (const text of service.sourceRanges) {
    const range = parseCidr(text);
    if (!range) report('InvalidSourceRange', `source range ${quoted(text)} is ignored: it is not a CIDR`);
    else if (familyOf(range.address) === family) add(range);
  }
  const given = [...ranges.values()];
  if (given.length === 0 || given.some((range) => range.prefixLength === 0)) return ANY_SOURCE;

  // Where the load balancer's IP is a local address, the node's own connections to that IP also have it as
  // their source. So if the ranges allow the node, they must allow the load balancer's IPs too.
  const primary = context.nodeAddresses.find((address) => familyOf(address) === family);
  if (primary !== undefined && given.some(containing(primary))) {
    for (const address of balancerIPs) add({ address, prefixLength: family === 'IPv4' ? 32 : 128 });
  }
  return [...ranges.values()];
}

/**
 * Load-balancer IPs come first, so that listing one as an external IP too does not lift its source ranges.
 */
export function externalAddressesOf(
  service: ServiceRecord,
  family: Family,
  context: PlanContext,
  report: Report,
): ExternalAddress[] {
  if (service.ingress.length === 0 && service.externalIPs.length === 0) return [];
  const seen = new Set<string>();
  const accept = (kind: FrontendKind, text: string): string[] => {
    const address = canonicalAddress(text);
    if (address === undefined) {
      report('InvalidAddress', `${nameOf(kind)} ${quoted(text)} is ignored: it is not an address`);
      return [];
    }
    if (familyOf(address) !== family || seen.has(address)) return [];
    seen.add(address);
    const reason = whyForbidden(address, context);
    if (reason === undefined) return [address];
    report('ForbiddenAddress', `${nameOf(kind)} ${address} is ignored: ${reason}`);
    return [];
  };

  const balancerIPs = service.ingress.flatMap(({ ip, mode }) =>
    mode === 'VIP' ? accept('loadBalancer', ip) : [],
  );
  const externalIPs = service.externalIPs.flatMap((ip) => accept('externalIP', ip));
  const sourceRanges = sourceRangesOf(service, family, balancerIPs, context, report);
  return [
    ...balancerIPs.map((address) => ({ kind: 'loadBalancer', address, sourceRanges }) as const),
    ...externalIPs.map((address) => ({ kind: 'externalIP', address, sourceRanges: ANY_SOURCE }) as const),
  ];
}

export function frontendsOf(
  service: ServiceRecord,
  { protocol, port, nodePort }: ServicePort,
  clusterIP: string,
  external: readonly ExternalAddress[],
  context: PlanContext,
  report: Report,
): Frontend[] {
  const frontends: Frontend[] = [
    { kind: 'clusterIP', address: clusterIP, port, local: service.internalLocal, sourceRanges: ANY_SOURCE },
  ];
  const local = service.externalLocal;
  for (const { kind, address, sourceRanges } of external) {
    if (
      protocol === 'TCP' &&
      context.apiServers.some((api) => api.address === address && api.port === port)
    ) {
      const where = formatHostPort(address, port);
      report('ForbiddenAddress', `${nameOf(kind)} ${where} is ignored: it is the API server's address`);
    } else if (address !== clusterIP) frontends.push({ kind, address, port, local, sourceRanges });
  }
  if (isPort(nodePort)) {
    const address = UNSPECIFIED[familyOf(clusterIP)];
    frontends.push({ kind: 'nodePort', address, port: nodePort, local, sourceRanges: ANY_SOURCE });
  } else if (nodePort !== 0) report('InvalidPort', `node port ${nodePort} is ignored: it is out of range`);
  return frontends.length === 1 ? frontends : frontends.slice();
}
