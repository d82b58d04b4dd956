// Compiles the settings and the Node into fields of the config map.

import ipaddr from 'ipaddr.js';
import type { Settings } from '../config/settings.js';
import { DEFAULT_YIELD_TIMEOUT_MS } from '../config/veer-flags.js';
import { ConfigFlag, PodDetection, type Config, type PodRange } from '../layout/layout.generated.js';
import type { NodeRecord } from '../kube/records.js';
import { canonicalAddress, familyOf, parseCidr, type Cidr, type Family } from '../support/address.js';
import { mappedPrefixLength } from './source-ranges.js';

export interface NodeState {
  readonly node: Pick<NodeRecord, 'podCIDRs' | 'addresses'> | undefined;
  readonly draining: boolean;
  /** Whether the programs have yielded to another proxy, and are to stay so. */
  readonly yielded: boolean;
  /** Whether --nodeport-addresses includes the loopback address. */
  readonly coversLoopback: boolean;
}

const NO_RANGE = { network: '::', mask: '::' };
const MAX_SECONDS = 0xffff_ffff;

/** Also clears CATCH_ALL, so that the other proxy's Services are not refused or dropped as unknown. */
export function whileDraining(flags: number): number {
  return (flags | ConfigFlag.DRAINING) & ~ConfigFlag.CATCH_ALL;
}

function flagsOf(settings: Settings, { draining, yielded, coversLoopback }: NodeState): number {
  const flags =
    (settings.masqueradeAll ? ConfigFlag.MASQUERADE_ALL : 0) |
    (settings.serviceProxyName === undefined ? ConfigFlag.CATCH_ALL : 0) |
    (settings.shortcuts ? ConfigFlag.SHORTCUTS : 0) |
    (settings.fastForward ? ConfigFlag.FAST_FORWARD : 0) |
    (settings.localhostNodePorts && coversLoopback ? ConfigFlag.LOCALHOST_NODE_PORTS : 0);
  if (yielded) return whileDraining(flags) | ConfigFlag.YIELDED;
  return draining ? whileDraining(flags) : flags;
}

function podRangeOf(cidrs: readonly Cidr[], family: Family): PodRange {
  const cidr = cidrs.find(({ address }) => familyOf(address) === family);
  if (!cidr) return { ...NO_RANGE, detection: PodDetection.NOTHING };
  const mask = ipaddr.IPv6.subnetMaskFromPrefixLength(mappedPrefixLength(cidr)).toString();
  return { network: cidr.address, mask, detection: PodDetection.BY_CIDR };
}

function podRangesOf(settings: Settings, { node }: NodeState): Partial<Config> {
  const byCidr = (cidrs: readonly Cidr[]) => ({
    podsV4: podRangeOf(cidrs, 'IPv4'),
    podsV6: podRangeOf(cidrs, 'IPv6'),
  });
  if (settings.detectLocalMode === 'ClusterCIDR') return byCidr(settings.clusterCidrs);
  // Until the Node is known, keep the ranges that the previous agent wrote.
  if (settings.detectLocalMode === 'NodeCIDR') {
    return node ? byCidr(node.podCIDRs.flatMap((text) => parseCidr(text) ?? [])) : {};
  }
  const byDevice = { ...NO_RANGE, detection: PodDetection.BY_DEVICE };
  return { podsV4: byDevice, podsV6: byDevice };
}

/** Every node must pick the same addresses of a Node, because they are also the ends of the tunnel. */
export function firstAddressesOf(texts: readonly string[]): Record<Family, string | undefined> {
  const addresses = texts.flatMap((text) => canonicalAddress(text) ?? []);
  const firstOf = (family: Family) => addresses.find((each) => familyOf(each) === family);
  return { IPv4: firstOf('IPv4'), IPv6: firstOf('IPv6') };
}

function yieldingOf(settings: Settings, { node }: NodeState): Partial<Config> {
  // kube-proxy ignores the Services of a named proxy, so a yield would leave them with no proxy at all.
  const timeoutMs =
    settings.yieldTimeoutMs ?? (settings.serviceProxyName === undefined ? DEFAULT_YIELD_TIMEOUT_MS : 0);
  const { IPv4: nodeV4 = '::', IPv6: nodeV6 = '::' } = firstAddressesOf(node?.addresses ?? []);
  return {
    yieldSeconds: Math.min(Math.ceil(timeoutMs / 1000), MAX_SECONDS),
    healthAddress: settings.healthzBindAddress?.host ?? '::',
    healthPort: settings.healthzBindAddress?.port ?? 0,
    // Until the Node is known, keep the addresses that the previous agent wrote.
    ...(node && { nodeV4, nodeV6 }),
  };
}

/** Returns the fields that follow from the settings. dataplane/ writes the version, the epoch and the sizes. */
export function compileConfig(settings: Settings, state: NodeState): Partial<Config> {
  return {
    flags: flagsOf(settings, state),
    tcpIdleSeconds: Math.ceil(settings.tcpIdleTimeoutMs / 1000),
    udpIdleSeconds: Math.ceil(settings.udpIdleTimeoutMs / 1000),
    ...podRangesOf(settings, state),
    ...yieldingOf(settings, state),
  };
}
