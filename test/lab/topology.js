import { existsSync } from 'node:fs';
import * as addressing from './addresses.js';
import { FLAVOURS } from './flavours.js';

// Cables, addresses and routes. The switch is a bridge in the sandbox's own namespace, beside the API server.

const SWITCH = 'br0';

const addressesOn = (device, ip) => [
  ...Object.values(ip).map((address) => `address add ${addressing.withPrefix(address)} dev ${device}`),
  `link set ${device} up`,
];

const routesVia = (destinations, gateway) =>
  Object.keys(gateway).map((family) => `route add ${destinations[family]} via ${gateway[family]}`);

function forward(host) {
  host.sysctl('net.ipv4.ip_forward', 1);
  host.sysctl('net.ipv6.conf.all.forwarding', 1);
}

export function setBridgeNetfilter(host, on) {
  if (!on && !existsSync('/proc/sys/net/bridge')) return;
  for (const table of ['iptables', 'ip6tables'])
    host.sysctl(`net.bridge.bridge-nf-call-${table}`, Number(on));
}

/** A veth pair. Each end has its own index, or the kernel would take up to a second to see the carrier. */
let nextIndex = 1000;
export const cable = (name, peerName, peerHost) =>
  `link add ${name} index ${nextIndex++} type veth peer name ${peerName} netns ${peerHost.name}`;

function wireSwitch(lab) {
  const plug = (host, device) => [
    cable(host.name, device, host),
    `link set ${host.name} master ${SWITCH} up`,
  ];
  setBridgeNetfilter(lab.switch, false);
  return lab.switch.configure(
    `link add ${SWITCH} address 02:00:00:00:00:fa type bridge mcast_snooping 0`,
    addressesOn(SWITCH, lab.switch.ip),
    plug(lab.rtr, 'eth0'),
    lab.nodes.map((node) => plug(node, node.uplink)),
  );
}

async function wireOutside(lab) {
  const { rtr, ext, n1 } = lab;
  const gateway = lab.only(addressing.OUTSIDE_NETWORK.host(1));
  forward(rtr);
  await rtr.configure(
    cable('eth1', 'eth0', ext),
    addressesOn('eth0', rtr.ip),
    addressesOn('eth1', gateway),
    routesVia(addressing.LOAD_BALANCER_RANGE.cidr, n1.ip),
    routesVia(addressing.EXTERNAL_IP_RANGE.cidr, n1.ip),
    // What has nowhere to go vanishes: an ICMP error would pass for a proxy's refusal.
    lab.families.map((family) => `route add blackhole ${addressing.EVERYWHERE[family]}`),
  );
  await ext.configure(
    addressesOn('eth0', ext.ip),
    Object.values(ext.otherIp).map(
      (address) => `address add ${addressing.withPrefix(address)} dev eth0 preferred_lft 0`,
    ),
    routesVia(addressing.EVERYWHERE, gateway),
  );
}

/** As in VirtualBox, each node has the same address on a link of its own, to a gateway that leads nowhere. */
async function wireNatAdapter(lab, node) {
  const gateway = lab.only(addressing.NAT_NETWORK.host(2));
  await lab.nat.configure(cable(node.name, 'eth0', node), addressesOn(node.name, gateway));
  await node.configure(
    addressesOn('eth0', lab.only(addressing.NAT_NETWORK.host(15))),
    routesVia(addressing.EVERYWHERE, gateway),
    routesVia(addressing.OUTSIDE_NETWORK.cidr, lab.rtr.ip),
  );
}

async function wireNode(lab, node) {
  const flavour = FLAVOURS[lab.flavour];
  const others = lab.nodes.filter((other) => other !== node);
  forward(node);
  setBridgeNetfilter(node, flavour.bridgeNetfilter ?? false);
  await node.configure(addressesOn(node.uplink, node.ip));
  if (flavour.natAdapter) await wireNatAdapter(lab, node);
  else await node.configure(routesVia(addressing.EVERYWHERE, lab.rtr.ip));
  for (const family of lab.families) await flavour.route(node, others, family);
  await node.installCniRules();
}

export async function wire(lab) {
  await wireSwitch(lab);
  await Promise.all([wireOutside(lab), ...lab.nodes.map((node) => wireNode(lab, node))]);
}

/** Empties the sandbox's own namespace, which outlives the lab. */
export async function unwire(lab) {
  const devices = (await lab.switch.links()).filter(({ ifname }) => ifname !== 'lo');
  await lab.switch.configure(
    devices.map(({ ifname }) => `link set ${ifname} group 1`),
    devices.length > 0 ? 'link delete group 1' : [],
  );
}
