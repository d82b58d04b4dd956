// Advice for a node that migrates from kube-proxy: stale rules that it has left behind, and forward chains
// that drop Service traffic once its accept rules are gone.
import { RegionDevice } from '../../layout/layout.generated.js';
import { cidrContains, FAMILIES, familyOf, type Family } from '../../support/address.js';
import { hookConfigOf } from '../devices/hook-config.js';
import type { NetworkView } from '../devices/view.js';
import { overlap, type Box } from './boxes.js';
import { forwardedHookPoints } from './traversal.js';
import { nodeContextOf } from './node-context.js';
import { only, rangeOf, sizeOf, union } from './ranges.js';
import { describeChain, describeHit } from './regions.js';
import { Trait, type Chain, type Ruleset } from './rules.js';
import { Walker, type Hit } from './walk.js';

export interface Advice {
  readonly problem: string;
  readonly fix: string;
}

const TCP = only(6);

export const hasMostPorts = ({ backendPort }: Box): boolean => sizeOf(backendPort) > 32_768n;

/** Whether the hit is a chain's policy, or a drop that matches on no more than the family and the protocol. */
export const isDefault = ({ rule }: Hit): boolean =>
  !rule ||
  (rule.action.kind === 'drop' &&
    rule.matches.every(
      (match) => match.kind === 'family' || (match.kind === 'value' && match.field === 'protocol'),
    ));

export function kubeProxyRules({ kubeProxyTables }: Ruleset): Advice[] {
  if (kubeProxyTables.length === 0) return [];
  return [
    {
      problem: `kube-proxy's rules are on this node, in ${kubeProxyTables.join(', ')}`,
      fix: 'once kube-proxy is gone, remove them as docs/migration.md shows; "kube-proxy --cleanup" alone can hang the connections opened under it',
    },
  ];
}

/** Advice for such a chain must use iptables: iptables-nft cannot list its tables once nft has written to them. */
function isIptables({ backend, family, table, name }: Chain): boolean {
  return (
    backend === 'iptables-legacy' ||
    (/^ip6?$/.test(family) && /^(raw|mangle|nat|filter|security)$/.test(table) && name === name.toUpperCase())
  );
}

/** In iptables mode, kube-proxy puts accept rules at the top of these chains. */
export const isOpenedByKubeProxy = (chain: Chain): boolean => isIptables(chain) && chain.table === 'filter';

const programFor = ({ backend, table }: Chain, family: Family): string =>
  `${family === 'IPv4' ? 'iptables' : 'ip6tables'}${backend === 'nftables' ? '' : '-legacy'} -t ${table}`;

/**
 * The iptables or nft command that adds `rule` just before the hit's rule, or just before a drop policy, so
 * that the earlier rules still apply.
 */
export function commandFor(
  { chain, rule: before }: Pick<Hit, 'chain' | 'rule'>,
  of: Family,
  rule: { iptables: string; nft: string },
): string {
  const { family, table, name } = chain;
  const isLast = !before && chain.hook?.policy === 'drop';
  if (isIptables(chain)) {
    const position = isLast ? `-A ${name}` : `-I ${name} ${before ? chain.positionOf(before.id) : 1}`;
    return `${programFor(chain, of)} ${position} ${rule.iptables}`;
  }
  return `nft ${isLast ? 'add' : 'insert'} rule ${family} ${table} ${name}${before ? ` position ${before.id}` : ''} ${rule.nft}`;
}

export interface ForwardDrop extends Advice {
  /** In iptables mode, kube-proxy's own rules let these flows pass. */
  readonly wasPassed: boolean;
}

