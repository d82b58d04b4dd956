// Resolves namespace/service[:port] to the frontend that the given client would use.
import { serviceIdOf } from '../../compile/ids.js';
import type { FrontendKind } from '../../model/plan.js';
import { formatPorts, hasPort, type Ports } from '../../model/port-ranges.js';
import { planService, reasonToIgnore } from '../../model/service.js';
import { familyOf } from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';
import { nearestName } from '../../support/nearest.js';
import type { NamedTarget, Target } from './query.js';
import type { ServiceFrontend, DataSource } from './data-source.js';

const FROM_OUTSIDE: readonly FrontendKind[] = ['loadBalancer', 'externalIP', 'nodePort'];

/** The maps hold no port names, but the name is part of the hash that makes a Service id. */
function isOfPort({ service, serviceId, protocol, address }: ServiceFrontend, name: string): boolean {
  return serviceIdOf(service, { name, protocol, family: familyOf(address) }) === serviceId;
}

export function portText(target: Target & Ports): string {
  return `${formatPorts(target)}/${target.protocol.toLowerCase()}`;
}

/** Suggests the same name in another namespace, or else a similar name in the same namespace. */
function guessAt(service: string, known: readonly string[]): string | undefined {
  const [namespace, name = ''] = service.split('/');
  const prefix = `${namespace}/`;
  const inNamespace = known.flatMap((each) => (each.startsWith(prefix) ? each.slice(prefix.length) : []));
  const similar = nearestName(name, inNamespace);
  return known.find((each) => each.endsWith(`/${name}`)) ?? (similar && prefix + similar);
}

async function whyUnknown(service: string, dataSource: DataSource): Promise<OperatorError> {
  const records = await dataSource.recordsOf(service);
  if (records) {
    const { excess } = planService(records.service, records.slices, records.context);
    if (excess !== undefined)
      return new OperatorError(`${service} is too large: ${excess}`, 'split it into smaller Services');
    const reason = reasonToIgnore(records.service, records.context.proxyName);
    return reason
      ? new OperatorError(`veer does not serve ${service}: ${reason}`, 'its traffic passes untouched')
      : new OperatorError(
          `${service} has no frontend in ${dataSource.name}`,
          'see its Events and "veer doctor"',
        );
  }
  const guess = guessAt(service, [...dataSource.serviceNames()]);
  const fix = guess ? `did you mean ${guess}?` : 'check its namespace and name';
  return new OperatorError(`there is no Service ${service} in ${dataSource.name}`, fix);
}

function clusterIPOf(
  named: NamedTarget,
  source: string | undefined,
  all: ServiceFrontend[],
): ServiceFrontend {
  const clusterIPs = all.filter(({ kind }) => kind === 'clusterIP');
  const hasV4 = clusterIPs.some(({ address }) => familyOf(address) === 'IPv4');
  const family = source ? familyOf(source) : hasV4 ? 'IPv4' : 'IPv6';
  const ports = clusterIPs
    .filter(({ address }) => familyOf(address) === family)
    .sort((a, b) => a.port - b.port);
  if (ports.length === 0) {
    throw new OperatorError(`${named.service} has no ${family} cluster IP`, 'give --from the other family');
  }
  const { port, protocol } = named;
  const found = ports.filter(
    (each) =>
      (protocol ?? each.protocol) === each.protocol &&
      (typeof port === 'string' ? isOfPort(each, port) : hasPort(each, port ?? each.port)),
  );
  // Listed ports come before port ranges. Without a number, a range stands for its first port.
  const listed = found.filter(({ lastPort }) => lastPort === undefined);
  const matches = (listed.length > 0 ? listed : found).map((each) =>
    typeof port === 'number' ? { ...each, port } : each,
  );
  const [first] = matches;
  if (first && matches.every((each) => each.port === first.port)) {
    return matches.find((each) => each.protocol === 'TCP') ?? first;
  }
  throw new OperatorError(
    `${named.service} has ${first ? 'several ports' : 'no such port'}`,
    `name one of ${ports.map(portText).sort().join(', ')}, as in ${named.service}:${portText({ ...ports[0]!, lastPort: undefined })}`,
  );
}

/**
 * Pods and nodes use the cluster IP. Outside clients use the first kind in FROM_OUTSIDE that the Service has.
 */
export async function resolveTarget(
  named: NamedTarget,
  source: string | undefined,
  dataSource: DataSource,
): Promise<Target> {
  const { unless } = named;
  if (unless && dataSource.frontends(({ service }) => service === unless).length > 0)
    return resolveTarget({ service: unless, port: undefined, protocol: undefined }, source, dataSource);
  const all = dataSource.frontends(({ service }) => service === named.service);
  if (all.length === 0) throw await whyUnknown(named.service, dataSource);
  const clusterIP = clusterIPOf(named, source, all);
  const { client, sourceClass } = await dataSource.decide(source, {
    address: clusterIP.address,
    port: clusterIP.port,
    protocol: clusterIP.protocol,
  });
  const kinds = client.arrival === 'uplink' && sourceClass === 'outside' ? FROM_OUTSIDE : [];
  const external = kinds.flatMap((kind) =>
    all.flatMap((each) => {
      if (each.kind !== kind || each.serviceId !== clusterIP.serviceId) return [];
      if (each.lastPort !== undefined)
        return hasPort(each, clusterIP.port) ? { ...each, port: clusterIP.port } : [];
      const address = kind === 'nodePort' ? dataSource.nodePortAddress(familyOf(each.address)) : each.address;
      return address ? { ...each, address } : [];
    }),
  );
  const { address, port, protocol } = external[0] ?? clusterIP;
  return { address, port, protocol };
}
