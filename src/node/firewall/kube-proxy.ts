// What a node may miss or keep of kube-proxy's own rules.
import { RegionDevice } from '../../dataplane/layout.generated.js';
import {
  cidrContains,
  FAMILIES,
  familyOf,
  formatCidr,
  type Cidr,
  type Family,
} from '../../support/address.js';
import { planDevice } from '../plan.js';
import type { NetworkView } from '../view.js';
import { overlap, type Box } from './boxes.js';
import { forwardedStops } from './journeys.js';
import { nodeFactsOf } from './node-facts.js';
import { only, rangeOf, union } from './ranges.js';
import { describeChain } from './regions.js';
import { Trait, type Chain, type Ruleset } from './rules.js';
import { Walker } from './walk.js';

export interface Advice {
  readonly problem: string;
  readonly fix: string;
}

const TCP = only(6);

const hasMostPorts = ({ backendPort }: Box): boolean =>
  backendPort.reduce((count, [first, last]) => count + last - first + 1n, 0n) > 32_768n;

export function kubeProxyRules({ kubeProxyTables }: Ruleset): Advice[] {
  if (kubeProxyTables.length === 0) return [];
  return [
    {
      problem: `kube-proxy's rules are on this node, in ${kubeProxyTables.join(', ')}`,
      fix: 'once kube-proxy is gone, remove them as docs/migration.md shows; "kube-proxy --cleanup" alone can hang the connections opened under it',
    },
  ];
}

/** The command that adds a rule to that chain, given in the words of both tools. */
export function commandFor(
  { backend, family, table, name }: Chain,
  of: Family,
  place: 'first' | 'last',
  rule: { iptables: string; nft: string },
): string {
  // iptables-nft cannot list its tables once nft has written to them.
  const isIptables =
    backend === 'iptables-legacy' ||
    (/^ip6?$/.test(family) &&
      /^(raw|mangle|nat|filter|security)$/.test(table) &&
      name === name.toUpperCase());
  if (!isIptables)
    return `nft ${place === 'first' ? 'insert' : 'add'} rule ${family} ${table} ${name} ${rule.nft}`;
  const program = `${of === 'IPv4' ? 'iptables' : 'ip6tables'}${backend === 'nftables' ? '' : '-legacy'}`;
  return `${program} -t ${table} ${place === 'first' ? '-I' : '-A'} ${name} ${rule.iptables}`;
}

function forwardDrop(chain: Chain, family: Family, pods: readonly Cidr[]): Advice {
  const range = pods[0] ? formatCidr(pods[0]) : 'POD_CIDR';
  const ip = family === 'IPv4' ? 'ip' : 'ip6';
  const commands = [
    { iptables: `-d ${range} -j ACCEPT`, nft: `${ip} daddr ${range} accept` },
    { iptables: `-s ${range} -j ACCEPT`, nft: `${ip} saddr ${range} accept` },
  ].map((rule) => `"${commandFor(chain, family, 'last', rule)}"`);
  return {
    problem: `${describeChain(chain)} has the policy DROP, and no rule there accepts ${family} traffic for pods; unlike kube-proxy, veer adds none`,
    fix: `run ${commands.join(' and ')}, and save those rules with the rest of the firewall`,
  };
}

/**
 * In iptables mode, kube-proxy accepts the flows that it masquerades, and their replies. This finds the forward
 * chains whose policy drops those without it: on most ports of a pod, or for one of the `services`.
 */
export async function forwardDrops(
  ruleset: Ruleset,
  view: NetworkView,
  services: readonly Partial<Box>[] = [],
): Promise<Advice[]> {
  const facts = nodeFactsOf(view);
  const podRanges = view.settings.clusterCidrs.length > 0 ? view.settings.clusterCidrs : view.podCidrs;
  // Another tool's bridge, such as Docker's, carries no Service's traffic.
  const isAside = (ifindex: number): boolean => {
    const { kind } = planDevice(view.devices.links.get(ifindex)!, view);
    const ports = [...view.devices.portsOf(ifindex)].map((port) => view.devices.links.get(port)!);
    const isPods = ({ address }: { address: string }): boolean =>
      podRanges.some((cidr) => cidrContains(cidr, address));
    if (kind !== 'bridge') return kind === 'ignored' || kind === 'loopback';
    return (
      podRanges.length > 0 &&
      !view.devices.addressesOf(ifindex).some(isPods) &&
      ports.every((port) => planDevice(port, view).kind !== 'uplink')
    );
  };
  const outDevices = facts.devices.filter(({ ifindex }) => !isAside(ifindex));
  const keys = outDevices.map(({ ifindex, isPod }) => (isPod ? RegionDevice.POD : ifindex));
  const device = union((keys.length > 0 ? keys : [RegionDevice.POD]).flatMap(only));
  const walker = new Walker(ruleset, { ...facts, outDevices, ipset: () => undefined }, () => undefined);

  const found: Advice[] = [];
  for (const family of FAMILIES) {
    const pods = podRanges.filter(({ address }) => familyOf(address) === family);
    if (podRanges.length > 0 && pods.length === 0) continue;
    const toPods = { protocol: TCP, ...(pods.length > 0 && { backend: union(pods.map(rangeOf)) }) };
    const isLost = (box: Box): boolean =>
      (overlap(box, toPods).length > 0 && hasMostPorts(box)) ||
      services.some((service) => overlap(box, service).length > 0);
    const chains = new Set<Chain>();
    for (const stop of forwardedStops({ family, chains: ruleset.baseChains, sources: facts.sources })) {
      if (stop.hook.name !== 'forward' || stop.hook.policy !== 'drop') continue;
      const flows = overlap(stop.flows, { device, masquerades: only(1) });
      const hits = await walker.search(stop.chain, flows, {
        view: stop.view('kubeProxy', 'new'),
        traits: Trait.STOPS,
      });
      if (hits.some(({ rule, sure, box }) => !rule && sure && isLost(box))) chains.add(stop.chain);
    }
    for (const chain of chains) found.push(forwardDrop(chain, family, pods));
  }
  return found;
}

export async function leftoversIn(ruleset: Ruleset, view: NetworkView): Promise<Advice[]> {
  return [...(await forwardDrops(ruleset, view)), ...kubeProxyRules(ruleset)];
}