/** The suggested rule goes as late as it can, so that a NetworkPolicy still applies. */
function forwardDrop(chain: Chain, family: Family, hit: Hit): ForwardDrop {
  const { rule } = hit;
  const cause = rule ? `ends in ${describeHit(hit)}, which drops` : 'has the policy DROP, which stops';
  const problem = `${describeChain(chain)} ${cause} ${family} traffic for pods`;
  if (!isOpenedByKubeProxy(chain)) {
    const fix = 'if Services should pass, have the chain accept established connections and those with DNAT';
    return { wasPassed: false, problem: `${problem}, as it does under kube-proxy`, fix };
  }
  const command = commandFor({ chain, rule: hit.baseRule }, family, {
    iptables: '-m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT',
    nft: '',
  });
  return {
    wasPassed: true,
    problem: `${problem}; unlike kube-proxy, veer adds no rule to accept it`,
    fix:
      `run "${command}", and save that rule with the rest of the firewall;` +
      " unlike kube-proxy's, it also passes host ports, other tools' DNAT and Services with a Local traffic policy",
  };
}

/**
 * In iptables mode, kube-proxy accepts the flows that it masquerades, and their replies. This finds the
 * forward chains that drop such flows by default without kube-proxy:
 * to most ports of a pod, or to one of the `services`.
 */
export async function forwardDrops(
  ruleset: Ruleset,
  view: NetworkView,
  services: readonly Partial<Box>[] = [],
): Promise<ForwardDrop[]> {
  const nodeContext = nodeContextOf(view);
  const podRanges = view.settings.clusterCidrs.length > 0 ? view.settings.clusterCidrs : view.podCidrs;
  // Another tool's bridge, such as Docker's, carries no Service's traffic.
  const carriesNoServices = (ifindex: number): boolean => {
    const { kind } = hookConfigOf(view.devices.links.get(ifindex)!, view);
    const ports = [...view.devices.portsOf(ifindex)].map((port) => view.devices.links.get(port)!);
    const isPodAddress = ({ address }: { address: string }): boolean =>
      podRanges.some((cidr) => cidrContains(cidr, address));
    if (kind !== 'bridge') return kind === 'ignored' || kind === 'loopback';
    return (
      podRanges.length > 0 &&
      !view.devices.addressesOf(ifindex).some(isPodAddress) &&
      ports.every((port) => hookConfigOf(port, view).kind !== 'uplink')
    );
  };
  const outDevices = nodeContext.devices.filter(({ ifindex }) => !carriesNoServices(ifindex));
  const keys = outDevices.map(({ ifindex, isPod }) => (isPod ? RegionDevice.POD : ifindex));
  const device = union((keys.length > 0 ? keys : [RegionDevice.POD]).flatMap(only));
  const walker = new Walker(ruleset, { ...nodeContext, outDevices, ipset: () => undefined }, () => undefined);

  const found: ForwardDrop[] = [];
  for (const family of FAMILIES) {
    const pods = podRanges.filter(({ address }) => familyOf(address) === family);
    if (podRanges.length > 0 && pods.length === 0) continue;
    const toPods = { protocol: TCP, ...(pods.length > 0 && { backend: union(pods.map(rangeOf)) }) };
    const isLost = (box: Box): boolean =>
      (overlap(box, toPods).length > 0 && hasMostPorts(box)) ||
      services.some((service) => overlap(box, service).length > 0);
    const chains = new Map<Chain, Hit>();
    for (const point of forwardedHookPoints({ family, chains: ruleset.baseChains, nodeContext })) {
      if (point.hook.name !== 'forward') continue;
      const flows = overlap(point.flows, { device, masquerades: only(1) });
      const hits = await walker.search(point.chain, flows, {
        view: point.view('kubeProxy', 'new'),
        traits: Trait.STOPS,
      });
      const last = hits.find((hit) => hit.sure && isDefault(hit) && isLost(hit.box));
      if (last) chains.set(point.chain, last);
    }
    for (const [chain, hit] of chains) found.push(forwardDrop(chain, family, hit));
  }
  return found;
}

export async function staleRulesIn(ruleset: Ruleset, view: NetworkView): Promise<Advice[]> {
  const drops = await forwardDrops(ruleset, view);
  return [...drops.filter(({ wasPassed }) => wasPassed), ...kubeProxyRules(ruleset)];
}
