// Parses the source and destination that the operator typed.
import { quote } from '../../config/catalog.js';
import type { Protocol } from '../../kube/records.js';
import { isPort } from '../../model/targets.js';
import { canonicalAddress, familyOf, type AddressPort } from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';

export interface Target extends AddressPort {
  readonly protocol: Protocol;
}

export interface NamedTarget {
  /** namespace/name */
  readonly service: string;
  /** A number or a name. */
  readonly port: number | string | undefined;
  readonly protocol: Protocol | undefined;
  /** `shop/udp` is read as the Service shop over UDP, unless the namespace shop has this Service, named udp. */
  readonly unless?: string;
}

/** A destination whose name is not yet looked up. */
export interface TypedName extends Pick<NamedTarget, 'port' | 'protocol'> {
  readonly name: string;
}

export interface Query {
  /** Undefined means the node itself. */
  readonly source: string | undefined;
  /** Only Maglev's choice depends on the source port. */
  readonly sourcePort: number | undefined;
  readonly destination: Target | NamedTarget;
}

const BY_ADDRESS = /^(?:\[([^\]]+)\]|([\d.]+)):(\d+)(?:\/(tcp|udp|sctp))?$/;
const WITH_PORT = /^([^:]+|\[.*\]):(\d+)$/;
const BY_NAME =
  /^((?:[a-z\d.-]{1,63}\/)??[a-z\d][a-z\d.-]{0,253})(?::([a-z\d-]{1,63}))?(?:\/(tcp|udp|sctp))?$/;
const IN_NAMESPACE = /^([a-z\d-]{1,63})\/([a-z\d-]{1,63})$/;
/** The cluster's domain, after svc, may be any. */
const DNS_NAME = /^([a-z\d-]{1,63})(?:\.([a-z\d-]{1,63})(?:\.svc(?:\.[a-z\d-]+)*)?)?\.?$/;

const protocolOf = (text: string | undefined) => text?.toUpperCase() as Protocol | undefined;

/** Reads namespace/name, a bare name, which is in `namespace`, or a cluster DNS name. Gives namespace/name. */
export function serviceNamed(name: string, namespace: string): string | undefined {
  if (IN_NAMESPACE.test(name)) return name;
  const [, service, own = namespace] = DNS_NAME.exec(name) ?? [];
  return service && `${own}/${service}`;
}

/** Undefined for text that is neither an address with a port nor a name. */
export function parseDestination(typed: string): Target | TypedName | undefined {
  const text = typed.trim().toLowerCase();
  const [, v6, v4, number, protocol] = BY_ADDRESS.exec(text) ?? [];
  const [, name = '', port = number, suffix] = BY_NAME.exec(text) ?? [];
  const isNumber = /^\d+$/.test(port ?? '');
  if (isNumber && !isPort(Number(port)))
    throw new OperatorError(`the port of ${quote(typed)} is out of range`, 'give one from 1 to 65535');
  const address = canonicalAddress(v6 ?? v4 ?? '');
  if (address !== undefined) return { address, port: Number(port), protocol: protocolOf(protocol) ?? 'TCP' };
  // Digits and dots alone are a mistyped address.
  if (/^[\d.]*$/.test(name)) return undefined;
  return { name, port: isNumber ? Number(port) : port, protocol: protocolOf(suffix) };
}

/** Splits the port off a source. `address` is set if the rest is one. Undefined if the port is out of range. */
export function parseSource(typed: string): { name: string; address?: string; port?: number } | undefined {
  const text = typed.trim().toLowerCase();
  const [, name = text, portText] = WITH_PORT.exec(text) ?? [];
  const port = portText === undefined ? undefined : Number(portText);
  if (!isPort(port ?? 1)) return undefined;
  return { name, address: canonicalAddress(name.replace(/^\[(.*)\]$/, '$1')), port };
}

/** A node does not know its pods' namespaces, so a bare name is in "default", as for the other commands. */
function namedTarget({ name, port, protocol }: TypedName): NamedTarget | undefined {
  const service = serviceNamed(name, 'default');
  if (service === undefined) return undefined;
  const unless = protocol && port === undefined ? `${name}/${protocol.toLowerCase()}` : undefined;
  return { service, port, protocol, unless };
}

export function parseQuery(from: string, to: string): Query {
  const { name, address: source, port: sourcePort } = parseSource(from) ?? {};
  if (source === undefined && name !== 'node') {
    throw new OperatorError(
      `--from cannot be ${quote(from)}`,
      'give an IP address, or the word node, with or without :PORT; "kubectl veer" also takes the names of pods',
    );
  }
  const typed = parseDestination(to);
  const destination = typed && 'name' in typed ? namedTarget(typed) : typed;
  if (!destination) {
    throw new OperatorError(
      `the destination cannot be ${quote(to)}`,
      "give IP:PORT, [IPv6]:PORT, namespace/service[:port] or a Service's DNS name, with /udp or /sctp at the end if need be",
    );
  }
  if (source && 'address' in destination && familyOf(source) !== familyOf(destination.address)) {
    throw new OperatorError(
      `${source} is an ${familyOf(source)} address and ${destination.address} is not`,
      'give two addresses of one family',
    );
  }
  return { source, sourcePort, destination };
}
