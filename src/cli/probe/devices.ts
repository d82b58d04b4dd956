// The node's devices and addresses, as a probe names them.
import type { Dataplane } from '../../dataplane/dataplane.js';
import * as layout from '../../layout/layout.generated.js';
import { withChannel } from '../../node/netlink/channel.js';
import {
  ADDRESS_HEADER_BYTES,
  AddressMessage,
  LINK_HEADER_BYTES,
  LinkMessage,
  parseAddress,
  parseLink,
  type Link,
} from '../../node/netlink/links.js';
import { NETLINK_ROUTE } from '../../node/netlink/message.js';
import { readOverlays } from '../../node/netlink/overlays.js';
import { nameOf } from '../state/enums.js';
import { valuesIn } from '../state/pinned.js';
import type { Observation, Tunnel } from './report.js';

const TUNNEL_KINDS: Readonly<Record<string, Tunnel['kind']>> = {
  vxlan: 'vxlan',
  geneve: 'geneve',
  ipip: 'ipip',
  ip6tnl: 'ipip',
  wireguard: 'wireguard',
};

export interface Device extends Link {
  readonly role: NonNullable<Observation['device']>['kind'];
  /** What the device does to the packets that it sends, if it is a tunnel's. */
  readonly tunnel: Tunnel | undefined;
}

export interface Devices {
  readonly byIndex: ReadonlyMap<number, Device>;
  readonly addresses: readonly string[];
  /** The device that each of the node's addresses is on. */
  readonly owners: ReadonlyMap<string, Device | undefined>;
}

export async function readDevices(dataplane: Dataplane): Promise<Devices> {
  const addresses = [...valuesIn(dataplane.map('local_addresses'), layout.localAddress)].map(
    ({ key }) => key.address,
  );
  const roles = new Map(
    [...valuesIn(dataplane.map('devices'), layout.device)].map(({ link }) => [
      link.ifindex,
      nameOf(layout.DeviceKind, link.kind),
    ]),
  );
  const overlays = await readOverlays();
  const [messages, assigned] = await withChannel(NETLINK_ROUTE, async (channel) => [
    await channel.dump(LinkMessage.GET, Buffer.alloc(LINK_HEADER_BYTES)),
    await channel.dump(AddressMessage.GET, Buffer.alloc(ADDRESS_HEADER_BYTES)),
  ]);
  const devices = messages.flatMap(({ body }): Device[] => {
    const link = parseLink(body);
    if (!link) return [];
    const kind = TUNNEL_KINDS[link.kind];
    // VXLAN gives a packet for one of the node's own addresses no outer header, so no record would show it.
    const destination = overlays
      .find(({ name }) => name === link.name)
      ?.peers.find((peer) => addresses.includes(peer));
    // A veth that the agent has not seen yet is a new pod's.
    const role = roles.get(link.ifindex) ?? (link.kind === 'veth' ? 'pod' : 'uplink');
    return [
      { ...link, role, tunnel: kind && { kind, device: link.name, ...(destination && { destination }) } },
    ];
  });
  const byIndex = new Map(devices.map((device) => [device.ifindex, device]));
  const owners = assigned
    .flatMap(({ body }) => parseAddress(body) ?? [])
    .map(({ address, ifindex }) => [address, byIndex.get(ifindex)] as const);
  return { byIndex, addresses, owners: new Map(owners) };
}
