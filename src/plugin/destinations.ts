// Finds the Service that a destination's name stands for.
import { serviceNamed, type TypedName } from '../cli/explain/query.js';
import type { Api } from '../migration/api.js';
import { hasPort as isInRange, rangePortsOf } from '../model/port-ranges.js';
import { OperatorError } from '../support/errors.js';
import { listOf } from '../support/words.js';
import {
  ambiguity,
  findAll,
  referencesOf,
  servicesBefore,
  titleOf,
  type Found,
  type Reference,
  type Service,
} from './objects.js';

export const fullNameOf = ({ metadata }: Service): string => `${metadata.namespace}/${metadata.name}`;

const isHeadless = ({ spec }: Service): boolean => spec?.clusterIP === 'None';

/** A bare name is a Service's first, as in the client's DNS, which searches `dnsNamespace`. */
export function destinationsNamed(name: string, namespace: string, dnsNamespace?: string): Reference[] {
  const references = referencesOf(name, ['services', 'pods', 'deployments'], namespace, dnsNamespace);
  const isBare = !/[./]/.test(name) && references.length > 0;
  if (!isBare || (dnsNamespace ?? namespace) === namespace) return references;
  return references.toSpliced(1, 0, { kind: 'services', namespace, name });
}

async function selecting(api: Api, found: Found, { port, protocol }: Partial<TypedName>): Promise<Service> {
  const hasPort = ({ metadata, spec }: Service) =>
    spec?.ports?.some(
      (each) =>
        (port === undefined || port === each.port || port === each.name) &&
        (protocol ?? each.protocol) === each.protocol,
    ) ||
    rangePortsOf({ annotations: metadata.annotations ?? {} }).some(
      (each) =>
        (protocol ?? each.protocol) === each.protocol &&
        each.ranges!.some((range) => typeof port !== 'string' && isInRange(range, port ?? range.port)),
    );
  let services = await servicesBefore(api, found);
  // A StatefulSet often has a headless Service beside the one that its clients use.
  for (const isBetter of [(service: Service) => !isHeadless(service), hasPort])
    if (services.some(isBetter)) services = services.filter(isBetter);
  if (services.length === 1) return services[0]!;
  throw services.length === 0
    ? new OperatorError(
        `no Service selects the ${titleOf(found)}`,
        "veer has no part in a connection to a pod's own address",
      )
    : new OperatorError(
        `the Services ${listOf(services.map(fullNameOf))} select the ${titleOf(found)}`,
        'name one of them',
      );
}

function requireClusterIP(service: Service): void {
  const name = fullNameOf(service);
  if (isHeadless(service)) {
    throw new OperatorError(
      `${name} is headless, so DNS gives its clients the pods' own addresses`,
      'veer has no part in those connections',
    );
  }
  if (service.spec?.type !== 'ExternalName') return;
  const { externalName = '' } = service.spec;
  const inside = externalName.includes('.svc') && serviceNamed(externalName, '');
  throw new OperatorError(
    `${name} is an ExternalName Service, a DNS alias of ${externalName}`,
    inside ? `ask about ${inside}` : 'veer has no part in those connections',
  );
}

/** A pod or a workload stands for the Service that selects it. `typed` helps to choose among several. */
export async function findService(
  api: Api,
  references: readonly Reference[],
  typed: Partial<TypedName> = {},
): Promise<{ service: Service; notes: string[] }> {
  const all = await findAll(api, references);
  const [found] = all;
  const notes = ambiguity(all);
  const service = found.kind === 'services' ? (found.object as Service) : await selecting(api, found, typed);
  requireClusterIP(service);
  if (found.kind !== 'services')
    notes.push(`The Service ${fullNameOf(service)} selects the ${titleOf(found)}.`);
  return { service, notes };
}
