// Fragments that overtake the first one, which alone has the ports.
import assert from 'node:assert/strict';
import { closeSync } from 'node:fs';
import { until } from '../../lab/index.js';
import { rawSocket } from '../../lab/raw.js';
import { datagramOf, familyOf } from '../../lab/packets.js';
import { combinations, range, sendTogether } from '../../support/concurrency.js';
import {
  FRAGMENT_BYTES,
  fragmentsOf,
  freshId,
  inbox,
  incompleteDatagrams,
  sendFragments,
} from '../../support/parity/fragments.js';
import { receiveBuffer } from '../../support/parity/socket-options.js';
import { pathsTo, target } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';
import { plugIntoSwitch } from '../../support/parity/wiring.js';

const PORT = 8093;
const PORTS = [{ port: 80, targetPort: PORT, protocol: 'UDP' }];
/** Other behaviours may turn on conntrack in a sender, which would put the fragments back in order. */
const ALONE = { alone: true };
const RACES = 1000;

const inOrder = (fragments) => fragments;
const reversed = (fragments) => fragments.toReversed();
const LARGEST = { name: '60 kB, reversed', size: 60_000, reorder: reversed };
const SHAPES = [
  { name: 'two fragments, swapped', size: 2000, reorder: reversed },
  { name: 'a last fragment of one byte, swapped', size: FRAGMENT_BYTES - 7, reorder: reversed },
  {
    name: 'the first fragment in the middle',
    size: 6000,
    reorder: ([first, ...rest]) => rest.toSpliced(2, 0, first),
  },
  LARGEST,
];
/** Their early fragments take more than the 4 MB that a kernel spends on reassembly. */
const STREAM = range(45).map((turn) => ({ ...LARGEST, name: `datagram ${turn} of a stream` }));

/** Runs `action`, after which no host may have more datagrams waiting for reassembly than before. */
async function leavingNothing(hosts, label, action) {
  const before = hosts.map(incompleteDatagrams);
  const result = await action();
  for (const [index, host] of hosts.entries()) {
    // The kernel gives up on them by itself after 30 seconds.
    await until(
      `${host.name} to keep no fragment of ${label}`,
      () => incompleteDatagrams(host) <= before[index],
      { timeout: 5000, interval: 1 },
    );
  }
  return result;
}

/**
 * Plays each shape on a new flow of each `[client, target, server]`, one at a time, since a socket has room for only
 * two of the largest. `play` gives the datagrams that arrived, as `[inbox, payload]`; none may arrive again.
 */
async function onEach(t, paths, play, shapes = SHAPES) {
  const servers = new Map();
  const delivered = [];
  for (const [[client, to, server], family, shape] of combinations(paths, t.lab.families, shapes)) {
    const key = `${server.name} ${family}`;
    if (!servers.has(key)) servers.set(key, inbox(t, server, family, PORT));
    const label = `${client.name} to ${to.name} at ${to.ip[family]}, served by ${server.name} (${shape.name})`;
    const flow = {
      label,
      client,
      server,
      frontend: { address: to.ip[family], port: to.port },
      near: inbox(t, client, family, t.cluster.cacheablePort(client)),
      far: servers.get(key),
    };
    const arrived = await leavingNothing([client, server, ...t.lab.nodes], label, () => play(flow, shape));
    delivered.push(...arrived.map((datagram) => [label, ...datagram]));
  }
  for (const [label, { copiesOf }, payload] of delivered) assert.equal(copiesOf(payload).length, 1, label);
}

async function request({ label, client, frontend, near, far }, { size, reorder, id }, which = 'the') {
  const payload = sendFragments(client, near, frontend, size, reorder, { id });
  await far.senderOf(payload, `${which} request of ${label}`);
  return [[far, payload]];
}

async function reply({ label, server, frontend, near, far }, { size, reorder }) {
  const query = Buffer.from(label);
  near.socket.send(query, frontend.port, frontend.address);
  const peer = await far.senderOf(query, `the request of ${label}`);
  const payload = sendFragments(server, far, peer, size, reorder);
  const { address, port } = await near.senderOf(payload, `the reply of ${label}`);
  assert.deepEqual({ address, port }, frontend, label);
  return [[near, payload]];
}

/** The first request opens the flow, and the second finds it. */
const requests = async (flow, shape) => [
  ...(await request(flow, shape, 'the first')),
  ...(await request(flow, shape, 'the second')),
];

const exchange = async (flow, shape) => [...(await request(flow, shape)), ...(await reply(flow, shape))];

