// Two nodes and an outside client on one bridge. The second node has the backend of Services that ask for the tunnel.
import { NODE_NETWORK } from '../../lab/addresses.js';
import { Host } from '../../lab/host.js';
import { cable } from '../../lab/topology.js';
import { MODES } from '../agent/tunnel.js';
import { each } from '../concurrency.js';
import { serveObjects } from './fixed-api.js';
import {
  addPod,
  addressesOn,
  CONFINED,
  createNode,
  defaultRoutes,
  joinWireGuard,
  LINKS,
  publish,
  startAgent,
} from './star.js';

const ECHO_PORT = 8080;
export const INBOX_PORT = 8081;
/** Both agents have their programs verified at once. */
const START_MS = 20 * 60_000;

/** Makes the nodes reach each other by a new device, which is named after its kind. The others run over the VLAN. */
async function relink(nodes, kind) {
  const subnet = { vlan: 1, wireguard: 2, vxlan: 3 }[kind];
  const onLink = ({ number }) => ({ 4: `172.16.${subnet}.${number}`, 6: `fd0${subnet}::${number}` });
  const name = `by-${kind}`;
  const ends = [nodes, nodes.toReversed()].map(([host, other]) => ({
    host,
    other,
    here: `172.16.1.${host.number}`,
    there: `172.16.1.${other.number}`,
  }));
  for (const { host, here, there } of ends)
    await host.configure(LINKS[kind]({ name, below: 'eth0', here, there }), addressesOn(name, onLink(host)));
  if (kind === 'wireguard') await joinWireGuard(name, ends);
  for (const { host, other } of ends) {
    await host.hooked({ name, veth: name });
    await host.configure(
      [4, 6].map((f) => `route replace ${other.ip[f]} via ${onLink(other)[f]} dev ${name}`),
    );
  }
  return name;
}

export async function buildPair() {
  const nodes = [await createNode(1), await createNode(2)];
  const ext = await new Host('ext').create();
  ext.ip = NODE_NETWORK.host(1);
  await ext.configure('link add br0 type bridge mcast_snooping 0', addressesOn('br0', ext.ip));
  for (const node of nodes) {
    await ext.configure(cable(node.name, 'eth0', node), `link set ${node.name} master br0 up`);
    await node.configure(addressesOn('eth0', node.ip), defaultRoutes(ext.ip));
  }
  const pod = await addPod(nodes[1], 'pod', 11);
  await pod.serve(ECHO_PORT, { protocols: ['tcp', 'udp'] });

  const objects = nodes.map(({ object }) => object);
  const nodePorts = {};
  for (const mode of MODES) {
    nodePorts[mode] = {};
    for (const [use, targetPort] of Object.entries({ echo: ECHO_PORT, inbox: INBOX_PORT })) {
      const backend = { name: `${use}-${mode}`, ip: pod.ip };
      const annotations = { 'veer.io/forwarding': mode };
      const ports = ['TCP', 'UDP'].map((protocol) => ({ port: 80, targetPort, protocol }));
      objects.push(...publish(backend, 'n2', objects.length, { annotations, ports }));
      nodePorts[mode][use] = backend.service.nodePort;
    }
  }
  await each(nodes, async (node) =>
    startAgent(node, await serveObjects(node, objects), {
      wrapper: CONFINED,
      cgroupRoot: false,
      timeout: START_MS,
    }),
  );
  return {
    ...{ n1: nodes[0], n2: nodes[1], ext, pod, nodePorts },
    /** Resolves to the device between the nodes. */
    linkBy: async (kind) => (kind === 'veth' ? 'eth0' : relink(nodes, kind)),
    close: () => each([...nodes, ext, pod], (host) => host.destroy()),
  };
}
