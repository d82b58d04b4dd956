// Fragments that arrive before their datagram's first fragment, and are held in pieces until it comes. A hook
// releases each piece by sending itself a tagged copy of the first fragment. A test run delivers no such copy,
// so the tests run the hook on the copies themselves.
import assert from 'node:assert/strict';
import { slotKey } from '../../dist/dataplane/counters.js';
import { fragment as record, heldPiece, heldRing, HeldSize } from '../../dist/layout/layout.generated.js';
import { scanMap } from '../../dist/native/scan.js';
import {
  datagramOf,
  icmpError,
  NODE_PORT,
  opening,
  packetTest,
  secondNow,
  to,
} from '../support/packet/harness.js';

const UDP = { protocols: ['udp'] };
const TAG_OVERLAP = 0xee3f;
const OVERLAP_IS_REPLY = 1 << 24;
const TAG_FIRST_HELD = 0xee40;
const payloadOf = (length) => Buffer.from(Array.from({ length }, (_, index) => index % 251));

/** Runs a copy of the first fragment for each slot of the ring, and returns the pieces that are released. */
function released(node, device, first) {
  const results = Array.from({ length: HeldSize.RING_PIECES }, (_, slot) =>
    node.run('ingress', device, first, { tag: TAG_FIRST_HELD + slot }),
  );
  return results.filter(({ verdict }) => verdict !== 'drop').map(({ frame }) => frame.toString('hex', 14));
}

/** The records of first fragments, as `[key, value]`. */
function records(node) {
  const map = node.map('fragments');
  const { keySize } = map.info();
  const keys = Buffer.concat(Array.from(scanMap(map), (chunk) => Buffer.from(chunk.keys)));
  return Array.from({ length: keys.length / keySize }, (_, index) => {
    const key = keys.subarray(index * keySize, (index + 1) * keySize);
    return [key, map.lookup(key)];
  });
}

function changeRecords(node, change) {
  for (const [key, value] of records(node))
    node.map('fragments').update(key, record.encode(change(record.read(value, 0))));
}

const toNodePort = (at, size, id = 5) =>
  opening('udp', at.outside, at.node, NODE_PORT, { payload: payloadOf(size), id });

function agePieces(node, seconds) {
  const map = node.map('held_fragments');
  for (let ring = 0; ring < HeldSize.RINGS; ring++) {
    const value = map.lookup(slotKey(ring));
    for (let at = heldRing.offsets.pieces + heldPiece.offsets.state; at < value.length; at += heldPiece.size)
      if (value.readUInt32LE(at)) value.writeUInt32LE(value.readUInt32LE(at) - seconds, at);
    map.update(slotKey(ring), value);
  }
}

packetTest('early fragments wait for the first, and are translated like it', UDP, async ({ node, at }) => {
  await node.serve(['remote']);
  const cases = [
    ['client', opening('udp', at.client, at.clusterIP, 80), 'drop'],
    ['eth0', opening('udp', at.outside, at.node, NODE_PORT), 'next'],
  ];
  for (const [device, request, outcome] of cases) {
    const whole = { ...request, payload: payloadOf(5000), id: 5 };
    // The second fragment is too long for one piece, and the last fragment arrives twice.
    for (const fragment of [[4000], [1200, 4000], [4000]])
      node.traverse({ ...whole, fragment }, ['ingress', device, outcome]);
    const first = { ...whole, fragment: [0, 1200] };
    const translated = node.traverse(first, ['ingress', device, 'next', to(at.remote, 8080)]);
    assert.deepEqual(released(node, 'otherPod', first), [], 'another pod gets none of it');
    assert.deepEqual(
      released(node, device, first),
      [[4000], [1200, 2680], [2680, 4000]].map((fragment) =>
        datagramOf({ ...translated, fragment }).toString('hex'),
      ),
    );
    assert.deepEqual(released(node, device, first), []);
    node.newDrops();
  }
});

