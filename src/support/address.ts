import ipaddr from 'ipaddr.js';
import { isIP } from 'node:net';

export type Family = 'IPv4' | 'IPv6';
export const FAMILIES: readonly Family[] = ['IPv4', 'IPv6'];

/** Addresses take 16 bytes in every map, IPv4 in its v4-mapped form. */
export const ADDRESS_BYTES = 16;

export interface Cidr {
  /** The network address, in canonical form. */
  readonly address: string;
  /** Counted in the address's own family. */
  readonly prefixLength: number;
}

export interface AddressPort {
  readonly address: string;
  readonly port: number;
}

const DOTTED_DECIMAL = /^\d{1,3}(\.\d{1,3}){3}$/;

/**
 * The canonical spelling of an address, so that addresses compare as strings. Undefined for other text.
 * Like Kubernetes, it reads leading zeros as decimal and a v4-mapped address as IPv4.
 */
export function canonicalAddress(text: string): string | undefined {
  const version = isIP(text);
  if (version === 4) return text;
  if (version === 6) return text.includes('%') ? undefined : ipaddr.process(text).toString();
  if (!DOTTED_DECIMAL.test(text)) return undefined;
  const octets = text.split('.').map(Number);
  return octets.every((octet) => octet <= 255) ? octets.join('.') : undefined;
}

/** Every function from here on takes canonical addresses. */
export function familyOf(address: string): Family {
  return address.includes(':') ? 'IPv6' : 'IPv4';
}

export function writeAddress(buffer: Buffer, offset: number, address: string): void {
  if (familyOf(address) === 'IPv6') {
    buffer.set(ipaddr.IPv6.parse(address).toByteArray(), offset);
    return;
  }
  // IPv4 is parsed by hand, because a full sync writes millions of these and the library takes ten times as long.
  let value = 0;
  let octet = 0;
  for (let index = 0; index < address.length; index++) {
    const digit = address.charCodeAt(index) - 48;
    if (digit >= 0) {
      octet = octet * 10 + digit;
    } else {
      value = value * 256 + octet;
      octet = 0;
    }
  }
  buffer.writeUInt32BE(0, offset);
  buffer.writeUInt32BE(0, offset + 4);
  buffer.writeUInt32BE(0xffff, offset + 8);
  buffer.writeUInt32BE(value * 256 + octet, offset + 12);
}

export function readAddress(buffer: Buffer, offset: number): string {
  const bytes = buffer.subarray(offset, offset + ADDRESS_BYTES);
  const mapped = bytes.readBigUInt64BE(0) === 0n && bytes.readUInt32BE(8) === 0xffff;
  return ipaddr.fromByteArray([...(mapped ? bytes.subarray(12) : bytes)]).toString();
}

export function parseCidr(text: string): Cidr | undefined {
  const [, addressText = '', lengthText] = /^(.*)\/(\d{1,3})$/.exec(text.trim()) ?? [];
  const address = canonicalAddress(addressText);
  if (address === undefined) return undefined;
  const prefixLength = Number(lengthText);
  const isV6 = familyOf(address) === 'IPv6';
  if (prefixLength > (isV6 ? 128 : 32)) return undefined;
  const network = (isV6 ? ipaddr.IPv6 : ipaddr.IPv4).networkAddressFromCIDR(`${address}/${prefixLength}`);
  return { address: network.toString(), prefixLength };
}

export function formatCidr(cidr: Cidr): string {
  return `${cidr.address}/${cidr.prefixLength}`;
}

const networks = new WeakMap<Cidr, ipaddr.IPv4 | ipaddr.IPv6>();

/** Tests many ranges for one address. Parsing is most of the cost, so each is parsed once. */
export function containing(address: string): (cidr: Cidr) => boolean {
  const parsed = ipaddr.parse(address);
  return (cidr) => {
    let network = networks.get(cidr);
    if (!network) networks.set(cidr, (network = ipaddr.parse(cidr.address)));
    return network.kind() === parsed.kind() && parsed.match(network, cidr.prefixLength);
  };
}

export function cidrContains(cidr: Cidr, address: string): boolean {
  return familyOf(cidr.address) === familyOf(address) && containing(address)(cidr);
}

export function formatHostPort(host: string, port: number): string {
  return host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
}
