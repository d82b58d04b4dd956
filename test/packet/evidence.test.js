// How each handshake is counted for its backend: once, on every path, and only if the backend is to blame.
import assert from 'node:assert/strict';
import { slotKey } from '../../dist/dataplane/counters.js';
import { readCalledBackends } from '../../dist/dataplane/evidence.js';
import { readUsedPorts } from '../../dist/dataplane/service-counters.js';
import * as layout from '../../dist/layout/layout.generated.js';
import { scanMap } from '../../dist/native/scan.js';
import { Connection } from '../support/packet/connection.js';
import { backdate } from '../support/packet/flow-table.js';
import {
  answer,
  DEVICES,
  from,
  icmpError,
  NODE_PORT,
  OBJECTS,
  opening,
  packetTest,
  SctpChunk,
  TcpFlag,
  to,
  withinOneTick,
} from '../support/packet/harness.js';

const TCP = { protocols: ['tcp'] };
const ONE_CASE = { ...TCP, objects: [OBJECTS[0]], families: [4] };
const { DeviceFlag, FlowFlag } = layout;

const nonZero = (counts, names) =>
  Object.fromEntries(names.flatMap((name) => (counts?.[name] ? [[name, counts[name]]] : [])));
const evidenceOn = async (node) => (await readCalledBackends(node))[0]?.evidence;
const backendCounts = async (node) =>
  nonZero(await evidenceOn(node), ['answered', 'refused', 'unanswered', 'icmpErrors']);
const serviceCounts = async (node) =>
  nonZero([...(await readUsedPorts(node)).values()][0], ['refused', 'unanswered', 'icmpErrors']);

function refusalOf(request) {
  if (request.protocol === 'udp') return icmpError('port unreachable', request.destination, request);
  return answer(
    request,
    request.protocol === 'tcp' ? { flags: TcpFlag.RST | TcpFlag.ACK } : { chunk: SctpChunk.ABORT },
  );
}

/** Runs a packet through [hook, device] steps, each on the output of the last. */
function pass(node, packet, steps) {
  let result = { frame: packet };
  let cameBy = 0;
  for (const [hook, device] of steps) {
    result = node.run(hook, device, result.frame, { tag: result.tag, cameBy });
    cameBy = DEVICES[device].routedIfindex;
  }
}

async function sweepAfter(node, seconds) {
  for (const flow of node.flows()) backdate(node.table, flow, seconds);
  await node.sweep();
}

const both = (first, second) => [
  ['ingress', first],
  ['egress', second],
];

/** `seen` is the source that the backend sees, if it is not the client. */
const PATHS = {
  'a pod, through the stack': {
    client: 'client',
    there: both('client', 'eth0'),
    back: both('eth0', 'client'),
  },
  'an outside client, masqueraded': {
    client: 'outside',
    seen: 'node',
    there: both('eth0', 'eth0'),
    back: both('eth0', 'eth0'),
  },
  'an outside client, past the stack': {
    settings: { fastForward: true },
    client: 'outside',
    seen: 'node',
    there: both('eth0', 'eth0'),
    back: both('eth0', 'eth0'),
  },
  'a pod that is its own backend': {
    client: 'client',
    backend: 'client',
    seen: 'clusterIP',
    there: both('client', 'client'),
    back: both('client', 'client'),
  },
  'the same, reflected': {
    settings: { fastForward: true },
    client: 'client',
    backend: 'client',
    seen: 'clusterIP',
    there: both('client', 'client'),
    back: both('client', 'client'),
  },
  'the node': { client: 'node', there: [['egress', 'eth0']], back: [['ingress', 'eth0']] },
};

for (const [name, { settings, client, backend = 'remote', seen = client, there, back }] of Object.entries(
  PATHS,
)) {
  packetTest(`answers, refusals and silence count once for ${name}`, async ({ node, at, protocol }) => {
    node.configure(settings);
    await node.serve([backend]);
    const [answered, refused] = [0, 1, 2].map(() => {
      const first = opening(protocol, at[client], at.clusterIP, 80);
      pass(node, first, there);
      pass(node, first, there);
      return { ...first, ...from(at[seen]), ...to(at[backend], 8080) };
    });
    for (const reply of [answer(answered), answer(answered), refusalOf(refused), refusalOf(refused)])
      pass(node, reply, back);
    await node.sweep();
    const refusals = protocol === 'udp' ? { refused: 1, icmpErrors: 2 } : { refused: 1 };
    assert.deepEqual(await backendCounts(node), { answered: 1, ...refusals });
    const { handshakeSeconds, recent } = await evidenceOn(node);
    assert.ok(handshakeSeconds > 0 && Math.abs(recent.handshakeMs - handshakeSeconds * 1000) < 1e-6);

    // UDP may be one-way, so its silence is no failure.
    const failures = protocol === 'udp' ? refusals : { ...refusals, unanswered: 1 };
    for (const seconds of [3, 1, 200]) {
      await sweepAfter(node, seconds);
      assert.deepEqual(await backendCounts(node), { answered: 1, ...failures });
      assert.deepEqual(await serviceCounts(node), failures);
    }
  });
}

