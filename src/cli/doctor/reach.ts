// Checks that packets can get from this node to backends and to other nodes. It looks up routes and sends
// nothing.
import { readOverlays, type Overlay } from '../../node/netlink/overlays.js';
import { routeTo } from '../../node/netlink/routes.js';
import { hookConfigOf } from '../../node/devices/hook-config.js';
import { cidrContains, FAMILIES, familyOf, formatCidr, parseCidr } from '../../support/address.js';
import { counted, listOf } from '../../support/words.js';
import { defaultRoute, isSameNextHop } from '../state/default-route.js';
import { error, warning, type Finding } from './finding.js';
import { podCidrsOf } from './identity.js';
import { addressesOf, type NodeFacts } from './node-facts.js';

/** With more backends than this, only one remote backend in each /24 or /120 is checked. */
const EVERY_BACKEND_UP_TO = 5000;
const PEERS_TRIED = 32;

function sampleOf(backends: ReadonlyMap<string, boolean>): [string, boolean][] {
  if (backends.size <= EVERY_BACKEND_UP_TO) return [...backends];
  const blockOf = (address: string) =>
    parseCidr(`${address}/${familyOf(address) === 'IPv4' ? 24 : 120}`)!.address;
  return [
    ...new Map([...backends].map((each) => [each[1] ? `own ${each[0]}` : blockOf(each[0]), each])).values(),
  ];
}

export async function* checkRoutes(facts: NodeFacts): AsyncGenerator<Finding> {
  const byDefault = {
    IPv4: await defaultRoute('IPv4'),
    IPv6: await defaultRoute('IPv6'),
  };
  const unreachable = [];
  const localByDefault: string[] = [];
  const remoteByDefault: string[] = [];
  for (const [address, local] of sampleOf(await facts.backends())) {
    const route = await routeTo(address);
    if (!route) unreachable.push(address);
    else if (isSameNextHop(route, byDefault[familyOf(address)]))
      (local ? localByDefault : remoteByDefault).push(address);
  }
  const fix = 'check that the CNI runs here and on the backend\'s node; "ip route get ADDRESS" shows the way';
  if (unreachable.length > 0) {
    yield error(
      `no route leads to ${counted(unreachable.length, 'backend')}: ${listOf(unreachable.sort())}`,
      fix,
    );
  }
  if (localByDefault.length > 0) {
    yield error(
      `only the default route leads to ${listOf(localByDefault.sort())}, which should be on this node`,
      fix,
    );
  }
  if (remoteByDefault.length === 0) return;

  // The default route is right where a cloud's router knows every pod range. In that case no other node's
  // range has a route of its own here, so warn only if some ranges do.
  const nodes = await facts.nodes().catch(() => []);
  const here = await facts.node().catch(() => undefined);
  for (const family of FAMILIES) {
    const ranges = nodes
      .filter((node) => node !== here)
      .flatMap(podCidrsOf)
      .filter(({ address }) => familyOf(address) === family);
    const lost = ranges.filter((range) => remoteByDefault.some((address) => cidrContains(range, address)));
    const others = await Promise.all(ranges.slice(0, PEERS_TRIED).map(({ address }) => routeTo(address)));
    if (
      lost.length > 0 &&
      others.some((route) => route && !route.local && !isSameNextHop(route, byDefault[family]))
    ) {
      yield warning(
        `only the default route leads to the backends in ${listOf(lost.map(formatCidr))}, while other nodes' pods have routes of their own`,
        fix,
      );
    }
  }
}

/** Names the device by which the peers are reached, if the device `ifindex` reaches none of them. */
async function betterDevice(
  ifindex: number,
  peers: readonly string[],
  facts: NodeFacts,
): Promise<string | undefined> {
  const link = facts.view.devices.links.get(ifindex);
  // An address on lo or a dummy device is meant to be reached through other devices.
  if (!link || !['uplink', 'bridge', 'stacked'].includes(hookConfigOf(link, facts.view).kind))
    return undefined;
  const routes = (await Promise.all(peers.slice(0, PEERS_TRIED).map(routeTo))).filter(
    (route) => route && !route.local,
  );
  if (!routes[0] || routes.some((route) => route?.ifindex === ifindex)) return undefined;
  return facts.deviceName(routes[0].ifindex);
}

async function* checkOverlay(
  { name, local, underlay, peers }: Overlay,
  facts: NodeFacts,
): AsyncGenerator<Finding> {
  const fix =
    "point the CNI at the adapter that the nodes share: flannel's --iface, Calico's IP_AUTODETECTION_METHOD";
  const shared = peers.find((peer) => facts.isOwn(peer));
  if (shared) {
    yield error(
      `${name} sends other nodes' traffic to ${shared}, which is this machine's own address too`,
      fix,
    );
    return;
  }
  const ifindex = underlay || (facts.view.devices.findAddress(local ?? '')?.ifindex ?? 0);
  const better = await betterDevice(ifindex, peers, facts);
  if (better) {
    const where = `${facts.deviceName(ifindex)}${local ? ` (${local})` : ''}`;
    yield error(`${name} runs over ${where}, but the other nodes are reached by ${better}`, fix);
  }
}

export async function* checkAdapters(facts: NodeFacts): AsyncGenerator<Finding> {
  for (const overlay of await readOverlays()) yield* checkOverlay(overlay, facts);
  const node = await facts.node();
  const others = (await facts.nodes()).filter((other) => other !== node);
  const fix = "set the kubelet's --node-ip to an address on the network that the nodes share";
  for (const family of FAMILIES) {
    const isOfFamily = (address: string) => familyOf(address) === family;
    const own = facts.view.devices.findAddress((node && addressesOf(node).find(isOfFamily)) ?? '');
    if (!own) continue;
    const where = `the Node's address ${own.address} is on ${facts.deviceName(own.ifindex)}`;
    const peers = others.map((other) => ({ name: other.name, address: addressesOf(other).find(isOfFamily) }));
    const duplicates = peers.filter(({ address }) => address === own.address).map(({ name }) => name);
    const better = await betterDevice(
      own.ifindex,
      peers.flatMap(({ address }) => address ?? []),
      facts,
    );
    if (duplicates.length > 0)
      yield error(`${where}, and is also that of ${listOf(duplicates)}, as behind a NAT adapter`, fix);
    else if (better) yield warning(`${where}, but the other nodes are reached by ${better}`, fix);
  }
}
