// Qdiscs and classic tc filters.
import { tolerate, type Channel } from './channel.js';
import { attribute, attributesOf, textOf } from './message.js';

export const QdiscMessage = { NEW: 36, DELETE: 37, GET: 38 } as const;
export const FilterMessage = { NEW: 44, DELETE: 45, GET: 46 } as const;
export const TC_HEADER_BYTES = 20;

const TCA_KIND = 1;
const Parent = { ROOT: 0xffffffff, CLSACT: 0xfffffff1, INGRESS: 0xfffffff2, EGRESS: 0xfffffff3 } as const;

export interface Qdisc {
  readonly ifindex: number;
  /** An ingress qdisc and clsact compete for one place. */
  readonly place: 'root' | 'ingress' | 'inner';
  readonly kind: string;
}

export function ifindexOfTcMessage(body: Buffer): number {
  return body.readInt32LE(4);
}

export function parseQdisc(body: Buffer): Qdisc {
  const parent = body.readUInt32LE(12);
  return {
    ifindex: ifindexOfTcMessage(body),
    place: parent === Parent.ROOT ? 'root' : parent === Parent.CLSACT ? 'ingress' : 'inner',
    kind: textOf(attributesOf(body, TC_HEADER_BYTES).get(TCA_KIND)) ?? '',
  };
}

function header(ifindex: number, parent: number): Buffer {
  const bytes = Buffer.alloc(TC_HEADER_BYTES);
  bytes.writeInt32LE(ifindex, 4);
  bytes.writeUInt32LE(parent, 12);
  return bytes;
}

/** The handles of the filters on both sides of a device's clsact qdisc. */
export async function filterHandles(channel: Channel, ifindex: number): Promise<number[]> {
  const sides = await Promise.all(
    [Parent.INGRESS, Parent.EGRESS].map((parent) => channel.dump(FilterMessage.GET, header(ifindex, parent))),
  );
  // Each priority also has a message of its own, with no handle.
  return sides
    .flat()
    .map(({ body }) => body.readUInt32LE(8))
    .filter((handle) => handle !== 0);
}

/** Naming the kind makes the kernel refuse if an ingress qdisc has taken the place. */
export async function deleteClsact(channel: Channel, ifindex: number): Promise<void> {
  await channel
    .request(QdiscMessage.DELETE, header(ifindex, Parent.CLSACT), attribute(TCA_KIND, 'clsact'))
    .catch(tolerate('ENOENT', 'ENODEV', 'EINVAL'));
}
