// Changes a node's address or route under open flows.
import { BACKEND_PORT, withPrefix } from '../../lab/index.js';
import { each } from '../concurrency.js';
import { addCable, addressOnLink } from './wiring.js';

const BACKEND_ADDRESS = { 4: '172.31.0.1', 6: 'fd00:31::1' };
const FIRST_LINK = 10;
const FIRST_DETOUR = 20;

/** The orders in which to replace an address: the device briefly has both addresses, or neither. */
export const ORDERS = ['add first', 'delete first'];

/**
 * A backend outside the cluster, which each of `nodes` reaches over a link of its own. A node's address on that link
 * is the source of what it masquerades there, and can change without harm to its other traffic.
 */
export async function backendBehindLinks(t, nodes) {
  const { lab } = t;
  const backend = await t.host();
  backend.ip = lab.only(BACKEND_ADDRESS);
  await backend.configure(Object.values(backend.ip).map((address) => `address add ${address} dev lo`));
  await t.serve(backend, BACKEND_PORT);

  const deviceOf = (node) => `link${node.number}`;
  const onLink = (node, host) => addressOnLink(lab, FIRST_LINK + node.number, host);
  const routesVia = (gateway) =>
    lab.families.map((family) => `route replace ${backend.ip[family]} via ${gateway[family]}`);
  const routesOf = (node) => routesVia(onLink(node, 2));
  const hostNumbers = new Map(nodes.map((node) => [node, 1]));
  const addressOf = (node) => onLink(node, hostNumbers.get(node));

  await each(nodes, async (node) => {
    await addCable(t, [node, backend], deviceOf(node), FIRST_LINK + node.number);
    node.sysctl(`net.ipv4.conf.${deviceOf(node)}.promote_secondaries`, 1);
    await node.configure(routesOf(node));
  });

  async function renumber(node, order) {
    const commands = (verb) =>
      Object.values(addressOf(node)).map((ip) => `address ${verb} ${withPrefix(ip)} dev ${deviceOf(node)}`);
    const deletion = commands('delete');
    hostNumbers.set(node, 10 + ((hostNumbers.get(node) + 1) % 200));
    const steps = [commands('add'), deletion];
    // An IPv4 route goes with the last address of its device.
    await node.configure(order === 'add first' ? steps : steps.toReversed(), routesOf(node));
    // Otherwise replies to the old address would still find the node for a while.
    await backend.configure(`neighbour flush dev ${deviceOf(node)}`);
  }

  /** Runs `action` while the node's end of the link has no IPv4 address, and so borrows another device's. */
  async function whileUnnumbered(node, action) {
    const address = `${withPrefix(addressOf(node)[4])} dev ${deviceOf(node)}`;
    await backend.configure(`route add 0.0.0.0/0 dev ${deviceOf(node)}`);
    await node.configure(
      `address delete ${address}`,
      `route replace ${backend.ip[4]} via ${onLink(node, 2)[4]} dev ${deviceOf(node)} onlink`,
    );
    await action();
    await node.configure(`address add ${address}`);
  }

  /** Routes the backend over a second link, and gives the node's address there. The node keeps its old address. */
  async function reroute(node) {
    const [own, gateway] = await addCable(
      t,
      [node, backend],
      `detour${node.number}`,
      FIRST_DETOUR + node.number,
    );
    await node.configure(routesVia(gateway));
    await backend.configure(Object.values(addressOf(node)).map((ip) => `route add blackhole ${ip}`));
    return own;
  }

  return Object.assign(backend, { addressOf, renumber, reroute, whileUnnumbered });
}
