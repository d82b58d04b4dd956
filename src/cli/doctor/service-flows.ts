// The flows that the cluster's Services can have, so that the firewall check reports only rules that affect
// one.
import { FRONTEND_KINDS, PROTOCOL_NUMBERS } from '../../compile/compile.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { frontend, member } from '../../layout/layout.generated.js';
import type { SliceRecord } from '../../kube/records.js';
import { endpointSlices, services } from '../../kube/resources.js';
import type { FrontendKind, PlanContext, ServicePlan } from '../../model/plan.js';
import { planService } from '../../model/service.js';
import type { Box } from '../../node/firewall/boxes.js';
import type { HealthCheckPort } from '../../node/firewall/health-checks.js';
import { only, rangesOfAddresses, union } from '../../node/firewall/ranges.js';
import { familyOf, type AddressPort } from '../../support/address.js';
import { keyOf } from '../state/enums.js';
import { serviceNamesIn, valuesIn } from '../state/pinned.js';
import type { NodeFacts } from './node-facts.js';

interface Served extends AddressPort {
  readonly service: string;
  readonly kind: FrontendKind;
  /** Above 0 for a port range. */
  readonly lastPort?: number;
  readonly protocol: number;
  readonly backends: readonly AddressPort[];
}

export interface ServiceFlows {
  /** namespace/name */
  readonly service: string;
  readonly kind: FrontendKind;
  readonly box: Partial<Box>;
}

function* servedByMaps(dataplane: Dataplane): Generator<Served> {
  const names = serviceNamesIn(dataplane);
  const members = new Map<bigint, AddressPort[]>();
  for (const { key } of valuesIn(dataplane.map('members'), member)) {
    if (!members.get(key.serviceId)?.push(key)) members.set(key.serviceId, [key]);
  }
  for (const { key, kind, serviceId } of valuesIn(dataplane.map('frontends'), frontend)) {
    const service = names.get(serviceId);
    if (service)
      yield { ...key, service, kind: keyOf(FRONTEND_KINDS, kind)!, backends: members.get(serviceId) ?? [] };
  }
}

async function plansByApi(facts: NodeFacts): Promise<Map<string, ServicePlan>> {
  const { serviceProxyName: proxyName, allowedExternalIps: allowedExternalIPs } = facts.settings;
  const node = await facts.node();
  const context: PlanContext = {
    ...{ nodeName: node?.name ?? '', zone: node?.zone ?? '', nodeAddresses: facts.view.nodeAddresses },
    ...{ proxyName, allowedExternalIPs, apiServers: [], serviceCidrs: [] },
  };
  const slices = new Map<string, SliceRecord[]>();
  for (const slice of await facts.list(endpointSlices(proxyName))) {
    const owner = `${slice.namespace}/${slice.serviceName}`;
    if (!slices.get(owner)?.push(slice)) slices.set(owner, [slice]);
  }
  return new Map(
    (await facts.list(services(proxyName))).map((record) => {
      const service = `${record.namespace}/${record.name}`;
      return [service, planService(record, slices.get(service) ?? [], context)];
    }),
  );
}

function servedByPlans(plans: ReadonlyMap<string, ServicePlan>): Served[] {
  return [...plans].flatMap(([service, { ports }]) =>
    ports.flatMap(({ frontends, protocol, serving: backends }) =>
      frontends.map((each) => ({ ...each, service, protocol: PROTOCOL_NUMBERS[protocol], backends })),
    ),
  );
}

function flowsOf(served: readonly Served[], facts: NodeFacts): ServiceFlows[] {
  const own = [...facts.view.devices.addresses()].filter((address) => facts.isOwn(address));
  const isLocal = (address: string): boolean => facts.view.devices.findAddress(address) !== undefined;
  return served.flatMap(({ service, kind, address, port, lastPort, protocol, backends }) => {
    const ports = union([[BigInt(port), BigInt(lastPort || port)]]);
    const isNodePort = kind === 'nodePort';
    const addresses = isNodePort ? own.filter((each) => familyOf(each) === familyOf(address)) : [address];
    return [false, true].flatMap((local) => {
      const some = backends.filter((backend) => isLocal(backend.address) === local);
      const box = {
        protocol: only(protocol),
        frontend: rangesOfAddresses(addresses),
        frontendPort: ports,
        frontendIsLocal: only(Number(isNodePort || isLocal(address))),
        backend: rangesOfAddresses(some.map((backend) => backend.address)),
        backendPort: lastPort ? ports : union(some.flatMap((backend) => only(backend.port))),
        backendIsLocal: only(Number(local)),
      };
      return some.length > 0 ? [{ service, kind, box }] : [];
    });
  });
}

export interface ServiceTraffic {
  readonly flows: readonly ServiceFlows[];
  readonly healthChecks: readonly HealthCheckPort[];
}

/**
 * Reads the maps and asks the agent. Where the pins cannot be used, as before installation, it asks the API
 * server.
 */
export async function serviceTraffic(facts: NodeFacts): Promise<ServiceTraffic> {
  if (!facts.whyNoPins) {
    // Without an agent, no health check is answered whatever the rules are.
    const healthChecks = facts.status?.healthCheckPorts ?? [];
    return { flows: flowsOf([...servedByMaps(facts.dataplane)], facts), healthChecks };
  }
  const plans = await plansByApi(facts);
  return {
    flows: flowsOf(servedByPlans(plans), facts),
    healthChecks: [...plans].flatMap(([service, { healthCheck, clusterIPs }]) =>
      healthCheck ? [{ service, port: healthCheck.port, clusterIPs }] : [],
    ),
  };
}