/** Backends on the entry node, on another, and on a host whose fragments no node has put in order. */
async function servicePaths(t, hostNumber) {
  const { a1, b1, ext } = t.lab;
  const backends = [a1, b1, await plugIntoSwitch(t, hostNumber)];
  const [local, ...services] = await Promise.all([
    t.served([a1], { ports: PORTS, externalTrafficPolicy: 'Local' }),
    ...backends.map((backend) => t.served([backend], { ports: PORTS })),
  ]);
  const paths = services.flatMap((service, index) =>
    pathsTo(t.lab, service).map((path) => [...path, backends[index]]),
  );
  return [...paths, [ext, local.at.loadBalancerIP, a1]];
}

/** Datagrams of two fragments from a client to a frontend. Every other one opens a flow. */
function halvedDatagrams(t, client, to, family) {
  const sources = range(RACES / 2).map(() => ({
    address: client.ip[family],
    port: t.cluster.cacheablePort(client),
  }));
  const frontend = { address: to.ip[family], port: to.port };
  return range(RACES).map((turn) => fragmentsOf(sources[turn >> 1], frontend, 100, { fragmentBytes: 64 }));
}

/** Two threads send a list of fragments each, in step. Then each of `datagrams` must have arrived, once. */
async function race(t, client, lists, datagrams, far) {
  const { destination } = lists[0][0];
  const sends = lists.map((list) => {
    const fd = client.within(() => rawSocket(familyOf(list[0])));
    t.after(() => closeSync(fd));
    return list.map((fragment) => ({ fd, bytes: new Uint8Array(datagramOf(fragment)) }));
  });
  await sendTogether(sends, destination);
  for (const [turn, [{ payload }]] of datagrams.entries()) {
    const label = `datagram ${turn} of ${client.name} to ${destination}`;
    await far.senderOf(payload, label);
    assert.equal(far.copiesOf(payload).length, 1, label);
  }
}

