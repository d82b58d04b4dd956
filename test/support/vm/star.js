// One node with two pods, and a machine at the far end of each of several kinds of link.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { EVERYWHERE, NODE_NETWORK, withPrefix } from '../../lab/addresses.js';
import { Host } from '../../lab/host.js';
import { Node } from '../../lab/node.js';
import * as objects from '../../lab/objects.js';
import { exec } from '../../lab/process.js';
import { SCRATCH } from '../../lab/sandbox.js';
import { cable } from '../../lab/topology.js';
import { serveObjects } from './fixed-api.js';

export const PROTOCOLS = ['tcp', 'udp', 'sctp'];
/** For one probe among dozens on an emulated CPU. */
export const TIMEOUT = 20_000;

const BACKEND_PORT = 8080;
const PORTS = PROTOCOLS.map((name) => ({ port: 80, targetPort: BACKEND_PORT, protocol: name.toUpperCase() }));

/** The commands that make the device `name` on top of the veth `below`, at one end. */
export const LINKS = {
  veth: undefined,
  vlan: ({ name, below }) => `link add ${name} link ${below} type vlan id 7`,
  bond: ({ name, below }) => [
    `link add ${name} type bond mode active-backup`,
    ...['down', `master ${name}`].map((change) => `link set ${below} ${change}`),
  ],
  ipip: ({ name, here, there }) => `link add ${name} type ipip local ${here} remote ${there}`,
  vxlan: ({ name, here, there }) =>
    `link add ${name} type vxlan id 7 local ${here} remote ${there} dstport 4789`,
  wireguard: ({ name }) => `link add ${name} type wireguard`,
};
export const LINK_KINDS = Object.keys(LINKS);

export const addressesOn = (device, ip) => [
  ...Object.values(ip).map((address) => `address add ${withPrefix(address)} dev ${device}`),
  `link set ${device} up`,
];
export const defaultRoutes = (gateway) =>
  Object.keys(gateway).map((family) => `route add ${EVERYWHERE[family]} via ${gateway[family]}`);

export async function joinWireGuard(name, ends) {
  for (const end of ends) {
    end.keyFile = join(SCRATCH, `${end.host.name}.key`);
    const { stdout: key } = await exec(['wg', 'genkey']);
    writeFileSync(end.keyFile, key, { mode: 0o600 });
    end.publicKey = (await exec(['wg', 'pubkey'], { input: key })).stdout.trim();
  }
  for (const [end, other] of [ends, ends.toReversed()]) {
    const peer = [
      'peer',
      other.publicKey,
      'endpoint',
      `${end.there}:51820`,
      'allowed-ips',
      Object.values(EVERYWHERE).join(),
    ];
    await end.host.exec(['wg', 'set', name, 'listen-port', 51820, 'private-key', end.keyFile, ...peer]);
  }
}

/** A machine named after its link. `gateway` is the node's address there. */
async function addMachine(node, kind, number) {
  const host = await new Host(kind).create();
  const onLink = (last) => ({
    4: `10.${number}.0.${last}`,
    ...(kind !== 'ipip' && { 6: `fd0${number}::${last}` }),
  });
  [host.gateway, host.ip] = kind === 'veth' ? [node.ip, NODE_NETWORK.host(1)] : [onLink(1), onLink(2)];
  const [name, below] = [`to-${kind}`, LINKS[kind] ? `below-${number}` : `to-${kind}`];
  const [near, far] = [1, 2].map((last) => `172.16.${number}.${last}`);
  const ends = [
    { host: node, ip: host.gateway, here: near, there: far },
    { host, ip: host.ip, here: far, there: near },
  ];
  await node.configure(cable(below, below, host));
  for (const end of ends) {
    const underlay = kind === 'bond' ? {} : { 4: end.here };
    const lower = LINKS[kind] ? [addressesOn(below, underlay), LINKS[kind]({ name, below, ...end })] : [];
    await end.host.configure(lower, addressesOn(name, end.ip));
  }
  if (kind === 'wireguard') await joinWireGuard(name, ends);
  await host.configure(defaultRoutes(host.gateway));
  if (kind === 'veth') await node.configure(defaultRoutes(host.ip));
  return host;
}

