// Reads the VXLAN devices and the remote ends of their tunnels.
import { withChannel } from './channel.js';
import { AddressFamily, addressText, LINK_HEADER_BYTES, LinkMessage, parseLink } from './links.js';
import { attributesOf, NETLINK_ROUTE } from './message.js';
import { NDA, NEIGHBOUR_HEADER_BYTES, RTM_GETNEIGH } from './neighbours.js';

const IFLA_LINKINFO = 18;
const IFLA_INFO_DATA = 2;
const IFLA_VXLAN = { LINK: 3, LOCAL: 4, LOCAL6: 17 } as const;

export interface Overlay {
  readonly name: string;
  /** The outer source address, if it is fixed. */
  readonly local: string | undefined;
  /** The ifindex of the device that the tunnel is bound to, or 0. */
  readonly underlay: number;
  /** The outer destinations in its forwarding table. */
  readonly peers: readonly string[];
}

export function readOverlays(): Promise<Overlay[]> {
  return withChannel(NETLINK_ROUTE, async (channel) => {
    const links = await channel.dump(LinkMessage.GET, Buffer.alloc(LINK_HEADER_BYTES));
    const forwarding = Buffer.alloc(NEIGHBOUR_HEADER_BYTES);
    forwarding[0] = AddressFamily.BRIDGE;
    const entries = await channel.dump(RTM_GETNEIGH, forwarding);
    return links.flatMap(({ body }) => {
      const link = parseLink(body);
      if (link?.kind !== 'vxlan' || !link.up) return [];
      const info = attributesOf(attributesOf(body, LINK_HEADER_BYTES).get(IFLA_LINKINFO));
      const data = attributesOf(info.get(IFLA_INFO_DATA));
      const local = data.get(IFLA_VXLAN.LOCAL) ?? data.get(IFLA_VXLAN.LOCAL6);
      const peers = entries
        .filter((entry) => entry.body.readInt32LE(4) === link.ifindex)
        .flatMap((entry) => attributesOf(entry.body, NEIGHBOUR_HEADER_BYTES).get(NDA.DST) ?? []);
      return {
        name: link.name,
        local: local && addressText(local),
        underlay: data.get(IFLA_VXLAN.LINK)?.readUInt32LE() ?? 0,
        peers: [...new Set(peers.map(addressText))],
      };
    });
  });
}
