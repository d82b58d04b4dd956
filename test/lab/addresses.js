import { isIPv6 } from 'node:net';

// The lab's address plan. Each entry is keyed by family: 4 or 6.

/** A /24 and a /64 whose hosts are numbered alike. */
function subnet(prefix4, prefix6) {
  return {
    cidr: { 4: `${prefix4}0/24`, 6: `${prefix6}/64` },
    host: (number) => ({ 4: prefix4 + number, 6: number ? prefix6 + number : prefix6 }),
  };
}

export const NODE_NETWORK = subnet('192.168.50.', 'fd00:50::');
export const OUTSIDE_NETWORK = subnet('203.0.113.', '2001:db8:e::');
export const NAT_NETWORK = subnet('10.0.2.', 'fd00:2::');
export const LOAD_BALANCER_RANGE = subnet('198.51.100.', '2001:db8:1b::');
export const EXTERNAL_IP_RANGE = subnet('192.0.2.', '2001:db8:e1::');
export const podNetwork = (nodeNumber) => subnet(`10.244.${nodeNumber}.`, `fd00:244:0:${nodeNumber}::`);

export const CLUSTER_CIDR = { 4: '10.244.0.0/16', 6: 'fd00:244::/56' };
export const SERVICE_CIDR = { 4: '10.96.0.0/12', 6: 'fd00:96::/108' };
export const EVERYWHERE = { 4: '0.0.0.0/0', 6: '::/0' };
export const API_ADDRESS = NODE_NETWORK.host(250);

export const familyOf = (address) => (isIPv6(address) ? 6 : 4);
export const bracketed = (address) => (isIPv6(address) ? `[${address}]` : address);
export const withPrefix = (address) => `${address}/${isIPv6(address) ? 64 : 24}`;

/** The values of a by-family entry for the given families, in their order. */
export const inFamilies = (families, entry) => families.map((family) => entry[family]);
