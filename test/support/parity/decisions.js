// What a node decides for a new flow. Plain data and one function, so that tests without a lab can use them.

/** Seen from the deciding node. A remote pod arrives by an uplink with its own address. */
export const SOURCES = ['local pod', 'remote pod', 'node', 'outside'];
const FRONTENDS = ['clusterIP', 'nodePort', 'externalIP', 'loadBalancerIP'];

/** Where a Service's ready endpoints are. */
export const PLACEMENTS = {
  'here and elsewhere': ['local', 'remote'],
  elsewhere: ['remote'],
  nowhere: [],
};

/** The sources that each detect-local mode treats as pods. */
const PODS = {
  ClusterCIDR: ['local pod', 'remote pod'],
  NodeCIDR: ['local pod'],
  BridgeInterface: ['local pod'],
  InterfaceNamePrefix: ['local pod'],
  none: [],
};

/** The internal policy governs the cluster IP, and the external one all other frontends. */
const DECISIONS = [
  { to: 'clusterIP', policy: 'Cluster', from: 'pod', set: 'cluster', masquerade: false },
  { to: 'clusterIP', policy: 'Cluster', from: 'node', set: 'cluster', masquerade: true },
  { to: 'clusterIP', policy: 'Cluster', from: 'outside', set: 'cluster', masquerade: true },
  { to: 'clusterIP', policy: 'Local', from: 'pod', set: 'local', masquerade: false },
  { to: 'clusterIP', policy: 'Local', from: 'node', set: 'local', masquerade: true },
  { to: 'clusterIP', policy: 'Local', from: 'outside', set: 'local', masquerade: true },
  { to: 'external', policy: 'Cluster', from: 'pod', set: 'cluster', masquerade: true },
  { to: 'external', policy: 'Cluster', from: 'node', set: 'cluster', masquerade: true },
  { to: 'external', policy: 'Cluster', from: 'outside', set: 'cluster', masquerade: true },
  { to: 'external', policy: 'Local', from: 'pod', set: 'cluster', masquerade: false },
  { to: 'external', policy: 'Local', from: 'node', set: 'cluster', masquerade: true },
  { to: 'external', policy: 'Local', from: 'outside', set: 'local', masquerade: false },
];

/**
 * Gives 'refused', 'dropped', or the backends that can be reached, each as `{ place, masquerade }`.
 * `place` is 'local' or 'remote'. Where kube-proxy masquerades otherwise than veer, `kubeProxyMasquerade` says how.
 */
export function decide({ source, frontend, internal, external, placement }, options = {}) {
  const { detectLocal = 'ClusterCIDR', masqueradeAll = false } = options;
  if (PLACEMENTS[placement].length === 0) return 'refused';

  const from = PODS[detectLocal].includes(source) ? 'pod' : source === 'node' ? 'node' : 'outside';
  const [to, policy] = frontend === 'clusterIP' ? ['clusterIP', internal] : ['external', external];
  const row = DECISIONS.find((each) => each.to === to && each.policy === policy && each.from === from);
  const places = PLACEMENTS[placement].filter((place) => row.set === 'cluster' || place === 'local');
  if (places.length === 0) return 'dropped';

  let { masquerade } = row;
  if (to === 'clusterIP' && detectLocal === 'none') masquerade = false;
  if (to === 'clusterIP' && masqueradeAll) masquerade = true;
  return places.map((place) => {
    const passesThrough = place === 'remote' && ['remote pod', 'outside'].includes(source);
    return passesThrough && !masquerade
      ? { place, masquerade: true, kubeProxyMasquerade: false }
      : { place, masquerade };
  });
}

/** Every Service that the table tells apart, as `{ internal, external, placement }`. */
export const SERVICES = Object.keys(PLACEMENTS).flatMap((placement) =>
  ['Cluster', 'Local'].flatMap((internal) =>
    ['Cluster', 'Local'].map((external) => ({ internal, external, placement })),
  ),
);

/** Every query to `decide` about one of SERVICES. */
export const questionsAbout = (service) =>
  SOURCES.flatMap((source) => FRONTENDS.map((frontend) => ({ ...service, source, frontend })));
