// Removes veer's hooks from the node, for `veer cleanup`.
import { withChannel } from '../netlink/channel.js';
import { NETLINK_ROUTE } from '../netlink/message.js';
import { parseQdisc, QdiscMessage, TC_HEADER_BYTES } from '../netlink/traffic-control.js';
import { ClsactHooks } from './clsact.js';
import { DIRECTIONS, LAYOUT_1_ATTACH_POINT, ATTACH_POINT } from './hook.js';
import { PinDirectory } from '../../dataplane/pins.js';
import { removeSocketHooks } from './sockets.js';
import { TcxHooks } from './tcx.js';
import { XdpHooks } from './xdp.js';

/** Removes every hook of veer's in this namespace, and PIN/links. Returns how many there were. */
export function removeHooks(pinDir: string): Promise<number> {
  return withChannel(NETLINK_ROUTE, async (channel) => {
    const qdiscs = await channel.dump(QdiscMessage.GET, Buffer.alloc(TC_HEADER_BYTES));
    const withClsact = new Set(
      qdiscs
        .map(({ body }) => parseQdisc(body))
        .flatMap(({ kind, ifindex }) => (kind === 'clsact' ? ifindex : [])),
    );
    const pins = new PinDirectory(pinDir);
    pins.recoverLinks();
    const devices = [...new Set([...pins.linkedDevices(), ...withClsact])];
    const clsact = new ClsactHooks(pins, channel, (ifindex) =>
      withClsact.has(ifindex) ? 'clsact' : undefined,
    );
    const xdp = new XdpHooks(pins);

    // Remove in the reverse order of attaching:
    // the hooks that start flows go before those that translate replies.
    let removed = removeSocketHooks(pins) + devices.filter((ifindex) => xdp.remove(ifindex)).length;
    for (const direction of DIRECTIONS.toReversed()) {
      for (const hooks of [new TcxHooks(pins), clsact]) {
        for (const attachPoint of [LAYOUT_1_ATTACH_POINT, ATTACH_POINT])
          removed += devices.filter((ifindex) => hooks.remove(ifindex, direction, attachPoint)).length;
      }
    }
    for (const ifindex of devices) await clsact.releaseQdisc(ifindex);
    pins.removeLinksFolder();
    return removed;
  });
}
