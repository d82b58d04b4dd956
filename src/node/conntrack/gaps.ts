// Relaxes conntrack's TCP window check for a connection of which it has not seen every packet.
import type { FlowKey } from '../../layout/layout.generated.js';
import type { Channel } from '../netlink/channel.js';
import { Attribute, headerFor, liberalTcp, Request, tupleAttribute } from '../netlink/conntrack.js';

/** Has conntrack accept gaps in one TCP connection's sequence numbers. Rejects with ENOENT if it has no entry. */
export async function acceptGaps(channel: Channel, connection: FlowKey): Promise<void> {
  await channel.request(
    Request.NEW,
    headerFor(connection),
    tupleAttribute(Attribute.ORIGINAL, connection),
    liberalTcp(),
  );
}
