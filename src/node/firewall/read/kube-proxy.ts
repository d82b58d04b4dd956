// The names of kube-proxy's own chains, in its iptables, IPVS and nftables modes.

export const KUBE_PROXY_TABLE = 'kube-proxy';

/** kube-proxy has such a chain for each Service or endpoint, so these chains are not read at all. */
export const SERVICE_CHAIN_PREFIXES = [
  'KUBE-SVC-',
  'KUBE-SVL-',
  'KUBE-SEP-',
  'KUBE-EXT-',
  'KUBE-FW-',
  'KUBE-XLB-',
];
const NFTABLES_SERVICE_CHAIN = /^(service|endpoint|external|firewall)-[A-Z0-9]{8}-/;

/** These show that kube-proxy has rules in a table. */
const IDENTIFYING_CHAINS = new Set([
  'KUBE-SERVICES',
  'KUBE-EXTERNAL-SERVICES',
  'KUBE-NODEPORTS',
  'KUBE-PROXY-FIREWALL',
  'KUBE-FORWARD',
  'KUBE-NODE-PORT',
  'KUBE-LOAD-BALANCER',
  'KUBE-SOURCE-RANGES-FIREWALL',
  'KUBE-IPVS-FILTER',
  'KUBE-IPVS-OUT-FILTER',
]);

/** These do not show that kube-proxy has rules: the canary is empty, and older kubelets make the other two. */
const OTHER_CHAINS = new Set(['KUBE-PROXY-CANARY', 'KUBE-POSTROUTING', 'KUBE-MARK-MASQ']);

export function isServiceChain(table: string, chain: string): boolean {
  if (table === KUBE_PROXY_TABLE) return NFTABLES_SERVICE_CHAIN.test(chain);
  return SERVICE_CHAIN_PREFIXES.some((prefix) => chain.startsWith(prefix));
}

export const showsKubeProxy = (table: string, chain: string): boolean =>
  table === KUBE_PROXY_TABLE || IDENTIFYING_CHAINS.has(chain);

/** Whether a chain that is read is kube-proxy's. Its rules then count only towards whether conntrack is on. */
export const isKubeProxyChain = (table: string, chain: string): boolean =>
  showsKubeProxy(table, chain) || OTHER_CHAINS.has(chain);
