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
}

export interface Query {
  /** Undefined means the node itself. */
  readonly source: string | undefined;
  /** Only Maglev's choice depends on the source port. */
  readonly sourcePort: number | undefined;
  readonly destination: Target | NamedTarget;
}

const BY_ADDRESS = /^(?:\[([^\]]+)\]|([\d.]+)):(\d+)(?:\/(tcp|udp|sctp))?$/;
const WITH_PORT = /^(node|[\d.]+|\[.*\]):(\d+)$/;
const BY_NAME = /^([a-z\d-]{1,63}\/[a-z\d-]{1,63})(?::([a-z\d-]{1,63}))?(?:\/(tcp|udp|sctp))?$/;

const protocolOf = (text: string | undefined) => text?.toUpperCase() as Protocol | undefined;

function parseDestination(text: string): Target | NamedTarget | undefined {
  const [, v6, v4, number, protocol] = BY_ADDRESS.exec(text) ?? [];
  const address = canonicalAddress(v6 ?? v4 ?? '');
  if (address !== undefined)
    return { address, port: Number(number), protocol: protocolOf(protocol) ?? 'TCP' };
  const [, service, port, suffix] = BY_NAME.exec(text) ?? [];
  if (service === undefined) return undefined;
  return { service, port: /^\d+$/.test(port ?? '') ? Number(port) : port, protocol: protocolOf(suffix) };
}

export function parseQuery(from: string, to: string): Query {
  const typed = from.trim().toLowerCase();
  const [, sourceText = typed, portText] = WITH_PORT.exec(typed) ?? [];
  const sourcePort = portText === undefined ? undefined : Number(portText);
  const source = canonicalAddress(sourceText.replace(/^\[(.*)\]$/, '$1'));
  if ((source === undefined && sourceText !== 'node') || !isPort(sourcePort ?? 1)) {
    throw new OperatorError(
      `--from cannot be ${quote(from)}`,
      'give an IP address, or the word node, with or without :PORT',
    );
  }
  const destination = parseDestination(to.trim().toLowerCase());
  if (!destination) {
    throw new OperatorError(
      `the destination cannot be ${quote(to)}`,
      'give IP:PORT, [IPv6]:PORT or namespace/service[:port], with /udp or /sctp at the end if need be',
    );
  }
  if (typeof destination.port === 'number' && !isPort(destination.port)) {
    throw new OperatorError(`the port of ${quote(to)} is out of range`, 'give one from 1 to 65535');
  }
  if (source && 'address' in destination && familyOf(source) !== familyOf(destination.address)) {
    throw new OperatorError(
      `${source} is an ${familyOf(source)} address and ${destination.address} is not`,
      'give two addresses of one family',
    );
  }
  return { source, sourcePort, destination };
}
