// Packets that are large, split or unusual.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { outcomeOf, udpSocket, until } from '../../lab/index.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { combinations, each, range } from '../../support/concurrency.js';
import { everydayTraffic } from '../../support/parity/everyday.js';
import { EXTRA_HEADERS, NO_UDP_CHECKSUM, udpSegments } from '../../support/parity/socket-options.js';
import { pathsTo } from '../../support/parity/targets.js';
import { behaviour } from '../../support/parity/trial.js';

const KEEP = { keep: true };
const UDP = { protocols: ['udp'], count: 1 };

/** By family, around the payloads that just fill the overlay's MTU and Ethernet's, then up to the largest. */
const SIZES = {
  4: [...range(5, 1401), ...range(21, 1470), 2000, 4000, 60_000, 65_507],
  6: [...range(5, 1381), ...range(11, 1451), ...range(21, 1470), 2000, 4000, 60_000, 65_527],
};

/** Each kind of path as `[client, target, backend]`, with backends on the entry node and on another. */
async function allPaths(t) {
  const { a1, b1, c1, n1, n2, ext } = t.lab;
  const [near, far, local, onNodes] = await Promise.all([
    t.served([a1], KEEP),
    t.served([b1], KEEP),
    t.served([a1], { ...KEEP, externalTrafficPolicy: 'Local' }),
    each([n1, n2], (node) => t.served([node], KEEP)),
  ]);
  return [
    ...pathsTo(t.lab, near).map((path) => [...path, a1]),
    ...pathsTo(t.lab, far).map((path) => [...path, b1]),
    [ext, local.at.nodePort, a1],
    ...[n1, n2].flatMap((node, index) => [
      [c1, onNodes[index].at.clusterIP, node],
      [n1, onNodes[index].at.clusterIP, node],
      [ext, onNodes[index].at.nodePort, node],
    ]),
  ];
}

/** Echoes each size over one flow. The sender may be told of a smaller MTU once, which costs that datagram. */
async function echoSizes(t, [client, target, backend], family, sizes, options) {
  const [flow] = await t.hold([[client, target]], { ...UDP, families: [family], ...options });
  let told = false;
  for (const size of sizes) {
    let result = await flow.check({ size });
    if (result === 'EMSGSIZE' && !told) [told, result] = [true, await flow.check({ size })];
    assert.ok(result.backend === backend.name, `${flow.label}, ${size} bytes: ${outcomeOf(result)}`);
  }
}

/** A backend's socket has room for two of the largest datagrams, so paths take turns. */
async function inTurn(items, action) {
  let turn = Promise.resolve();
  await each(items, (item) => (turn = turn.catch(() => {}).then(() => action(item))));
}

/**
 * n2's large replies to a pod would teach it the pod's MTU for n1's own address, and so narrow the tunnel between
 * the two. That happens under any proxy.
 */
const sparingTunnel = ({ setting, lab }, paths) =>
  paths.filter(
    ([client, , backend]) => !(setting.flavour === 'vxlan' && client === lab.c1 && backend === lab.n2),
  );

/** veer fragments such datagrams itself, and beyond this size they fill the reassembly memory: a known fault in docs/differences.md. */
const LARGEST_FROM_LOOPBACK_INTO_TUNNEL = 30_000;

function sizesOn({ setting, lab }, [client, { ip }, backend], sizes) {
  const fromLoopback = client === lab.n1 && lab.families.some((family) => ip[family] === lab.n1.ip[family]);
  const intoTunnel = setting.flavour === 'vxlan' && backend === lab.b1;
  if (setting.proxy !== 'veer' || !fromLoopback || !intoTunnel) return sizes;
  return sizes.map((size) => Math.min(size, LARGEST_FROM_LOOPBACK_INTO_TUNNEL));
}

const fragments = (t, paths, sizes) =>
  inTurn(paths, (path) =>
    each(t.lab.families, (family) => echoSizes(t, path, family, sizesOn(t, path, sizes[family]))),
  );

async function extraHeaders(t, paths) {
  for (const family of t.lab.families) {
    for (const socketOptions of EXTRA_HEADERS[family]) {
      await each(paths, async (path) => {
        const [client, target, backend] = path;
        const options = { families: [family], protocols: ['tcp'], socketOptions, count: 1, size: 5000 };
        await t.expect(client, target, [backend], options);
        await echoSizes(t, path, family, [100, 3000], { socketOptions });
      });
    }
  }
}

