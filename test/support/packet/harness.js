// The entry point for packet tests. Importing it moves the process into private namespaces, and builds the
// network of network.js there.
import { test } from 'node:test';
import { CONNTRACK_OBJECT, PLAIN_OBJECT } from '../../../dist/dataplane/load.js';
import { addon } from '../../../dist/native/addon.js';
import { ADDRESSES, buildNetwork } from './network.js';
import { PacketNode } from './node.js';

export { ADDRESSES, DEVICES } from './network.js';
export { ANY_PORT, BACKEND_PORT, frameOf, NODE_PORT, PacketNode } from './node.js';
export * from '../../lab/packets.js';

export const OBJECTS = [CONNTRACK_OBJECT, PLAIN_OBJECT];

await buildNetwork();

const loading = new Map();

/** Loads a BPF object once for all the tests of a file. */
export function sharedNode(file) {
  if (!loading.has(file)) loading.set(file, PacketNode.load(file));
  return loading.get(file);
}

/**
 * A test that runs `body({ node, at, family, protocol })` on a clean node for each object, family and protocol.
 * `at` has the family's addresses. Afterwards the flow table must agree with its index.
 */
export function packetTest(name, options, body = options) {
  const { objects = OBJECTS, families = [4, 6], protocols = ['tcp', 'udp', 'sctp'] } = options;
  const cases = objects.flatMap((file) =>
    families.flatMap((family) => protocols.map((protocol) => ({ file, family, protocol }))),
  );
  test(name, async () => {
    for (const { file, family, protocol } of cases) {
      const node = await sharedNode(file);
      await node.reset();
      try {
        await body({ node, at: ADDRESSES[family], family, protocol });
        node.audit();
      } catch (cause) {
        throw new Error(`${protocol} over IPv${family} in ${file}: ${cause.message}`, { cause });
      }
    }
  });
}

/** The programs read a coarse clock, which may lag behind the monotonic clock by this much. */
const CLOCK_LAG_NS = 20_000_000n;
export const secondNow = () => Number(addon().monotonicNs() / 1_000_000_000n);

const hopTickNow = (lag = 0n) => (addon().monotonicNs() - lag) >> 27n;

/**
 * Runs steps that rely on a cached next hop, which expires at the end of each tick (134 ms). If they fail and the
 * tick has changed meanwhile, they are run again.
 */
export function withinOneTick(steps) {
  for (let attempt = 1; ; attempt++) {
    while (hopTickNow(CLOCK_LAG_NS) !== hopTickNow());
    const tick = hopTickNow();
    try {
      return steps();
    } catch (error) {
      if (hopTickNow() === tick || attempt === 30) throw error;
    }
  }
}