packetTest(
  'a dropped fragment is counted once the first fragment has not come in time',
  UDP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const early = (id, destination = at.clusterIP) =>
      opening('udp', at.client, destination, 80, { payload: payloadOf(2000), id, fragment: [1200] });
    node.traverse(early(1), ['ingress', 'client', 'drop']);
    node.traverse(early(1, at.remote), ['ingress', 'client', 'next'], ['egress', 'eth0', 'next']);
    await node.sweep();
    assert.deepEqual(node.newDrops(), {});
    agePieces(node, 3);
    await node.sweep();
    assert.deepEqual(node.newDrops(), { stray_fragment: 1 });

    for (let id = 1; id <= HeldSize.RING_PIECES + 10; id++) node.run('ingress', 'client', early(id));
    assert.deepEqual(node.newDrops(), { stray_fragment: 10 });
  },
);

packetTest(
  'an overlapping copy straddles the start of an early fragment, and has a TTL of 1 unless it is a reply',
  UDP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    // With a tail of 3 bytes, the overlap has to end where the datagram does.
    const cases = [
      { size: 5000, detail: 2400 << 8, expected: { fragment: [2392, 2408], ttl: 1 } },
      { size: 2395, detail: (2400 << 8) | 3, expected: { fragment: [2392], ttl: 1 } },
      { size: 5000, detail: (2400 << 8) | OVERLAP_IS_REPLY, expected: { fragment: [2392, 2408] } },
    ];
    for (const { size, detail, expected } of cases) {
      const first = { ...toNodePort(at, size), fragment: [0, 1200] };
      const { verdict, frame } = node.run('ingress', 'eth0', first, { tag: TAG_OVERLAP, detail });
      const zeros = datagramOf({ ...first, payload: Buffer.alloc(size), ...expected });
      assert.deepEqual([verdict, frame.toString('hex', 14)], ['next', zeros.toString('hex')]);
      for (const invalid of [0, detail | 0xff])
        assert.equal(
          node.run('ingress', 'eth0', first, { tag: TAG_OVERLAP, detail: invalid }).verdict,
          'drop',
        );
    }
  },
);

packetTest(
  "only a full ring evicts a piece, the oldest first, and that piece's datagram is dropped",
  UDP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const send = (id, fragment, outcome = 'next', { changes, ...fields } = {}) =>
      node.traverse({ ...toNodePort(at, 2000, id), fragment, ...fields }, [
        'ingress',
        'eth0',
        outcome,
        changes,
      ]);
    const [first, last] = [[0, 1200], [1200]];
    const translated = { changes: to(at.remote, 8080) };
    const other = { destinationPort: 9 };
    send(1, last, 'next', other);
    for (const id of [2, 3, 4]) send(id, last);
    // This frees the ring's first slot, so that the oldest piece is not simply the first.
    send(1, first, 'next', other);
    for (let id = 100; id < 300; id++)
      for (const fragment of [last, first]) send(id, fragment, 'next', other);
    send(2, first, 'next', translated);

    // The piece of datagram 2 is about to be released, so it is not evicted. That of datagram 3 is.
    for (let id = 300; id < 300 + HeldSize.RING_PIECES - 2; id++) send(id, last, 'next', other);
    send(3, first, 'drop stray_fragment');
    send(4, first, 'next', translated);
    for (const id of [2, 4])
      assert.equal(released(node, 'eth0', { ...toNodePort(at, 2000, id), fragment: first }).length, 1);

    // Fragments that are not for a Service have already passed, so losing their pieces does no harm.
    for (let id = 400; id < 500; id++) send(id, last, 'next', other);
    send(400, first, 'next', other);
  },
);

