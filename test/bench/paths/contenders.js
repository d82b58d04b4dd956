// Each contender has two nodes of its own in the one lab, so that a round can take them all in turn within a second.
import { until } from '../../lab/wait.js';

export const CONNECTIONS_PORT = 7000;
/** A port of its own, so that no state of the other connections is in the way. */
export const CLOSING_PORT = 7001;
export const IPERF_PORT = 5201;
export const DATAGRAM_PORT = 8080;
/** Every measuring process runs here, client and server alike. */
export const PINNED = ['taskset', '-c', '1'];

export const CONTENDERS = {
  none: { label: 'no proxy', proxy: 'none' },
  iptables: { label: 'kube-proxy iptables', proxy: 'iptables' },
  nftables: { label: 'kube-proxy nftables', proxy: 'nftables' },
  veer: { label: 'veer', proxy: 'veer' },
  stack: { label: 'veer --shortcuts=false', proxy: 'veer', flags: ['--shortcuts=false'] },
  fast: { label: 'veer --fast-forward', proxy: 'veer', flags: ['--fast-forward'] },
  xdp: {
    label: 'veer --fast-forward --xdp=native',
    proxy: 'veer',
    flags: ['--fast-forward', '--xdp=native'],
    only: ['outside-remote'],
  },
  crowded: {
    label: 'veer, 50,000 Services and 500,000 flows',
    proxy: 'veer',
    flags: ['--max-flows=1000000'],
    only: ['pod-local'],
    crowded: true,
  },
};

const TCP_PORTS = [CONNECTIONS_PORT, CLOSING_PORT, IPERF_PORT];
const PORTS = [
  ...TCP_PORTS.map((port) => ({ port, targetPort: port })),
  { port: DATAGRAM_PORT, targetPort: DATAGRAM_PORT, protocol: 'UDP' },
];

/** Few ports, so that each new connection replaces an old one, and the cost of removing state is measured too. */
export const reusePorts = (host) => host.sysctl('net.ipv4.ip_local_port_range', '40000 41023');

async function addServer(lab, name, node, connections) {
  const pod = await lab.addPod(name, node);
  reusePorts(pod);
  for (const port of [CONNECTIONS_PORT, CLOSING_PORT]) pod.spawn([...PINNED, connections, 'serve', port]);
  pod.spawn([...PINNED, 'iperf3', '--server', '--port', IPERF_PORT]);
  await until(`the servers of ${name}`, async () => {
    const { stdout } = await pod.exec(['ss', '-Hltn']);
    return TCP_PORTS.every((port) => stdout.includes(`:${port} `));
  });
  return { pod, service: await lab.service(name, { type: 'NodePort', ports: PORTS, endpoints: [pod] }) };
}

export async function setUpContender(lab, name, index, connections) {
  const { proxy, flags } = CONTENDERS[name];
  const [entry, other] = lab.nodes.slice(index * 2, index * 2 + 2);
  const client = await lab.addPod(`${name}-client`, entry, { serve: false });
  [client, entry].forEach(reusePorts);
  const near = await addServer(lab, `${name}-near`, entry, connections);
  const far = await addServer(lab, `${name}-far`, other, connections);
  if (proxy === 'none') await lab.routeTo(entry, near.pod.ip, far.pod.ip);
  // Only the entry node has socket hooks: each set of them sees every connect in the lab.
  await lab.useProxy(proxy, { nodes: [entry], flags });
  await lab.useProxy(proxy, {
    nodes: [other],
    flags: flags?.filter((flag) => !/xdp|max-flows/.test(flag)),
    cgroupRoot: false,
  });
  return { name, ...CONTENDERS[name], entry, client, near, far };
}
