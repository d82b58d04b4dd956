// The devices and routes of the node that the packet tests simulate. The programs consult real routing and
// neighbour tables, but no hook is attached: a test hands each packet to the next hook itself.
import { writeFileSync } from 'node:fs';
import { DeviceKind } from '../../../dist/layout/layout.generated.js';
import { exec } from '../../lab/process.js';
import '../../lab/sandbox.js';

const POD_NAMESPACE = 'pods';
export const NARROW_MTU = 1300;
const POD_NAMESPACE_ID = 7;

const BY_NAME = {
  node: ['192.168.50.11', 'fd00:50::11'],
  router: ['192.168.50.1', 'fd00:50::1'],
  otherNode: ['192.168.50.12', 'fd00:50::12'],
  narrowNode: ['192.168.60.11', 'fd00:60::11'],
  outside: ['203.0.113.2', '2001:db8:e::2'],
  otherOutside: ['203.0.113.3', '2001:db8:e::3'],
  gateway: ['10.244.1.1', 'fd00:244:0:1::1'],
  client: ['10.244.1.10', 'fd00:244:0:1::10'],
  local: ['10.244.1.11', 'fd00:244:0:1::11'],
  otherPod: ['10.244.1.12', 'fd00:244:0:1::12'],
  remote: ['10.244.2.10', 'fd00:244:0:2::10'],
  otherRemote: ['10.244.2.11', 'fd00:244:0:2::11'],
  behindNarrow: ['10.244.3.10', 'fd00:244:0:3::10'],
  unreachable: ['10.244.4.10', 'fd00:244:0:4::10'],
  bridge: ['10.244.9.1', 'fd00:244:0:9::1'],
  bridgedClient: ['10.244.9.10', 'fd00:244:0:9::10'],
  bridgedLocal: ['10.244.9.11', 'fd00:244:0:9::11'],
  bridgedOther: ['10.244.9.12', 'fd00:244:0:9::12'],
  // A test run reads bytes 12 and 13 as the EtherType. In a frame without a link header those bytes are part of
  // the source address, so these addresses have the right EtherType there.
  tunnel: ['8.0.0.1', 'fd00:0:86dd::1'],
  tunnelClient: ['8.0.0.2', 'fd00:0:86dd::2'],
  tunnelBackend: ['8.0.0.3', 'fd00:0:86dd::3'],
  clusterIP: ['10.96.0.10', 'fd00:96::10'],
  otherClusterIP: ['10.96.0.11', 'fd00:96::11'],
  unallocated: ['10.96.9.9', 'fd00:96::9:9'],
  loadBalancer: ['198.51.100.10', '2001:db8:1b::10'],
};

const addressesIn = (index) =>
  Object.fromEntries(Object.entries(BY_NAME).map(([name, both]) => [name, both[index]]));

/** ADDRESSES[family].client and so on. */
export const ADDRESSES = { 4: addressesIn(0), 6: addressesIn(1) };

const { UPLINK, POD, BRIDGE, LOOPBACK } = DeviceKind;

/** A pod's veth has the same name as the pod's address. `own` names the node's own address on the device. */
const DEVICE_SPECS = {
  lo: { kind: LOOPBACK },
  eth0: { kind: UPLINK, own: 'node', subnet: true, neighbours: ['router', 'otherNode'] },
  narrow: { kind: UPLINK, own: 'narrowNode', routes: ['behindNarrow'], mtu: NARROW_MTU },
  tunnel: { kind: UPLINK, own: 'tunnel', routes: ['tunnelClient', 'tunnelBackend'], headerLength: 0 },
  client: { kind: POD, own: 'gateway', routes: ['client'] },
  local: { kind: POD, own: 'gateway', routes: ['local'] },
  otherPod: { kind: POD, own: 'gateway', routes: ['otherPod'] },
  cni0: { kind: BRIDGE, own: 'bridge', subnet: true },
  bridgedClient: { kind: POD, own: 'bridge', master: 'cni0' },
  bridgedLocal: { kind: POD, own: 'bridge', master: 'cni0' },
  bridgedOther: { kind: POD, own: 'bridge', master: 'cni0' },
};

const ifindexOf = (name) => (name === 'lo' ? 1 : 100 + Object.keys(DEVICE_SPECS).indexOf(name));
const macOf = (end, name) => Buffer.from([2, 0, 0, 0, end, ifindexOf(name)]);
const macText = (mac) => mac.toString('hex').match(/../g).join(':');

/** Each device has the fields of a struct device_link, and `peerMac`, the MAC address at its other end. */
export const DEVICES = Object.fromEntries(
  Object.entries(DEVICE_SPECS).map(([name, spec]) => [
    name,
    {
      headerLength: 14,
      ...spec,
      ifindex: ifindexOf(name),
      routedIfindex: ifindexOf(spec.master ?? name),
      peerNetns: spec.kind === POD ? POD_NAMESPACE_ID : -1,
      mac: name === 'lo' ? Buffer.alloc(6) : macOf(0, spec.master ?? name),
      peerMac: macOf(1, name),
    },
  ]),
);

function linkCommands(name, { kind, ifindex, master, mtu = 1500 }) {
  if (kind === LOOPBACK) return [];
  const peer = `veth peer name ${name} netns ${POD_NAMESPACE}`;
  const address = macText(macOf(0, name));
  return [
    `link add name ${name} index ${ifindex} address ${address} mtu ${mtu} type ${kind === BRIDGE ? 'bridge' : peer}`,
    `link set dev ${name} up ${master ? `master ${master}` : ''}`,
  ];
}

function addressCommands(name, { own, subnet, master, routes = [], neighbours = routes, peerMac }, family) {
  const at = ADDRESSES[family];
  const neighbour = (address, device) =>
    `neighbour add ${address} lladdr ${macText(peerMac)} dev ${device} nud permanent`;
  if (master) return [neighbour(at[name], master)];
  if (!own) return [];
  const prefix = subnet ? { 4: '/24', 6: '/64' }[family] : '';
  return [
    `address add ${at[own]}${prefix} dev ${name} ${family === 6 ? 'nodad' : ''}`,
    ...routes.map((host) => `route add ${at[host]} dev ${name}`),
    ...neighbours.map((host) => neighbour(at[host], name)),
  ];
}

const batch = (options, commands) =>
  exec(['ip', ...options, '-batch', '-'], { input: `${commands.flat(Infinity).join('\n')}\n` });

export async function buildNetwork() {
  writeFileSync('/proc/sys/net/ipv4/ip_forward', '1');
  writeFileSync('/proc/sys/net/ipv6/conf/all/forwarding', '1');
  const devices = Object.entries(DEVICES);
  await batch(
    [],
    [
      `netns add ${POD_NAMESPACE}`,
      `netns set ${POD_NAMESPACE} ${POD_NAMESPACE_ID}`,
      devices.map(([name, device]) => linkCommands(name, device)),
    ],
  );
  const peers = devices.filter(([, { kind }]) => kind !== BRIDGE);
  await batch(
    ['-netns', POD_NAMESPACE],
    peers.map(([name]) => `link set dev ${name} up`),
  );
  await batch(
    [],
    [4, 6].map((family) => [
      devices.map(([name, device]) => addressCommands(name, device, family)),
      `route add ${family === 4 ? '0.0.0.0/0' : '::/0'} via ${ADDRESSES[family].router}`,
      `route add unreachable ${ADDRESSES[family].unreachable}`,
    ]),
  );
}