/** One send of several segments arrives as that many datagrams. */
async function segments(t, [client, target, backend], family) {
  const [count, size] = [8, 1000];
  const socketOptions = [udpSegments(size)];
  const socket = udpSocket(client, family, { socketOptions, sourcePort: t.cluster.cacheablePort(client) });
  t.after(() => client.release(socket));
  const tails = [];
  const tailOf = (datagram) => datagram.subarray(100).toString('hex');
  socket.on('message', (reply, { address }) => {
    if (address === target.ip[family] && String(reply).startsWith(backend.name)) tails.push(tailOf(reply));
  });
  const sent = range(count).map(() => randomBytes(size));
  socket.send(sent, target.port, target.ip[family]);
  await until(`${client.name}'s segments to ${target.ip[family]}`, () => tails.length >= count, {
    timeout: PATIENCE,
  });
  assert.deepEqual(tails.sort(), sent.map(tailOf).sort());
}

async function offloadedSends(t, paths) {
  await each(combinations(paths, t.lab.families), ([path, family]) => segments(t, path, family));
}

const withoutChecksum = (t, paths) =>
  each(paths, ([client, target, backend]) =>
    t.expect(client, target, [backend], { ...UDP, families: [4], socketOptions: [NO_UDP_CHECKSUM] }),
  );

const made = new WeakMap();
/** The same Services serve each of these behaviours. */
function onAllPaths(name, run, options) {
  return behaviour(
    name,
    async (t, lab) => {
      if (!made.has(lab)) made.set(lab, allPaths(t));
      await run(t, sparingTunnel(t, await made.get(lab)));
    },
    { alone: true, ...options },
  );
}

export const behaviours = [
  onAllPaths('datagrams of every size are echoed whole', (t, paths) => fragments(t, paths, SIZES), {
    tags: ['core'],
  }),

  onAllPaths('a flow may start with a fragmented datagram', (t, paths) =>
    inTurn(paths, async ([client, target, backend]) => {
      // Another flow first, which may be told of a smaller MTU.
      for (const family of t.lab.families)
        await t.cluster.probe(client, target.ip[family], target.port, { protocol: 'udp', size: 4000 });
      await t.expect(client, target, [backend], { ...UDP, size: 4000 });
    }),
  ),

  onAllPaths('IP options and IPv6 extension headers pass, in fragments too', extraHeaders, {
    tags: ['core'],
  }),

  onAllPaths('UDP segmentation offload works', offloadedSends),

  onAllPaths('a datagram without a checksum is delivered', withoutChecksum, {
    when: ({ families }) => families.includes(4),
  }),

  onAllPaths(
    'bulk TCP arrives intact',
    (t, paths) =>
      each(paths, ([client, target, backend]) =>
        t.expect(client, target, [backend], { protocols: ['tcp'], count: 1, size: 1_000_000 }),
      ),
    { tags: ['core'] },
  ),

  onAllPaths('checksums are right with offload off', async (t, paths) => {
    const { lab } = t;
    const [everyday, empty, deaf] = await Promise.all([
      everydayTraffic(t),
      t.served([]),
      t.served([lab.a1, lab.b1], { ports: [{ port: 80, targetPort: 9, protocol: 'UDP' }] }),
    ]);
    await lab.setOffload(false);
    t.after(async () => {
      await lab.setOffload(true);
      if (t.setting.mode?.startsWith('xdp')) await lab.setXdpReady(true);
    });
    await everyday();
    await t.expectEverywhere(empty, 'refused');
    await t.expectEverywhere(deaf, 'refused', UDP);
    await fragments(t, paths, { 4: [1473, 4001], 6: [1453, 4001] });
    await extraHeaders(t, paths);
    const fromElsewhere = paths.filter(([client]) => client !== lab.n1);
    // The kernel loses the node's own bundle at a tunnel: docs/differences.md lists that among the known faults.
    const tunnelled = ([client, , backend]) =>
      t.setting.flavour === 'vxlan' && client === lab.n1 && backend === lab.b1;
    const veer = paths.filter((path) => !tunnelled(path));
    await offloadedSends(t, t.differs('Segmentation without offload', { veer, kubeProxy: fromElsewhere }));
    if (lab.families.includes(4)) await withoutChecksum(t, paths);
  }),
];
