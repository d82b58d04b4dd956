import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import { canonicalAddress, familyOf } from '../support/address.js';
import { backendSetsOf, candidatesOf, isPort } from './backends.js';
import { balancingOf, forPort } from './balancing.js';
import { frontendsOf, outerAddressesOf, type Report } from './frontends.js';
import type { PlanContext, PortPlan, Problem, ServicePlan } from './plan.js';
import { weighed } from './weights.js';

const NONE: readonly never[] = [];
const EMPTY_PLAN: ServicePlan = { clusterIPs: NONE, ports: NONE, healthCheck: undefined, problems: NONE };

/** Why a Service is not veer's to proxy, or undefined when it is. */
export function reasonToIgnore(service: ServiceRecord, proxyName: string | undefined): string | undefined {
  if (service.type === 'ExternalName') return 'it is an ExternalName Service';
  if (service.clusterIPs.length === 0) return 'it has no cluster IP';
  if (service.labelledHeadless) return 'it is labelled as headless';
  if (service.proxyName === (proxyName || undefined)) return undefined;
  return service.proxyName === undefined
    ? `it is not labelled for the proxy ${JSON.stringify(proxyName)}`
    : `it is labelled for the proxy ${JSON.stringify(service.proxyName)}`;
}

/** The first cluster IP of each family. */
function clusterIPsOf(service: ServiceRecord, report: Report): string[] {
  const addresses: string[] = [];
  for (const text of service.clusterIPs) {
    const address = canonicalAddress(text);
    if (address === undefined) {
      report('InvalidAddress', `cluster IP ${JSON.stringify(text)} is ignored: it is not an address`);
    } else if (!addresses.some((other) => familyOf(other) === familyOf(address))) addresses.push(address);
  }
  return addresses.slice();
}

/** Everything that one Service asks of this node. `slices` are that Service's, in any order. */
export function planService(
  service: ServiceRecord,
  slices: readonly SliceRecord[],
  context: PlanContext,
): ServicePlan {
  if (reasonToIgnore(service, context.proxyName) !== undefined) return EMPTY_PLAN;
  let problems: Map<string, Problem> | undefined;
  const report: Report = (reason, message) => (problems ??= new Map()).set(message, { reason, message });
  const checked =
    service.type === 'LoadBalancer' && service.externalLocal && isPort(service.healthCheckNodePort);
  let localEndpoints = 0;

  const asked = balancingOf(service, context.balancing, report);
  const sources = weighed(slices, asked, report);
  const ports: PortPlan[] = [];
  const clusterIPs = clusterIPsOf(service, report);
  for (const clusterIP of clusterIPs) {
    const family = familyOf(clusterIP);
    const outer = outerAddressesOf(service, family, context, report);
    const readyHere = checked ? new Set<string>() : undefined;
    for (const port of service.ports) {
      if (!isPort(port.port)) {
        report('InvalidPort', `port ${port.port} is ignored: it is out of range`);
        continue;
      }
      const { name, protocol } = port;
      const candidates = candidatesOf({ name, protocol, family }, sources, context.nodeName);
      const { cluster, local, serving, listed } = backendSetsOf(candidates, context);
      const frontends = frontendsOf(service, port, clusterIP, outer, context, report);
      const { affinitySeconds } = service;
      const balancing = forPort(asked, protocol, Math.max(cluster.length, local.length), report);
      ports.push({
        name,
        protocol,
        family,
        frontends,
        affinitySeconds,
        balancing,
        cluster,
        local,
        serving,
        listed,
      });
      if (!readyHere) continue;
      for (const each of candidates) if (each.local && each.endpoint.ready) readyHere.add(each.address);
    }
    // A dual-stack pod has an address in each family, and is one endpoint.
    localEndpoints = Math.max(localEndpoints, readyHere?.size ?? 0);
  }
  return {
    clusterIPs,
    ports: ports.slice(),
    healthCheck: checked ? { port: service.healthCheckNodePort, localEndpoints } : undefined,
    problems: problems ? [...problems.values()] : NONE,
  };
}
