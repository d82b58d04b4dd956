// Fuzzes the hooks with damaged packets. VEER_FUZZ_RUNS sets the number of seeds, and VEER_FUZZ_SEED the first.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { DeviceFlag } from '../../dist/layout/layout.generated.js';
import { forSeeds } from '../support/seeded.js';
import {
  ADDRESSES,
  answer,
  Extension,
  frameOf,
  icmpError,
  NODE_PORT,
  OBJECTS,
  opening,
  sharedNode,
  to,
} from '../support/packet/harness.js';
import { MARK } from '../support/packet/hooks.js';

const SEEDS = 1000;
const HOOKS = [
  ['ingress', 'client'],
  ['ingress', 'bridgedClient'],
  ['ingress', 'eth0'],
  ['ingress', 'lo'],
  ['egress', 'client'],
  ['egress', 'eth0'],
  ['egress', 'lo'],
  ['xdp', 'eth0'],
];
const BOUNDARY_BYTES = [0, 1, 4, 5, 6, 15, 17, 43, 44, 58, 60, 0x40, 0x45, 0x4f, 0x60, 132, 0xff];
const ERRORS = ['too big', 'port unreachable', 'time exceeded'];

const randomBytes = (random, most) => Buffer.from(random.list(most, () => random.int(256)));

function withRandomShape(random, packet) {
  const extension = () => ({
    type: random.pick([Extension.HOP_BY_HOP, Extension.ROUTING, Extension.DESTINATION]),
    units: random.int(3),
  });
  const shape = () =>
    random.pick([
      {},
      { payload: randomBytes(random, 64) },
      { payload: Buffer.alloc(1500, 1) },
      { options: Buffer.alloc(4 * random.int(11), 1), extensions: random.list(10, extension) },
      { id: random.int(4), fragment: random.pick([[0, 8], [0, 24], [8], [24]]) },
      { flags: random.int(64), chunk: random.int(16) },
      { ttl: random.int(3) },
    ]);
  const shaped = { ...packet, ...shape(), ...shape() };
  return random.int(4)
    ? shaped
    : icmpError(random.pick(ERRORS), packet.destination, shaped, { quoteBytes: random.int(120) });
}

/** Cuts, pads and overwrites the frame, except for the bytes from `kept[0]` up to `kept[1]`. */
function damaged(random, frame, kept = [0, 0]) {
  const bytes = Buffer.concat([frame, random.int(4) ? Buffer.alloc(0) : randomBytes(random, 20)]);
  for (let edits = random.int(4); edits > 0; edits--) {
    const at = 12 + random.int(Math.min(bytes.length - 12, 110));
    if (at < kept[0] || at >= kept[1])
      bytes[at] = random.int(2) ? random.pick(BOUNDARY_BYTES) : random.int(256);
  }
  // The kernel refuses a test run with less than a fixed IP header.
  const shortest = { 0x0800: 34, 0x86dd: 54 }[bytes.readUInt16BE(12)] ?? 14;
  const cut = random.int(3) ? bytes : bytes.subarray(0, random.int(bytes.length));
  return Buffer.concat([cut, bytes.subarray(cut.length)], Math.max(cut.length, shortest));
}

async function busyNode(file) {
  const node = await sharedNode(file);
  await node.reset();
  node.setDevice('eth0', { flags: DeviceFlag.XDP_GENERIC | DeviceFlag.VETH });
  await node.serve(['remote']);
  await node.serve([], { at: 'otherClusterIP' });
  return node;
}

function randomOpening(random, sources, targets) {
  const at = ADDRESSES[random.pick([4, 6])];
  const [destination, port] = random.pick(targets);
  const protocol = random.pick(['tcp', 'udp', 'sctp']);
  return {
    at,
    first: opening(protocol, at[random.pick(sources)], at[destination], port, {
      sourcePort: 40_000 + random.int(8),
    }),
  };
}

for (const file of OBJECTS) {
  test(`${file}: a damaged packet for a Service gets a verdict, and a drop is counted`, async (t) => {
    const node = await busyNode(file);
    const verdicts = {};
    forSeeds(SEEDS, (random) => {
      const targets = [
        ['clusterIP', 80],
        ['clusterIP', 81],
        ['otherClusterIP', 80],
        ['node', NODE_PORT],
      ];
      const { at, first } = randomOpening(random, ['client', 'outside', 'node'], targets);
      const request = { ...first, ...to(at.remote, 8080) };
      const packet = withRandomShape(
        random,
        random.pick([first, first, answer(answer(first)), answer(request)]),
      );
      const frame = damaged(random, frameOf('ingress', 'eth0', packet));
      let drops = 0;
      for (const [hook, device] of HOOKS) {
        const { verdict, mark = MARK } = node.run(hook, device, frame);
        assert.deepEqual([typeof verdict, mark], ['string', MARK]);
        verdicts[verdict] = (verdicts[verdict] ?? 0) + 1;
        if (verdict === 'drop') drops++;
      }
      // A held fragment is counted as a drop only later, if its datagram's first fragment never comes.
      const counted = [...Object.values(node.newDrops()), node.newEvents().fragment_held ?? 0];
      assert.ok(counted.reduce((sum, count) => sum + count) >= drops);
    });
    t.diagnostic(JSON.stringify(verdicts));
    assert.ok(verdicts.drop && verdicts.redirect && verdicts.next && verdicts.pass);
    node.audit();
  });

  test(`${file}: other traffic comes out byte for byte, damaged or not`, async (t) => {
    const node = await busyNode(file);
    // These flows put their ports in the port filter, so other traffic to those ports is looked up too.
    for (const at of Object.values(ADDRESSES))
      node.run('ingress', 'client', opening('tcp', at.client, at.clusterIP, 80));
    let runs = 0;
    forSeeds(SEEDS, (random) => {
      const targets = [
        ['otherRemote', 8080],
        ['otherOutside', 80],
        ['otherNode', NODE_PORT],
      ];
      const { at, first } = randomOpening(random, ['otherPod', 'outside'], targets);
      const packet = withRandomShape(random, random.pick([first, answer(first)]));
      // Damage to an address could make it a Service's.
      const frame = damaged(
        random,
        frameOf('ingress', 'eth0', packet),
        at === ADDRESSES[4] ? [26, 34] : [22, 54],
      );
      for (const [hook, device] of HOOKS) {
        const { verdict, frame: output, mark = MARK } = node.run(hook, device, frame);
        assert.ok(
          verdict === (hook === 'xdp' ? 'pass' : 'next') && mark === MARK && output.equals(frame),
          `${hook} of ${device}: ${verdict}`,
        );
        runs++;
      }
    });
    t.diagnostic(`${runs} runs`);
    assert.deepEqual([node.newDrops(), node.newEvents().flow_opened], [{}, 2]);
  });
}
