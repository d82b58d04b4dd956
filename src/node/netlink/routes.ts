// Routes, as rtnetlink reports them.
import { ADDRESS_BYTES, familyOf, writeAddress } from '../../support/address.js';
import { tolerate, withChannel } from './channel.js';
import { AddressFamily, addressText } from './links.js';
import { aligned, attribute, attributesOf, NETLINK_ROUTE, type Attributes } from './message.js';

export const RouteMessage = { NEW: 24, DELETE: 25, GET: 26 } as const;
export const ROUTE_HEADER_BYTES = 12;

const RTA = {
  DST: 1,
  OIF: 4,
  GATEWAY: 5,
  PRIORITY: 6,
  PREFSRC: 7,
  METRICS: 8,
  MULTIPATH: 9,
  TABLE: 15,
  VIA: 18,
} as const;
const RTAX_MTU = 2;
const RTN = { UNICAST: 1, LOCAL: 2 } as const;
const RT_TABLE_LOCAL = 255;
const RTPROT_KERNEL = 2;
const NEXT_HOP_HEADER_BYTES = 8;

interface NextHop {
  readonly ifindex: number;
  /** Left as bytes, since most routes of a large table are never looked at. */
  readonly gateway: Buffer | undefined;
}

export interface Route {
  /** Equal for a route and the one that replaces it. */
  readonly key: string;
  readonly reach: 'default' | 'network' | 'host';
  /** Empty unless the route forwards. */
  readonly nextHops: readonly NextHop[];
  /** Undefined unless the route sets an MTU. */
  readonly mtu: number | undefined;
}

export function parseRoute(body: Buffer): Route | undefined {
  const [family, prefixLength, , tos] = body;
  if (family !== AddressFamily.INET && family !== AddressFamily.INET6) return undefined;
  const attributes = attributesOf(body, ROUTE_HEADER_BYTES);
  const table = attributes.get(RTA.TABLE)?.readUInt32LE();
  const priority = attributes.get(RTA.PRIORITY)?.readUInt32LE();
  const metrics = attributes.get(RTA.METRICS);
  const isHost = prefixLength === (family === AddressFamily.INET ? 32 : 128);
  return {
    key: `${family} ${table} ${attributes.get(RTA.DST)?.toString('hex')}/${prefixLength} ${tos} ${priority}`,
    reach: prefixLength === 0 ? 'default' : isHost ? 'host' : 'network',
    nextHops: body[7] === RTN.UNICAST ? nextHopsOf(attributes) : [],
    mtu: metrics && attributesOf(metrics, 0).get(RTAX_MTU)?.readUInt32LE(),
  };
}

export interface LocalRoute {
  readonly key: string;
  /** In CIDR notation. */
  readonly range: string;
  readonly ifindex: number;
}

/**
 * Parses a route of type local in the local table. Returns undefined for any other route, and for the one
 * that the kernel adds for each address. A local route in another table, such as a transparent proxy's,
 * applies only to the packets that a routing rule sends there.
 */
export function parseLocalRoute(body: Buffer): LocalRoute | undefined {
  const [family, prefixLength, , , table, protocol, , type] = body;
  const route = type === RTN.LOCAL && table === RT_TABLE_LOCAL ? parseRoute(body) : undefined;
  if (!route || (route.reach === 'host' && protocol === RTPROT_KERNEL)) return undefined;
  const attributes = attributesOf(body, ROUTE_HEADER_BYTES);
  const network = attributes.get(RTA.DST) ?? Buffer.alloc(family === AddressFamily.INET ? 4 : ADDRESS_BYTES);
  return {
    key: route.key,
    range: `${addressText(network)}/${prefixLength}`,
    ifindex: attributes.get(RTA.OIF)?.readUInt32LE() ?? 0,
  };
}

function nextHopsOf(attributes: Attributes): NextHop[] {
  const list = attributes.get(RTA.MULTIPATH);
  if (!list)
    return [{ ifindex: attributes.get(RTA.OIF)?.readUInt32LE() ?? 0, gateway: gatewayOf(attributes) }];
  const hops: NextHop[] = [];
  for (let offset = 0; offset + NEXT_HOP_HEADER_BYTES <= list.length;) {
    const length = Math.max(list.readUInt16LE(offset), NEXT_HOP_HEADER_BYTES);
    const nested = attributesOf(list.subarray(offset, offset + length), NEXT_HOP_HEADER_BYTES);
    hops.push({ ifindex: list.readUInt32LE(offset + 4), gateway: gatewayOf(nested) });
    offset += aligned(length);
  }
  return hops;
}

/** RTA_VIA holds a gateway of the other family, after two bytes that name it. */
function gatewayOf(attributes: Attributes): Buffer | undefined {
  return attributes.get(RTA.GATEWAY) ?? attributes.get(RTA.VIA)?.subarray(2);
}

/**
 * The start of a request about `address`.
 * Route and neighbour requests have the same header size and attribute type.
 */
export function queryFor(address: string): [header: Buffer, destination: Buffer] {
  const isV4 = familyOf(address) === 'IPv4';
  const header = Buffer.alloc(ROUTE_HEADER_BYTES);
  header[0] = isV4 ? AddressFamily.INET : AddressFamily.INET6;
  const bytes = Buffer.alloc(ADDRESS_BYTES);
  writeAddress(bytes, 0, address);
  return [header, attribute(RTA.DST, isV4 ? bytes.subarray(12) : bytes)];
}

export interface ChosenRoute {
  readonly ifindex: number;
  /** The address is this machine's own. */
  readonly local: boolean;
  readonly gateway: string | undefined;
  readonly source: string | undefined;
  /** Undefined unless the route has an MTU of its own, or one that the kernel has learnt. */
  readonly mtu: number | undefined;
}

/** What `ip route get` answers; undefined when no route leads there. */
export async function routeTo(address: string): Promise<ChosenRoute | undefined> {
  const [reply] = await withChannel(NETLINK_ROUTE, (channel) =>
    channel
      .request(RouteMessage.GET, ...queryFor(address))
      // The last two are what prohibit and blackhole routes answer.
      .catch(tolerate('ENETUNREACH', 'EHOSTUNREACH', 'EACCES', 'EINVAL')),
  );
  if (!reply) return undefined;
  const attributes = attributesOf(reply.body, ROUTE_HEADER_BYTES);
  const [gateway, source] = [gatewayOf(attributes), attributes.get(RTA.PREFSRC)];
  return {
    ifindex: attributes.get(RTA.OIF)?.readUInt32LE() ?? 0,
    local: reply.body[7] === RTN.LOCAL,
    gateway: gateway && addressText(gateway),
    source: source && addressText(source),
    mtu: attributesOf(attributes.get(RTA.METRICS)).get(RTAX_MTU)?.readUInt32LE(),
  };
}

/** By address, the devices of the routes to that address alone, in every table. */
export async function devicesWithHostRoutes(): Promise<Map<string, number[]>> {
  const messages = await withChannel(NETLINK_ROUTE, (channel) =>
    channel.dump(RouteMessage.GET, Buffer.alloc(ROUTE_HEADER_BYTES)),
  );
  const found = new Map<string, number[]>();
  for (const { body } of messages) {
    const route = parseRoute(body);
    if (route?.reach !== 'host') continue;
    const address = addressText(attributesOf(body, ROUTE_HEADER_BYTES).get(RTA.DST)!);
    found.set(address, [...(found.get(address) ?? []), ...route.nextHops.map(({ ifindex }) => ifindex)]);
  }
  return found;
}