packetTest(
  "a datagram's record is deleted when its last fragment has passed, and not before",
  UDP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const [first, second, third, last] = [[0, 1200], [1200, 2400], [2400, 3600], [3600]];
    const orders = [
      [first, second, third, last],
      [first, last, third, second],
      [third, last, first, second],
      [last, third, second, first],
    ];
    for (const [port, order] of [NODE_PORT, 9].flatMap((port) => orders.map((order) => [port, order]))) {
      const whole = { ...toNodePort(at, 4000), destinationPort: port };
      for (const [sent, fragment] of order.entries()) {
        node.run('ingress', 'eth0', { ...whole, fragment });
        // Pieces of a datagram that passes unchanged are forgotten without a copy.
        if (fragment === first)
          assert.equal(released(node, 'eth0', { ...whole, fragment }).length, port === NODE_PORT ? sent : 0);
        assert.equal(records(node).length, Number(sent >= order.indexOf(first) && sent < order.length - 1));
      }
    }

    // With one fragment repeated, the bytes add up to the whole while another fragment is still to come.
    const whole = toNodePort(at, 4000);
    for (const fragment of [first, second, second, last, third])
      node.traverse({ ...whole, fragment }, ['ingress', 'eth0', 'next', to(at.remote, 8080)]);
  },
);

packetTest(
  'a record holds for 30 seconds, and one of layout 1 for as long after the upgrade',
  UDP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const whole = toNodePort(at, 5000);
    const send = (fragment, changes) =>
      node.traverse({ ...whole, fragment }, ['ingress', 'eth0', 'next', changes]);
    const age = (seconds) =>
      changeRecords(node, (first) => ({ ...first, second: (first.second - seconds) & 0xffff }));
    send([0, 1200], to(at.remote, 8080));
    age(25);
    send([1200, 2400], to(at.remote, 8080));
    age(7);
    send([2400, 3600]);
    changeRecords(node, (first) => ({ ...first, fate: 0, second: 0 }));
    node.configure({}, { layout1Ended: secondNow() - 25 });
    send([3600, 4800], to(at.remote, 8080));
    node.configure({}, { layout1Ended: secondNow() - 32 });
    send([4800]);
  },
);

packetTest('the later fragments of a datagram that is rejected are dropped', UDP, async ({ node, at }) => {
  await node.serve(['remote'], { externalTrafficPolicy: 'Local' });
  const whole = toNodePort(at, 2000);
  node.traverse({ ...whole, fragment: [0, 1200] }, ['ingress', 'eth0', 'drop no_local_backend']);
  node.traverse({ ...whole, fragment: [1200] }, ['ingress', 'eth0', 'drop stray_fragment']);
  assert.deepEqual(records(node), []);
});

packetTest('fragments of a protocol without ports are not held', UDP, async ({ node, at }) => {
  const error = icmpError('port unreachable', at.node, toNodePort(at, 2000), { id: 5 });
  node.traverse({ ...error, fragment: [1200] }, ['ingress', 'eth0', 'next']);
  assert.equal(node.newEvents().fragment_held, undefined);
  node.traverse({ ...toNodePort(at, 2000), fragment: [1200] }, ['ingress', 'eth0', 'next']);
  assert.equal(node.newEvents().fragment_held, 1);
});

packetTest('a fragment that is held on both sides of the node is stored once', UDP, async ({ node, at }) => {
  await node.serve(['remote']);
  const whole = opening('udp', at.outside, at.loadBalancer, 80, { payload: payloadOf(60_000), id: 5 });
  for (let start = 1200; start < 60_000; start += 1200)
    node.traverse(
      { ...whole, fragment: [start, start + 1200] },
      ['ingress', 'eth0', 'next'],
      ['egress', 'eth0', 'next'],
    );
  const first = { ...whole, fragment: [0, 1200] };
  node.run('ingress', 'eth0', first);
  assert.equal(released(node, 'eth0', first).length, 49);
});

packetTest(
  'an evicted piece does not drop another datagram that has the same id',
  UDP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    for (let id = 1; id <= HeldSize.RING_PIECES + 1; id++) {
      const other = opening('tcp', at.outside, at.node, NODE_PORT, {
        payload: payloadOf(2000),
        id,
        fragment: [1200],
      });
      // IPv6 tells datagrams apart by their addresses and id alone.
      node.run('ingress', 'eth0', { ...other, source: other.source.replace(/^2001:/, '2abc:') });
    }
    node.traverse({ ...toNodePort(at, 2000, 1), fragment: [0, 1200] }, [
      'ingress',
      'eth0',
      'next',
      to(at.remote, 8080),
    ]);
  },
);