packetTest(
  'under XDP, only the first reply counts',
  { protocols: ['tcp', 'udp'] },
  async ({ node, at, protocol }) => {
    node.setDevice('eth0', { flags: DeviceFlag.XDP_NATIVE | DeviceFlag.XDP_TARGET });
    await node.serve(['remote']);
    let opened = 0;
    const receive = (packet) => {
      const { verdict } = node.run('xdp', 'eth0', packet);
      if (verdict === 'pass') node.run('ingress', 'eth0', packet);
      return verdict;
    };
    withinOneTick(() => {
      const first = opening(protocol, at.outside, at.node, NODE_PORT);
      const reply = answer({ ...first, ...from(at.node), ...to(at.remote, 8080) });
      opened++;
      assert.equal([first, reply, reply].map(receive).at(-1), 'tx');
    });
    assert.deepEqual(await backendCounts(node), { answered: opened });
  },
);

packetTest(
  'the handshake time runs from the first request to the first reply',
  ONE_CASE,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const started = performance.now();
    const connection = new Connection(node, at, 'tcp');
    for (const sent = performance.now(); performance.now() < sent + 20;);
    connection.answer();
    const longest = performance.now() - started;
    const { handshakeMs } = (await evidenceOn(node)).recent;
    assert.ok(handshakeMs >= 19.99 && handshakeMs <= longest + 0.01, `${handshakeMs} ms`);
  },
);

packetTest(
  'a repeated SYN counts the silence with no sweep, and a late answer adds nothing',
  TCP,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const connection = new Connection(node, at, 'tcp');
    backdate(node.table, connection.flow, 3);
    node.run('ingress', 'client', connection.first);
    assert.deepEqual(await backendCounts(node), { unanswered: 1 });
    assert.equal(connection.establish().flow.phase, 'established');
    assert.deepEqual(await backendCounts(node), { unanswered: 1 });
  },
);

packetTest('only an ICMP error that says "unreachable" ends a handshake', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const { first, reply } = new Connection(node, at, 'tcp');
  const report = (type) =>
    node.run('egress', 'client', icmpError(type, at.node, { ...first, ...to(at.remote, 8080) }));
  report('too big');
  report('time exceeded');
  // The client's own error is not about the backend.
  node.run(
    'ingress',
    'client',
    icmpError('port unreachable', at.client, { ...reply, ...from(at.clusterIP, 80) }),
  );
  assert.deepEqual(await backendCounts(node), { icmpErrors: 2 });
  report('host unreachable');
  await sweepAfter(node, 200);
  assert.deepEqual(await backendCounts(node), { unanswered: 1, icmpErrors: 3 });
  assert.deepEqual(await serviceCounts(node), { unanswered: 1, icmpErrors: 3 });
});

packetTest("veer's own refusal is not held against the backend", TCP, async ({ node, at }) => {
  node.configure({ fastForward: true });
  await node.serve(['remote']);
  node.run('ingress', 'eth0', opening('tcp', at.outside, at.node, NODE_PORT, { ttl: 1 }));
  assert.deepEqual([node.newDrops(), node.flows().length], [{ ttl_expired: 1 }, 1]);
  await sweepAfter(node, 3);
  assert.deepEqual(await backendCounts(node), {});
});

packetTest(
  'a flood that is answered, or evicted before it can be, has no failure',
  ONE_CASE,
  async ({ node, at }) => {
    await node.serve(['remote']);
    for (let count = 0; count < 30; count++) new Connection(node, at, 'tcp').answer();
    await sweepAfter(node, 200);
    for (let count = 0; count < node.limits.maxFlows; count++)
      node.run('ingress', 'client', opening('tcp', at.client, at.clusterIP, 80));
    assert.ok(node.newEvents().evicted_half_open > 0);
    assert.deepEqual(await backendCounts(node), { answered: 30 });
  },
);