export const behaviours = [
  behaviour(
    'a request whose fragments are out of order is delivered',
    async (t, { n1 }) => {
      // The node's conntrack reassembles what the node itself sends.
      const paths = (await servicePaths(t, 62)).filter(([client]) => client !== n1);
      await onEach(t, paths, requests);
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a reply whose fragments are out of order is delivered',
    async (t) => onEach(t, await servicePaths(t, 63), reply),
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    "a datagram that is not a Service's arrives once although its fragments are out of order",
    async (t, { a1, b1, c1, n1, ext }) => {
      const pairs = [...[a1, b1, n1, ext].map((server) => [c1, server]), [ext, n1]];
      const paths = pairs.map(([client, server]) => [client, target(server.name, server.ip, PORT), server]);
      await onEach(t, paths, exchange);
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    "a stream of datagrams out of order, served or refused, does not fill the node's reassembly memory",
    async (t, { a1, ext }) => {
      const [served, refused] = await Promise.all(
        [[a1], []].map((backends) => t.served(backends, { ports: PORTS })),
      );
      const play = (flow, shape) => {
        const { client, near, frontend } = flow;
        sendFragments(
          client,
          near,
          { ...frontend, port: refused.at.nodePort.port },
          shape.size,
          shape.reorder,
        );
        return exchange(flow, shape);
      };
      await onEach(t, [[ext, served.at.nodePort, a1]], play, STREAM);
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a flow that is busy enough for a shortcut loses no datagram that is out of order',
    async (t, { a1, b1, c1, ext }) => {
      const [near, far] = await Promise.all([a1, b1].map((backend) => t.served([backend], { ports: PORTS })));
      const paths = [
        [c1, near.at.clusterIP, a1],
        [c1, far.at.clusterIP, b1],
        [ext, near.at.nodePort, a1],
      ];
      const play = async (flow, shape) => {
        const arrived = [];
        for (const turn of range(100))
          arrived.push(...(await exchange({ ...flow, label: `${flow.label}, turn ${turn}` }, shape)));
        return arrived;
      };
      const granted = () => t.lab.n1.metric('veer_events_total', { event: 'shortcut_granted' });
      const hasShortcuts = underVeer(t.setting) && t.setting.mode === 'tc';
      const before = hasShortcuts && (await granted());
      await onEach(t, paths, play, [{ name: '12 kB, reversed', size: 12_000, reorder: reversed }]);
      if (hasShortcuts) assert.ok((await granted()) > before, 'no flow got a shortcut');
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'datagrams with more fragments out of order than can be held harm no others',
    async (t, { a1, ext }) => {
      const service = await t.served([a1], { ports: PORTS });
      // 126 fragments come early. The kernel may give up on such a datagram too, so only the next one must arrive.
      const play = (flow, shape) => {
        sendFragments(flow.client, flow.near, flow.frontend, 16_200, shape.reorder, { fragmentBytes: 128 });
        return request(flow, SHAPES[0], 'the next');
      };
      const ascending = ([first, ...rest]) => [...rest, first];
      const shapes = range(50).map((turn) => ({
        name: `turn ${turn}`,
        reorder: turn % 2 ? reversed : ascending,
      }));
      await onEach(t, [[ext, service.at.nodePort, a1]], play, shapes);
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a datagram that is refused or dropped leaves no fragment on the node, in order or out of order',
    async (t, { n1, ext }) => {
      const [refusing, dropping] = await Promise.all([
        t.served([], { ports: PORTS }),
        t.served([t.lab.b1], { ports: PORTS, externalTrafficPolicy: 'Local' }),
      ]);
      const paths = [...pathsTo(t.lab, refusing), [ext, dropping.at.nodePort]].filter(
        ([client]) => client !== n1,
      );
      const shapes = [...SHAPES, { name: 'in order', size: 6000, reorder: inOrder }];
      const plain = await t.served([t.lab.a1]);
      for (const [[client, to], family, shape] of combinations(paths, t.lab.families, shapes)) {
        const from = { address: client.ip[family], port: t.cluster.cacheablePort(client) };
        await leavingNothing([n1], `${client.name} to ${to.name} at ${to.ip[family]} (${shape.name})`, () => {
          sendFragments(client, from, { address: to.ip[family], port: to.port }, shape.size, shape.reorder);
          // Once this later probe is answered, the fragments have arrived.
          return t.expect(client, plain.at.nodePort, [t.lab.a1], {
            families: [family],
            protocols: ['udp'],
            count: 1,
          });
        });
      }
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a datagram out of order may have the IP id of an earlier one to another port',
    async (t, { a1, b1, n1, ext }) => {
      const services = await Promise.all([a1, b1].map((backend) => t.served([backend], { ports: PORTS })));
      const paths = [
        [ext, services[0].at.nodePort, a1],
        [ext, services[1].at.nodePort, b1],
        [ext, target(n1.name, n1.ip, PORT), n1],
      ];
      const id = freshId();
      // Each path begins with an early fragment, and follows another path's datagram of either kind.
      const [early, late] = [reversed, inOrder].map((reorder) => ({
        name: reorder.name,
        size: 3000,
        reorder,
        id,
      }));
      const flows = [];
      await onEach(t, paths, (flow) => (flows.push(flow), []), [early]);
      for (const [earlier, shape, later] of combinations(flows, [early, late], flows)) {
        await request(earlier, shape, 'the earlier');
        await request(later, early, `after that of ${earlier.label}, the`);
      }
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a datagram is delivered when its fragments arrive on two CPUs at once, in order or out of order',
    async (t, { a1, c1, n1, ext }) => {
      const { at } = await t.served([a1], { ports: PORTS });
      for (const family of t.lab.families) {
        const far = inbox(t, a1, family, PORT, [receiveBuffer(16 * 2 ** 20)]);
        for (const [client, to] of [
          [c1, at.clusterIP],
          [ext, at.nodePort],
        ]) {
          const datagrams = halvedDatagrams(t, client, to, family);
          const lists = range(2).map((index) => datagrams.map((fragments) => fragments[index]));
          await leavingNothing([n1], 'racing datagrams', () => race(t, client, lists, datagrams, far));
        }
      }
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a datagram out of order is delivered while another CPU gets fragments whose first never comes',
    async (t, { a1, c1, families: [family] }) => {
      const { at } = await t.served([a1], { ports: PORTS });
      const far = inbox(t, a1, family, PORT, [receiveBuffer(16 * 2 ** 20)]);
      const [datagrams, ...others] = range(5).map(() => halvedDatagrams(t, c1, at.clusterIP, family));
      const [fillers, ...orphans] = others.map((list) => list.map(([, last]) => last));
      // A filler takes the slot that the previous datagram has freed, so both CPUs find the ring full.
      const own = datagrams.flatMap(([first, last], turn) => [fillers[turn], last, first]);
      await race(t, c1, [own, orphans.flat()], datagrams, far);
    },
    // Under kube-proxy the orphaned fragments would stay in the node's reassembly memory, at the expense of later behaviours.
    { ...ALONE, when: underVeer, tags: ['core'] },
  ),
];
