import type { FlowKey } from '../dataplane/layout.generated.js';
import { ADDRESS_BYTES, familyOf, writeAddress } from '../support/address.js';
import type { Channel } from './netlink/channel.js';
import { attribute } from './netlink/message.js';

const CONNTRACK_UPDATE = 1 << 8;
const NESTED = 0x8000;
const Attribute = { ORIGINAL_TUPLE: 1, PROTOCOL_INFO: 4 } as const;
const Tuple = { ADDRESSES: 1, PROTOCOL: 2 } as const;
const Protocol = { NUMBER: 1, SOURCE_PORT: 2, DESTINATION_PORT: 3 } as const;
const TcpInfo = { TCP: 1, ORIGINAL_FLAGS: 4, REPLY_FLAGS: 5 } as const;
const FAMILY = {
  IPv4: { number: 2, bytes: 4, source: 1, destination: 2 },
  IPv6: { number: 10, bytes: 16, source: 3, destination: 4 },
} as const;
/** The flag, then the mask of flags to change. */
const BE_LIBERAL = Buffer.of(0x08, 0x08);

const nest = (type: number, ...children: Buffer[]): Buffer =>
  attribute(type | NESTED, Buffer.concat(children));
const portBytes = (port: number): Buffer => Buffer.of(port >> 8, port & 0xff);

function addressBytes(address: string, length: number): Buffer {
  const mapped = Buffer.alloc(ADDRESS_BYTES);
  writeAddress(mapped, 0, address);
  return mapped.subarray(ADDRESS_BYTES - length);
}

/** Has conntrack accept gaps in one TCP connection's sequence numbers. Rejects with ENOENT if it has no entry. */
export async function acceptGaps(channel: Channel, connection: FlowKey): Promise<void> {
  const family = FAMILY[familyOf(connection.source)];
  await channel.request(
    CONNTRACK_UPDATE,
    Buffer.of(family.number, 0, 0, 0),
    nest(
      Attribute.ORIGINAL_TUPLE,
      nest(
        Tuple.ADDRESSES,
        attribute(family.source, addressBytes(connection.source, family.bytes)),
        attribute(family.destination, addressBytes(connection.destination, family.bytes)),
      ),
      nest(
        Tuple.PROTOCOL,
        attribute(Protocol.NUMBER, Buffer.of(connection.protocol)),
        attribute(Protocol.SOURCE_PORT, portBytes(connection.sourcePort)),
        attribute(Protocol.DESTINATION_PORT, portBytes(connection.destinationPort)),
      ),
    ),
    nest(
      Attribute.PROTOCOL_INFO,
      nest(
        TcpInfo.TCP,
        attribute(TcpInfo.ORIGINAL_FLAGS, BE_LIBERAL),
        attribute(TcpInfo.REPLY_FLAGS, BE_LIBERAL),
      ),
    ),
  );
}
