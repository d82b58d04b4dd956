// Tells whether only the default route leads to an address.
import { routeTo, type ChosenRoute } from '../../node/netlink/routes.js';
import type { Family } from '../../support/address.js';

/** These addresses are reserved for benchmarks, so only a default route leads to them. */
const DEFAULT_ROUTE_PROBES = { IPv4: '198.19.255.1', IPv6: '2001:2::1' } as const;

export const defaultRoute = (family: Family): Promise<ChosenRoute | undefined> =>
  routeTo(DEFAULT_ROUTE_PROBES[family]);

export const isSameNextHop = (a: ChosenRoute | undefined, b: ChosenRoute | undefined): boolean =>
  a?.gateway !== undefined && a.gateway === b?.gateway && a.ifindex === b.ifindex;
