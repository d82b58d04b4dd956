import { CLUSTER_CIDR, EVERYWHERE, inFamilies } from './addresses.js';

// What a CNI does on a node: its plugin's settings, routes to the other nodes' pods, and netfilter rules.

const MULTICAST = { 4: '224.0.0.0/4', 6: 'ff00::/8' };
const OVERLAY_MTU = 1430;
const TUNNEL = { 4: 'flannel.1', 6: 'flannel-v6.1' };

const tunnelMac = (node, family) => `02:00:00:00:0${family}:0${node.number}`;

function directRoutes(node, others, family) {
  return node.configure(
    others.map((other) => `route add ${other.pods.cidr[family]} via ${other.ip[family]}`),
  );
}

async function overlayRoutes(node, others, family) {
  const device = TUNNEL[family];
  const endpoint = (of) => of.pods.host(0)[family];
  await node.configure(
    `link add ${device} address ${tunnelMac(node, family)} mtu ${OVERLAY_MTU} ` +
      `type vxlan id 1 local ${node.ip[family]} dev ${node.uplink} dstport 8472 nolearning`,
    `address add ${endpoint(node)} dev ${device}`,
    `link set ${device} up`,
    others.map((other) => [
      `neighbour add ${endpoint(other)} lladdr ${tunnelMac(other, family)} dev ${device} nud permanent`,
      `route add ${other.pods.cidr[family]} via ${endpoint(other)} dev ${device} onlink`,
    ]),
  );
  const entries = others.map(
    (other) => `fdb add ${tunnelMac(other, family)} dev ${device} dst ${other.ip[family]}\n`,
  );
  await node.exec(['bridge', '-batch', '-'], { input: entries.join('') });
}

const kindRules = (node, family) => `
*nat
:KIND-MASQ-AGENT -
-A POSTROUTING -m addrtype ! --dst-type LOCAL -j KIND-MASQ-AGENT
-A KIND-MASQ-AGENT -d ${CLUSTER_CIDR[family]} -j RETURN
-A KIND-MASQ-AGENT -j MASQUERADE
COMMIT
`;

const bridgeRules = (node, family) => `
*nat
-A POSTROUTING -s ${node.pods.cidr[family]} ! -d ${CLUSTER_CIDR[family]} -j MASQUERADE
COMMIT
`;

function flannelRules(node, family) {
  const [cluster, local] = [CLUSTER_CIDR[family], node.pods.cidr[family]];
  return `
*nat
:FLANNEL-POSTRTG -
-A POSTROUTING -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
-A FLANNEL-POSTRTG -s ${local} -d ${cluster} -j RETURN
-A FLANNEL-POSTRTG -s ${cluster} -d ${local} -j RETURN
-A FLANNEL-POSTRTG ! -s ${cluster} -d ${local} -j RETURN
-A FLANNEL-POSTRTG -s ${cluster} ! -d ${MULTICAST[family]} -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG ! -s ${cluster} -d ${cluster} -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD -
-A FORWARD -j FLANNEL-FWD
-A FLANNEL-FWD -s ${cluster} -j ACCEPT
-A FLANNEL-FWD -d ${cluster} -j ACCEPT
COMMIT
`;
}

const BRIDGE = { type: 'bridge', bridge: 'cni0', isGateway: true };

export const FLAVOURS = {
  ptp: { plugin: { type: 'ptp' }, route: directRoutes, rules: kindRules },
  bridge: { plugin: { ...BRIDGE, hairpinMode: false }, route: directRoutes, rules: bridgeRules },
  vxlan: {
    plugin: { ...BRIDGE, hairpinMode: true, mtu: OVERLAY_MTU },
    route: overlayRoutes,
    rules: flannelRules,
    bridgeNetfilter: true,
    natAdapter: true,
  },
};

/** The configuration of a node's main CNI plugin. */
export function networkConfig(node) {
  const { flavour, families } = node.lab;
  return {
    ...FLAVOURS[flavour].plugin,
    ipam: {
      type: 'host-local',
      dataDir: `${node.directory}/ipam`,
      ranges: inFamilies(families, node.pods.cidr).map((subnet) => [{ subnet }]),
      routes: inFamilies(families, EVERYWHERE).map((dst) => ({ dst })),
    },
  };
}
