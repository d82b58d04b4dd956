// Replaces an open TCP connection's conntrack entry with one that translates it.
import type { Handover } from '../../layout/layout.generated.js';
import { tolerate, type Channel } from '../netlink/channel.js';
import {
  Attribute,
  endOf,
  HEADER_BYTES,
  headerFor,
  liberalTcp,
  natAttribute,
  numberAttribute,
  Request,
  Status,
  tupleAttribute,
} from '../netlink/conntrack.js';
import { attribute, attributesOf, type Attributes } from '../netlink/message.js';

/** The client is about to resend the request that was dropped, and from then on conntrack's own timeout applies. */
const TIMEOUT_SECONDS = 300;

const statusOf = (entry: Attributes | undefined): number => entry?.get(Attribute.STATUS)?.readUInt32BE() ?? 0;

export async function handOver(channel: Channel, { original, tracked, translated }: Handover): Promise<void> {
  const header = headerFor(original);
  const ask = (type: number, tuple: Buffer) => channel.request(type, header, tuple).catch(tolerate('ENOENT'));
  const get = async (tuple: Buffer): Promise<Attributes | undefined> => {
    const [found] = await ask(Request.GET, tuple);
    return found && attributesOf(found.body, HEADER_BYTES);
  };

  // An earlier handover of the same connection has made the entry already.
  if (statusOf(await get(tupleAttribute(Attribute.REPLY, translated))) & Status.DESTINATION_NAT) return;
  const old = await get(tupleAttribute(Attribute.ORIGINAL, tracked));
  // A connection that conntrack had forgotten is new to the firewall, as it would be under kube-proxy.
  const status = Status.CONFIRMED | (statusOf(old) & (Status.SEEN_REPLY | Status.ASSURED));
  const mark = old?.get(Attribute.MARK);
  for (const key of [original, tracked]) await ask(Request.DELETE, tupleAttribute(Attribute.ORIGINAL, key));
  await channel.create(
    Request.NEW,
    header,
    tupleAttribute(Attribute.ORIGINAL, original),
    tupleAttribute(Attribute.REPLY, original),
    numberAttribute(Attribute.TIMEOUT, TIMEOUT_SECONDS),
    numberAttribute(Attribute.STATUS, status),
    natAttribute(
      Attribute.DESTINATION_NAT,
      original,
      endOf(translated.destination, translated.destinationPort),
    ),
    natAttribute(Attribute.SOURCE_NAT, original, endOf(translated.source, translated.sourcePort)),
    liberalTcp({ established: true }),
    ...(mark ? [attribute(Attribute.MARK, mark)] : []),
  );
}
