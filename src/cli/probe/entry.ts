// Finds the device and the MAC addresses by which a pod's or an outside client's frames enter the node.
import { setTimeout as sleep } from 'node:timers/promises';
import { Tag } from '../../layout/layout.generated.js';
import { withChannel, type Channel } from '../../node/netlink/channel.js';
import { LOOPBACK_IFINDEX } from '../../node/netlink/links.js';
import { NETLINK_ROUTE } from '../../node/netlink/message.js';
import { bridgePortOf, readNeighbour, reconfirm, solicit } from '../../node/netlink/neighbours.js';
import { routeTo } from '../../node/netlink/routes.js';
import { OperatorError } from '../../support/errors.js';
import type { Device, Devices } from './devices.js';
import type { Entry } from './programs.js';

const MAC_BYTES = 6;
const ETHERNET = 1;
const NEIGHBOUR_WAIT_MS = 1200;
const NEIGHBOUR_POLL_MS = 10;

/** For a packet that the node's routes are to send on, past netfilter. */
export const FROM_NODE: Entry = {
  ifindex: LOOPBACK_IFINDEX,
  macs: Buffer.alloc(2 * MAC_BYTES),
  tag: Tag.RELAY,
};

/** A bridge forgets the port of a pod that has been silent for some minutes, so the neighbour is asked if need be. */
async function findSender(channel: Channel, device: Device, address: string) {
  const { ifindex, kind } = device;
  const deadline = performance.now() + NEIGHBOUR_WAIT_MS;
  for (let hasAsked = false; performance.now() < deadline; hasAsked = true) {
    const neighbour = await readNeighbour(channel, ifindex, address);
    const port = kind === 'bridge' ? await bridgePortOf(channel, ifindex, address) : ifindex;
    if (neighbour && port) return { mac: neighbour.mac, port };
    if (!hasAsked && !neighbour?.isStatic) await (neighbour ? reconfirm : solicit)(channel, ifindex, address);
    await sleep(NEIGHBOUR_POLL_MS);
  }
  return undefined;
}

/** Assumes that the client's packets come in by the device that the route back to it uses. */
export async function entryOf(address: string, devices: Devices): Promise<Entry & { mtu: number }> {
  const route = await routeTo(address);
  const device = route && devices.byIndex.get(route.ifindex);
  if (!device) throw new OperatorError(`this node has no route back to ${address}`, 'check the address');
  const { ifindex, name, mtu } = device;
  if (device.hardwareType !== ETHERNET) return { ...FROM_NODE, ifindex, tag: Tag.NONE, mtu };

  const hop = route.gateway ?? address;
  const sender = await withChannel(NETLINK_ROUTE, (channel) => findSender(channel, device, hop));
  if (!sender) {
    throw new OperatorError(
      `nothing on ${name} answers for ${hop}, so the probe cannot send as ${address}`,
      'give the address of a running pod or of a real client',
    );
  }
  const macs = Buffer.concat([Buffer.from(device.mac, 'hex'), sender.mac]);
  return { ifindex: sender.port, macs, tag: Tag.NONE, mtu: devices.byIndex.get(sender.port)?.mtu ?? mtu };
}