packetTest("a probe's flows count nowhere", TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const [answered, refused, unreachable] = [0, 1, 2, 3].map(() => new Connection(node, at, 'tcp'));
  for (const { slot, flags } of node.flows()) {
    const key = slotKey(Math.floor(slot / layout.PageSize.FLOWS));
    const page = node.table.lookup(key);
    const record = layout.flowPage.offsets.records + (slot % layout.PageSize.FLOWS) * layout.flowRecord.size;
    page.writeUInt32LE(flags | FlowFlag.PROBE, record + layout.flow.offsets.flags);
    node.table.update(key, page);
  }
  const request = ({ first }) => ({ ...first, ...to(at.remote, 8080) });
  answered.answer();
  node.run('egress', 'client', refusalOf(request(refused)));
  node.run('egress', 'client', icmpError('host unreachable', at.node, request(unreachable)));
  await sweepAfter(node, 200);
  assert.deepEqual([await backendCounts(node), await serviceCounts(node)], [{}, {}]);
  assert.equal([...(await readUsedPorts(node)).values()][0].bytesFromBackends, 0);
});

function refuse(node, at, count, pod = 'client') {
  for (let index = 0; index < count; index++)
    node.run(
      'egress',
      pod,
      refusalOf({ ...new Connection(node, at, 'tcp', pod).first, ...to(at.remote, 8080) }),
    );
}

packetTest(
  'three failures make a backend failing, and three answers clear it',
  ONE_CASE,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const verdicts = [];
    for (const result of 'rrraaa') {
      if (result === 'r') refuse(node, at, 1);
      else new Connection(node, at, 'tcp').answer();
      verdicts.push((await evidenceOn(node)).failing);
    }
    assert.deepEqual(verdicts, [undefined, undefined, 'refused', 'refused', 'refused', undefined]);
    refuse(node, at, 25);
    const { refused, recent } = await evidenceOn(node);
    assert.deepEqual([refused, recent.refused, recent.answered], [28, 20, 0]);
  },
);

packetTest(
  "one client's failures do not mark a backend that answers others",
  ONE_CASE,
  async ({ node, at }) => {
    await node.serve(['remote']);
    const verdict = async () => {
      const { failing, recent } = await evidenceOn(node);
      return [failing, recent.onlyClient];
    };
    refuse(node, at, 5);
    assert.deepEqual(await verdict(), ['refused', at.client]);
    new Connection(node, at, 'tcp', 'otherPod').answer();
    refuse(node, at, 30);
    assert.deepEqual(await verdict(), [undefined, at.client]);
    refuse(node, at, 1, 'otherPod');
    assert.deepEqual(await verdict(), ['refused', undefined]);
  },
);

packetTest(
  'nor do the failures of several clients that it has never answered',
  ONE_CASE,
  async ({ node, at }) => {
    await node.serve(['remote']);
    new Connection(node, at, 'tcp', 'otherPod').answer();
    for (const client of ['client', 'local', 'client', 'local']) refuse(node, at, 2, client);
    assert.equal((await evidenceOn(node)).failing, undefined);
    refuse(node, at, 1, 'otherPod');
    assert.equal((await evidenceOn(node)).failing, 'refused');
  },
);

packetTest('a verdict ends with a long pause, and with the endpoint', ONE_CASE, async ({ node, at }) => {
  await node.serve(['remote']);
  refuse(node, at, 5);
  for (const { count, keys, values } of scanMap(node.map('evidence'))) {
    for (let index = 0; index < count; index++) {
      const offset = index * layout.evidence.size + layout.evidence.offsets.failedSecond;
      values.writeUInt32LE(
        Math.max(0, values.readUInt32LE(offset) - layout.EvidenceSize.RECENT_SECONDS - 2),
        offset,
      );
    }
    node.map('evidence').updateBatch(keys, values);
  }
  assert.deepEqual(nonZero(await evidenceOn(node), ['refused', 'recent', 'failing']), { refused: 5 });
  refuse(node, at, 1);
  assert.equal((await evidenceOn(node)).recent.refused, 1);

  // This flow is found unanswered only after its backend has gone.
  new Connection(node, at, 'tcp');
  await node.serve(['local']);
  await sweepAfter(node, 3);
  await node.serve(['remote']);
  assert.equal(await evidenceOn(node), undefined);
  new Connection(node, at, 'tcp').answer();
  assert.deepEqual(await backendCounts(node), { answered: 1 });
});
