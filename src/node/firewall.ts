// veer writes no netfilter rule, but what others have written there can still break Services.
import { messageOf } from '../support/errors.js';
import { readLegacyChains } from './firewall-legacy.js';
import { readNftablesChains } from './firewall-nftables.js';

export interface Chain {
  readonly backend: 'nftables' | 'iptables-legacy';
  /** As nft spells it. */
  readonly family: 'ip' | 'ip6' | 'inet';
  readonly table: string;
  readonly name: string;
  /** It is on the forward hook, and its policy is to drop. */
  readonly dropsForwarded: boolean;
}

/** kube-proxy makes a chain for every endpoint, so readers keep only those that are asked for. */
export type ChainFilter = (chain: Chain) => boolean;

export interface FirewallFinding {
  readonly kind: 'forward-drop' | 'kube-proxy-rules' | 'unreadable';
  readonly problem: string;
  readonly fix: string;
}

/** Each mode has one such chain in a table. The kubelet's own KUBE- chains have other names. */
function isKubeProxyChain({ table, name }: Chain): boolean {
  return name === (table === 'kube-proxy' ? 'services' : 'KUBE-SERVICES');
}

function listTables(chains: readonly Chain[]): string {
  return [...new Set(chains.map(({ backend, family, table }) => `${backend} ${family} ${table}`))].join(', ');
}

function forwardDrop(chain: Chain): FirewallFinding {
  return {
    kind: 'forward-drop',
    problem: `chain ${chain.name} in ${listTables([chain])} has the policy DROP, and unlike kube-proxy veer adds no rule that lets Service traffic past it`,
    fix: 'unless the CNI does so, accept forwarded traffic to and from the pod CIDR there, or set the policy to ACCEPT',
  };
}

function kubeProxyRules(chains: readonly Chain[]): FirewallFinding {
  return {
    kind: 'kube-proxy-rules',
    problem: `kube-proxy's rules are on this node, in ${listTables(chains)}`,
    fix: 'once kube-proxy is gone, remove them as docs/migration.md shows; "kube-proxy --cleanup" alone can hang the connections opened under it',
  };
}

/** Reads both netfilter backends of this network namespace, with no iptables or nft program. It never rejects. */
export async function inspectFirewall(): Promise<FirewallFinding[]> {
  const wanted: ChainFilter = (chain) => chain.dropsForwarded || isKubeProxyChain(chain);
  const chains: Chain[] = [];
  const findings: FirewallFinding[] = [];
  for (const [backend, read] of Object.entries({
    nftables: readNftablesChains,
    'iptables-legacy': readLegacyChains,
  })) {
    try {
      chains.push(...(await read(wanted)));
    } catch (error) {
      const problem = `the ${backend} rules could not be checked (${messageOf(error)})`;
      findings.push({ kind: 'unreadable', problem, fix: 'run as root with CAP_NET_ADMIN' });
    }
  }
  findings.push(...chains.filter((chain) => chain.dropsForwarded).map(forwardDrop));
  const leftovers = chains.filter(isKubeProxyChain);
  if (leftovers.length > 0) findings.push(kubeProxyRules(leftovers));
  return findings;
}
