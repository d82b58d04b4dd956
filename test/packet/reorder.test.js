// Fragments that come before their first. A test run sends no copy through a hook, so the tests make the copies.
import assert from 'node:assert/strict';
import { slotKey } from '../../dist/dataplane/counters.js';
import { heldPiece, heldRing, HeldSize } from '../../dist/dataplane/layout.generated.js';
import { datagramOf, NODE_PORT, opening, packetTest, to } from './harness.js';

const UDP = { protocols: ['udp'] };
const TAG_FIRST_HELD = 0xee40;
const payloadOf = (length) => Buffer.from(Array.from({ length }, (_, index) => index % 251));

/** What the copies of a first fragment become, in the order of their pieces. */
function released(node, device, first) {
  const results = Array.from({ length: HeldSize.RING_PIECES }, (_, slot) =>
    node.run('ingress', device, first, { tag: TAG_FIRST_HELD + slot }),
  );
  return results.filter(({ verdict }) => verdict !== 'drop').map(({ frame }) => frame.toString('hex', 14));
}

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
    // The second is longer than a piece, and one comes twice.
    for (const fragment of [[4000], [1200, 4000], [4000]])
      node.journey({ ...whole, fragment }, ['ingress', device, outcome]);
    const first = { ...whole, fragment: [0, 1200] };
    const translated = node.journey(first, ['ingress', device, 'next', to(at.remote, 8080)]);
    assert.deepEqual(released(node, 'stranger', first), [], 'another pod gets none of it');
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

packetTest('a dropped fragment is counted once its first has not come in time', UDP, async ({ node, at }) => {
  await node.serve(['remote']);
  const early = (id, destination = at.clusterIP) =>
    opening('udp', at.client, destination, 80, { payload: payloadOf(2000), id, fragment: [1200] });
  node.journey(early(1), ['ingress', 'client', 'drop']);
  node.journey(early(1, at.remote), ['ingress', 'client', 'next'], ['egress', 'eth0', 'next']);
  await node.sweep();
  assert.deepEqual(node.newDrops(), {});
  agePieces(node, 3);
  await node.sweep();
  assert.deepEqual(node.newDrops(), { stray_fragment: 1 });

  for (let id = 1; id <= HeldSize.RING_PIECES + 10; id++) node.run('ingress', 'client', early(id));
  assert.deepEqual(node.newDrops(), { stray_fragment: 10 });
});