/** Routed, as the ptp plugin does it. */
export async function addPod(node, name, number) {
  const pod = await new Host(name).create();
  const gateway = node.pods.host(1);
  pod.ip = node.pods.host(number);
  await node.configure(
    cable(name, 'eth0', pod),
    `link set ${name} up`,
    [4, 6].map((family) => [
      `address add ${gateway[family]} dev ${name}`,
      `route add ${pod.ip[family]} dev ${name}`,
    ]),
  );
  await pod.configure(
    'link set eth0 up',
    [4, 6].map((family) => [
      `address add ${pod.ip[family]} dev eth0`,
      `route add ${gateway[family]} dev eth0`,
    ]),
    defaultRoutes(gateway),
  );
  return pod;
}

/** Returns the API objects of a NodePort Service for the host, and sets `host.service`. */
export function publish(host, nodeName, number, { annotations, ports = PORTS } = {}) {
  const families = Object.keys(host.ip);
  const addresses = { 4: `10.96.0.${number}`, 6: `fd00:96::${number}` };
  const clusterIP = Object.fromEntries(families.map((family) => [family, addresses[family]]));
  const nodePort = 30000 + number;
  host.service = { clusterIP, nodePort };
  return [
    objects.service(host.name, {
      type: 'NodePort',
      annotations,
      clusterIP: clusterIP[4],
      clusterIPs: Object.values(clusterIP),
      ipFamilies: families.map((family) => `IPv${family}`),
      ports: ports.map((port) => ({ ...port, nodePort })),
    }),
    ...families.map((family) =>
      objects.endpointSlice(host.name, {
        ports: objects.slicePorts(ports),
        endpoints: [{ address: host.ip[family], nodeName }],
      }),
    ),
  ];
}

/** A node that forwards, and has no devices yet. */
export async function createNode(number) {
  const lab = { flavour: 'ptp', families: [4, 6], only: (entry) => entry, setXdpReady() {} };
  const node = await new Node(lab, number).create();
  node.sysctl('net.ipv4.ip_forward', 1);
  node.sysctl('net.ipv6.conf.all.forwarding', 1);
  return node;
}

export async function startAgent(node, server, { flags = [], timeout = 300_000, ...options }) {
  // Reading a kubeconfig takes a large library, which is slow to load here.
  const access = { kubeconfig: false, flags: [`--master=${server}`, ...flags] };
  await node.startVeer({ ...options, ...access, ready: false });
  await node.ready({ timeout, interval: 500 });
}

/** `kinds` starts with 'veth', the node's default route. Every host but the client is the backend of a Service. */
export async function buildStar(kinds) {
  const node = await createNode(1);
  const [client, pod] = [await addPod(node, 'client', 10), await addPod(node, 'pod', 11)];
  const machines = [];
  for (const kind of kinds) machines.push(await addMachine(node, kind, machines.length + 1));

  const backends = [pod, ...machines];
  for (const host of backends) await host.serve(BACKEND_PORT, { protocols: PROTOCOLS });
  const services = backends.flatMap((host, index) =>
    publish(host, host === pod ? node.name : 'n2', index + 1),
  );
  const server = await serveObjects(node, [node.object, ...services]);

  const hosts = [node, client, ...backends];
  return {
    node,
    client,
    pod,
    machines,
    hosts,
    startVeer: (options) => startAgent(node, server, options),
    close: () => Promise.all(hosts.map((host) => host.destroy())),
  };
}

/** A wrapper that leaves the agent only the capabilities that the chart grants. */
export const CONFINED = ['setpriv', '--bounding-set=-all,+bpf,+net_admin,+perfmon,+sys_admin'];
/** The same with `grantSysAdmin: false`, which is also what the first release's chart granted. */
export const WITHOUT_SYS_ADMIN = ['setpriv', '--bounding-set=-all,+bpf,+net_admin,+perfmon'];

/** The paths of assertPaths from `from` to the Service of `backend`: its node port on `gateway`, or else its cluster IP. */
export function pathsTo(backend, from, gateway) {
  const { clusterIP, nodePort } = backend.service;
  const families = Object.keys(clusterIP).filter((family) => from.ip[family]);
  return families.map((family) => ({
    from,
    to: { [family]: (gateway ?? clusterIP)[family] },
    port: gateway ? nodePort : 80,
    reaches: backend,
    // Keeps an SCTP association to one address.
    source: from.ip[family],
    timeout: TIMEOUT,
  }));
}
