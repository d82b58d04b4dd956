// Datagrams whose fragments are sent in a chosen order, and where they end up.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { udpSocket } from '../../lab/index.js';
import { segmentOf } from '../../lab/packets.js';
import { sendRaw } from '../../lab/raw.js';
import { PATIENCE } from './cluster.js';
import { range } from '../concurrency.js';

/** With its headers, a fragment of this size fits every link of the lab. */
export const FRAGMENT_BYTES = 1232;

let lastId = 0;

/** The kernel would replace an id of 0, in each fragment with another. */
export const freshId = () => 1 + (lastId++ % 0xffff);

/** The fragments of a datagram of `size` random bytes, in order. Each has the whole `payload`. */
export function fragmentsOf(from, to, size, { id = freshId(), fragmentBytes = FRAGMENT_BYTES } = {}) {
  const datagram = {
    protocol: 'udp',
    source: from.address,
    sourcePort: from.port,
    destination: to.address,
    destinationPort: to.port,
    payload: randomBytes(size),
    id,
  };
  const segment = segmentOf(datagram);
  const { length } = segment;
  return range(Math.ceil(length / fragmentBytes)).map((index) => ({
    ...datagram,
    segment,
    fragment: [index * fragmentBytes, Math.min(length, (index + 1) * fragmentBytes)],
  }));
}

/** Sends a datagram of random bytes, and returns them. `reorder` takes the fragments and gives their order. */
export function sendFragments(host, from, to, size, reorder, options) {
  const fragments = fragmentsOf(from, to, size, options);
  sendRaw(host, reorder(fragments));
  return fragments[0].payload;
}

/** A UDP socket that keeps what it gets. */
export function inbox(t, host, family, port, socketOptions) {
  const address = host.ip[family];
  const socket = udpSocket(host, family, { source: address, sourcePort: port, socketOptions });
  t.after(() => host.release(socket));
  const senders = new Map();
  const copiesOf = (payload) => senders.get(payload.toString('latin1')) ?? [];
  socket.on('message', (message, sender) =>
    senders.set(message.toString('latin1'), [...copiesOf(message), sender]),
  );
  async function senderOf(payload, what) {
    const signal = AbortSignal.timeout(PATIENCE);
    while (copiesOf(payload).length === 0) {
      await once(socket, 'message', { signal }).catch((cause) => {
        throw new Error(`waited for ${what}: ${cause.message}`, { cause });
      });
    }
    return copiesOf(payload)[0];
  }
  return { address, port, socket, copiesOf, senderOf };
}

/** How many datagrams a host is reassembling. The kernel does not tell of those that IPv6 conntrack has. */
export function incompleteDatagrams(host) {
  const read = (file) => host.within(() => readFileSync(`/proc/thread-self/net/${file}`, 'utf8'));
  const [v4, v6] = ['sockstat', 'sockstat6'].map((file) =>
    Number(/^FRAG6?: inuse (\d+)/m.exec(read(file))[1]),
  );
  return v4 + v6;
}
