// Computes a device's hook config: which hooks it should have, and what its map entry should say.
// The functions are pure.
import type { Settings } from '../../config/settings.js';
import type { XdpMode } from '../../native/addon.js';
import type { Family } from '../../support/address.js';
import { borrowedFamilies, sourcesOn, type Sources } from './addresses.js';
import {
  classify,
  ETHERNET,
  hasHookedMacvlans,
  routedLinkOf,
  whyOutward,
  type Role,
  type DeviceContext,
} from './classify.js';
import type { Link } from '../netlink/links.js';
import type { XdpSupport } from '../netlink/xdp-features.js';

const SHAPERS = new Set(['tbf', 'htb', 'hfsc', 'cbq', 'cake', 'netem', 'drr', 'qfq', 'ets', 'cbs', 'taprio']);

type HookSettings = Pick<
  Settings,
  'xdp' | 'detectLocalMode' | 'podBridgeInterface' | 'podInterfaceNamePrefix'
>;

export interface HookContext extends DeviceContext {
  readonly settings: HookSettings;
  readonly fallbackSources: Sources;
  /** Undefined on a kernel that does not report XDP features. */
  xdpSupportOf(ifindex: number): XdpSupport | undefined;
}

interface XdpConfig {
  /** The modes to try, in this order. */
  readonly modes: readonly XdpMode[];
  /** Why native mode is not among them, or will forward nothing. */
  readonly reason?: string;
}

export interface HookConfig extends Role {
  readonly link: Link;
  /** The device that holds the addresses and routes: the link's bridge, or the link itself. */
  readonly routed: Link;
  readonly hooked: boolean;
  /**
   * Services break without this device's hooks. A pod's veth is not essential:
   * the uplink's hooks catch its packets.
   */
  readonly essential: boolean;
  readonly sources: Sources;
  /** The families whose source is another device's address. */
  readonly borrows: readonly Family[];
  /** Packets that arrive here count as a pod's, under the --detect-local-mode values that go by device. */
  readonly podSource: boolean;
  readonly hasMacvlans: boolean;
  /** Only for lo: the devices to use in its place in route lookups. */
  readonly forwarders?: Readonly<Record<Family, number>>;
  /** A qdisc shapes the device's traffic. Other tools' programs are looked up separately. */
  readonly shaped: boolean;
  readonly xdp: XdpConfig;
  readonly xdpTarget: boolean;
}

export function hookConfigOf(link: Link, context: HookContext): HookConfig {
  const role = classify(link, context);
  const { devices } = context;
  const routed = routedLinkOf(link, devices);
  const { root = '', ingress } = devices.qdiscsOf(link.ifindex);
  const isUplink = role.kind === 'uplink';
  const isLoopback = role.kind === 'loopback';
  const wantsXdp = isUplink && context.settings.xdp !== 'off';
  const support = context.xdpSupportOf(link.ifindex);
  return {
    ...role,
    link,
    routed,
    hooked: isUplink || isLoopback || role.kind === 'pod',
    essential: isLoopback || (isUplink && link.up && whyOutward(routed, context) !== undefined),
    // An address on lo is often shared with other machines, as a load balancer's is.
    sources: isLoopback
      ? context.fallbackSources
      : sourcesOn(routed.ifindex, context, context.fallbackSources),
    borrows: isLoopback ? [] : borrowedFamilies(routed.ifindex, context),
    podSource: isPodSource(routed, context.settings),
    hasMacvlans: isUplink && hasHookedMacvlans(routed, context),
    forwarders: isLoopback ? { IPv4: devices.forwarder('IPv4'), IPv6: devices.forwarder('IPv6') } : undefined,
    shaped: SHAPERS.has(root) || ingress === 'ingress',
    xdp: wantsXdp ? xdpConfigOf(link, routed, context.settings.xdp, support) : { modes: [] },
    xdpTarget: wantsXdp && whyNoXdp(link, routed) === undefined && support?.transmits === true,
  };
}

/** kube-proxy matches the input device as netfilter sees it, which for a bridge's port is the bridge. */
function isPodSource(routed: Link, settings: HookSettings): boolean {
  const { detectLocalMode, podBridgeInterface, podInterfaceNamePrefix } = settings;
  if (detectLocalMode === 'BridgeInterface') return routed.name === podBridgeInterface;
  if (detectLocalMode !== 'InterfaceNamePrefix' || !podInterfaceNamePrefix) return false;
  return routed.name.startsWith(podInterfaceNamePrefix);
}

function whyNoXdp(link: Link, routed: Link): string | undefined {
  if (routed !== link) return `it is a port of ${routed.name}`;
  if (link.hardwareType === ETHERNET && (link.kind === '' || link.kind === 'veth')) return undefined;
  return 'it is neither an Ethernet NIC nor a veth';
}

function xdpConfigOf(
  link: Link,
  routed: Link,
  requested: Settings['xdp'],
  support: XdpSupport | undefined,
): XdpConfig {
  const unfit = whyNoXdp(link, routed);
  if (unfit) return { modes: [], reason: unfit };
  if (requested === 'generic') return { modes: ['generic'] };

  const isVeth = link.kind === 'veth';
  let reason: string | undefined;
  if (!support) reason = 'this kernel does not tell which devices transmit XDP frames';
  else if (!support.native) reason = 'its driver has no native XDP';
  // Many NIC drivers set up their XDP queues only once a program is attached, so a NIC is not asked beforehand.
  else if (isVeth && !support.transmits)
    reason = 'its peer takes no XDP frames without GRO or an XDP program';

  if (requested === 'native') return { modes: ['native'], reason };
  const fallback: XdpMode[] = isVeth ? ['generic'] : [];
  return { modes: reason ? fallback : ['native', ...fallback], reason };
}
