// Plans one Service: its frontends, backend sets and health check on this node.

import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import { canonicalAddress, familyOf } from '../support/address.js';
import { reportUnknownAnnotations } from './annotations.js';
import { backendSetsOf, candidateOf, candidatesOf } from './backends.js';
import { balancingOf, forPort } from './balancing.js';
import { frontendsOf, externalAddressesOf } from './frontends.js';
import { forwardingForPort, forwardingOf } from './forwarding.js';
import { excessOf } from './limits.js';
import { pingsOf } from './ping.js';
import type { PlanContext, PortPlan, ServicePlan } from './plan.js';
import {
  countRanges,
  rangePortsOf,
  withRanges,
  withSharedAffinity,
  type PlannedPort,
} from './port-ranges.js';
import { addProblem, quoted, type Problem, type Report } from './problems.js';
import { outsideRangesOf } from './source-ranges.js';
import { isPort, targetsOf, type Target } from './targets.js';
import { withWeights } from './weights.js';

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
      report('InvalidAddress', `cluster IP ${quoted(text)} is ignored: it is not an address`);
    } else if (!addresses.some((other) => familyOf(other) === familyOf(address))) addresses.push(address);
  }
  return addresses.slice();
}

function countEndpoints(targetsByPort: readonly (readonly Target[])[]): number {
  let count = 0;
  for (const targets of targetsByPort) for (const { slice } of targets) count += slice.endpoints.length;
  return count;
}

/** Distinct addresses among the ready endpoints on this node, for a Service whose ports are not planned. */
function countReadyHere(targetsByPort: readonly (readonly Target[])[], nodeName: string): number {
  const addresses = new Set<string>();
  for (const slice of new Set(targetsByPort.flatMap((targets) => targets.map(({ slice }) => slice)))) {
    for (const endpoint of slice.endpoints) {
      const candidate =
        endpoint.ready && endpoint.nodeName === nodeName && candidateOf(endpoint, slice, 0, nodeName);
      if (candidate) addresses.add(candidate.address);
    }
  }
  return addresses.size;
}

/** Everything that one Service asks of this node. `slices` are that Service's, in any order. */
export function planService(
  service: ServiceRecord,
  slices: readonly SliceRecord[],
  context: PlanContext,
): ServicePlan {
  if (reasonToIgnore(service, context.proxyName) !== undefined) return EMPTY_PLAN;
  const problems: Problem[] = [];
  const report: Report = (reason, message) => addProblem(problems, reason, message);
  const hasHealthCheck =
    service.type === 'LoadBalancer' && service.externalLocal && isPort(service.healthCheckNodePort);
  const healthCheckWith = (localEndpoints: number) =>
    hasHealthCheck ? { port: service.healthCheckNodePort, localEndpoints } : undefined;

  // This comes first, so that other problems cannot crowd its own out.
  const outsideRanges = outsideRangesOf(service.annotations, report);
  const requested = balancingOf(service, context.balancing, report);
  const forwarding = forwardingOf(service, context.forwarding, report);
  reportUnknownAnnotations(service.annotations, report);
  const weighted = withWeights(slices, requested, report);
  const clusterIPs = clusterIPsOf(service, report);
  const planned: readonly PlannedPort[] = service.ports.concat(rangePortsOf(service, report));
  const families = clusterIPs.map((clusterIP) => ({
    clusterIP,
    targets: targetsOf(planned, familyOf(clusterIP), weighted),
  }));
  const backends = families.reduce((sum, { targets }) => sum + countEndpoints(targets), 0);
  const excess = excessOf(service, families.length, backends, countRanges(planned));
  if (excess !== undefined) {
    // A Service past a limit keeps its last map entries, so its health check must still be answered.
    const counts = hasHealthCheck
      ? families.map(({ targets }) => countReadyHere(targets, context.nodeName))
      : [];
    return {
      clusterIPs,
      ports: NONE,
      healthCheck: healthCheckWith(Math.max(0, ...counts)),
      problems,
      excess,
    };
  }

  const ports: PortPlan[] = [];
  let localEndpoints = 0;
  for (const { clusterIP, targets } of families) {
    const family = familyOf(clusterIP);
    const external = externalAddressesOf(service, family, context, report);
    const readyHere = hasHealthCheck ? new Set<string>() : undefined;
    for (const [index, port] of planned.entries()) {
      if (!port.ranges && !isPort(port.port)) {
        report('InvalidPort', `port ${port.port} is ignored: it is out of range`);
        continue;
      }
      const { name, protocol } = port;
      const candidates = candidatesOf(targets[index]!, context.nodeName);
      const { cluster, local, serving, listed } = backendSetsOf(candidates, context);
      const frontends = withRanges(
        frontendsOf(service, port, clusterIP, external, context, report),
        port,
        context,
      );
      const { affinitySeconds } = service;
      const balancing = forPort(
        requested,
        protocol,
        { ports: service.ports.length, backends: Math.max(cluster.length, local.length) },
        report,
      );
      ports.push({
        name,
        protocol,
        family,
        frontends,
        affinitySeconds,
        forwarding: forwardingForPort(forwarding, protocol, frontends),
        balancing,
        cluster,
        local,
        serving,
        listed,
      });
      if (!readyHere) continue;
      for (const each of candidates) if (each.local && each.endpoint.ready) readyHere.add(each.address);
    }
    // A dual-stack pod has an address in each family, but counts as one endpoint.
    localEndpoints = Math.max(localEndpoints, readyHere?.size ?? 0);
  }
  return {
    clusterIPs,
    ports: withSharedAffinity(ports),
    healthCheck: healthCheckWith(localEndpoints),
    problems,
    outsideRanges,
    pings: pingsOf(service, ports, context, report),
  };
}
