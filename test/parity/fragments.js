// Datagrams whose fragments are sent in a chosen order.
import { randomBytes } from 'node:crypto';
import { sendRaw } from '../lab/raw.js';
import { range } from './concurrency.js';

/** With its headers, a fragment of this size fits every link of the lab. */
export const FRAGMENT_BYTES = 1232;
const UDP_HEADER_BYTES = 8;

let lastId = 0;

/** Sends a datagram of random bytes, and returns them. `reorder` takes the fragments and gives their order. */
export function sendFragments(host, from, to, size, reorder) {
  const datagram = {
    protocol: 'udp',
    source: from.address,
    sourcePort: from.port,
    destination: to.address,
    destinationPort: to.port,
    payload: randomBytes(size),
    // The kernel would replace an id of 0, in each fragment with another.
    id: 1 + (lastId++ % 0xffff),
  };
  const length = UDP_HEADER_BYTES + size;
  const fragments = range(Math.ceil(length / FRAGMENT_BYTES)).map((index) => ({
    ...datagram,
    fragment: [index * FRAGMENT_BYTES, Math.min(length, (index + 1) * FRAGMENT_BYTES)],
  }));
  sendRaw(host, reorder(fragments));
  return datagram.payload;
}
