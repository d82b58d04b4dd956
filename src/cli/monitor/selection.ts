// Which Services and addresses a command is asked about.
import { quote } from '../../config/catalog.js';
import { canonicalAddress, familyOf, parseCidr, type Cidr } from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';
import { nearestName } from '../../support/nearest.js';

const LABEL = /^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$/;
/** With more Services than this, searching for a similar name to suggest is too slow. */
const MAX_GUESSES = 20_000;

/** With neither field set, every Service is selected. */
export interface ServiceSelection {
  readonly namespace?: string;
  readonly name?: string;
}

/** The address and the port must match the same end of a flow, such as its client or its backend. */
export interface EndSelection {
  readonly address?: Cidr;
  readonly port?: number;
}

/** As in kubectl, a bare name is in the namespace "default". */
export function selectServices(service: string | undefined, namespace: string | undefined): ServiceSelection {
  if (namespace !== undefined && !LABEL.test(namespace))
    throw new OperatorError(`--namespace cannot be ${quote(namespace)}`, "give a namespace's name");
  if (service === undefined) return { namespace };
  const parts = service.split('/');
  if (parts.length > 2 || !parts.every((part) => LABEL.test(part)))
    throw new OperatorError(`${quote(service)} is not a Service's name`, 'give namespace/name');
  if (parts.length === 1) return { namespace: namespace ?? 'default', name: service };
  if (namespace !== undefined && namespace !== parts[0])
    throw new OperatorError(`${service} is not in the namespace ${namespace}`, 'leave --namespace out');
  return { namespace: parts[0], name: parts[1] };
}

export function includesService({ namespace, name }: ServiceSelection, fullName: string): boolean {
  if (namespace === undefined) return true;
  return name === undefined ? fullName.startsWith(`${namespace}/`) : fullName === `${namespace}/${name}`;
}

/** The error for a selection that names a Service which the node does not have. */
export function unknownServiceError(
  selection: ServiceSelection,
  fullNames: Iterable<string>,
): OperatorError | undefined {
  if (selection.name === undefined) return undefined;
  const wanted = `${selection.namespace}/${selection.name}`;
  const known = [...new Set(fullNames)];
  if (known.includes(wanted)) return undefined;
  const guess =
    known.find((name) => name.endsWith(`/${selection.name}`)) ??
    (known.length <= MAX_GUESSES ? nearestName(wanted, known) : undefined);
  return new OperatorError(
    `this node serves no Service ${wanted}`,
    guess === undefined ? 'see "veer services"' : `did you mean ${guess}?`,
  );
}

export function parseAddressOrCidr(text: string): Cidr {
  const address = canonicalAddress(text);
  const cidr = address ? { address, prefixLength: familyOf(address) === 'IPv4' ? 32 : 128 } : parseCidr(text);
  if (cidr) return cidr;
  throw new OperatorError(`--address cannot be ${quote(text)}`, 'give an IP address or a CIDR');
}
