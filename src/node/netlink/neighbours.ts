// Neighbours and bridges' forwarding databases, as rtnetlink reports them.
import { tolerate, type Channel } from './channel.js';
import { AddressFamily } from './links.js';
import { attribute, attributesOf, Flag } from './message.js';
import { queryFor } from './routes.js';

const RTM_NEWNEIGH = 28;
const NTF_USE = 1;
const NUD = { PROBE: 0x10, STATIC: 0xc0 } as const;
export const RTM_GETNEIGH = 30;
export const NEIGHBOUR_HEADER_BYTES = 12;
export const NDA = { DST: 1, LLADDR: 2, MASTER: 9 } as const;

const unknown = tolerate('ENOENT', 'ENODEV');

function neighbourQuery(ifindex: number, address: string): [header: Buffer, destination: Buffer] {
  const [header, destination] = queryFor(address);
  header.writeInt32LE(ifindex, 4);
  return [header, destination];
}

/** Has the kernel find a neighbour's MAC address, as a packet for it would. */
export function solicit(channel: Channel, ifindex: number, address: string): Promise<void> {
  const [header, destination] = neighbourQuery(ifindex, address);
  header[10] = NTF_USE;
  return channel.change({
    type: RTM_NEWNEIGH,
    flags: Flag.CREATE,
    body: Buffer.concat([header, destination]),
  });
}

/** Has the kernel ask a known neighbour at once whether it is still there. Its entry stays usable meanwhile. */
export function reconfirm(channel: Channel, ifindex: number, address: string): Promise<void> {
  const [header, destination] = neighbourQuery(ifindex, address);
  header.writeUInt16LE(NUD.PROBE, 8);
  return channel.change({
    type: RTM_NEWNEIGH,
    flags: Flag.REPLACE,
    body: Buffer.concat([header, destination]),
  });
}

/** Undefined while the neighbour's MAC address is unknown. */
export async function readNeighbour(
  channel: Channel,
  ifindex: number,
  address: string,
): Promise<{ mac: Buffer; isStatic: boolean } | undefined> {
  const [entry] = await channel.request(RTM_GETNEIGH, ...neighbourQuery(ifindex, address)).catch(unknown);
  const mac = attributesOf(entry?.body, NEIGHBOUR_HEADER_BYTES).get(NDA.LLADDR);
  return entry && mac && { mac, isStatic: (entry.body.readUInt16LE(8) & NUD.STATIC) !== 0 };
}

/** The bridge port on which a neighbour was last seen, if the bridge's forwarding database still has it. */
export async function bridgePortOf(
  channel: Channel,
  bridge: number,
  address: string,
): Promise<number | undefined> {
  const neighbour = await readNeighbour(channel, bridge, address);
  if (!neighbour) return undefined;
  const forwarding = Buffer.alloc(NEIGHBOUR_HEADER_BYTES);
  forwarding[0] = AddressFamily.BRIDGE;
  const [entry] = await channel
    .request(RTM_GETNEIGH, forwarding, attribute(NDA.LLADDR, neighbour.mac), attribute(NDA.MASTER, bridge))
    .catch(unknown);
  return entry?.body.readInt32LE(4);
}
