// Fragments that overtake the first one, which alone has the ports.
import assert from 'node:assert/strict';
import { udpSocket, until } from '../../lab/index.js';
import { PATIENCE } from '../cluster.js';
import { combinations } from '../concurrency.js';
import { sendFragments } from '../fragments.js';
import { pathsTo, target } from '../targets.js';
import { behaviour } from '../trial.js';
import { plugIntoSwitch } from '../wiring.js';

const PORT = 8093;
/** Other behaviours may turn on conntrack in a sender, which would put the fragments back in order. */
const ALONE = { alone: true };

const reversed = (fragments) => fragments.toReversed();
const SHAPES = [
  { name: 'two fragments, swapped', size: 2000, reorder: reversed },
  {
    name: 'the first fragment in the middle',
    size: 6000,
    reorder: ([first, ...rest]) => rest.toSpliced(2, 0, first),
  },
  { name: '60 kB, reversed', size: 60_000, reorder: reversed },
];

/** A UDP socket that keeps what it gets. */
function inbox(t, host, family, port) {
  const address = host.ip[family];
  const socket = udpSocket(host, family, { source: address, sourcePort: port });
  t.after(() => host.release(socket));
  const received = [];
  socket.on('message', (message, sender) => received.push({ message, sender }));
  const copiesOf = (payload) => received.filter(({ message }) => message.equals(payload));
  const senderOf = async (payload, what) =>
    (await until(what, () => copiesOf(payload)[0], { timeout: PATIENCE, interval: 1 })).sender;
  return { address, port, socket, copiesOf, senderOf };
}

/**
 * Plays each shape on a new flow of each `[client, target, server]`, one at a time, since a socket has room for only
 * two of the largest. `play` gives the datagrams that arrived, as `[inbox, payload]`; none may arrive again.
 */
async function onEach(t, paths, play) {
  const servers = new Map();
  const delivered = [];
  for (const [[client, to, server], family, shape] of combinations(paths, t.lab.families, SHAPES)) {
    const key = `${server.name} ${family}`;
    if (!servers.has(key)) servers.set(key, inbox(t, server, family, PORT));
    const label = `${client.name} to ${to.name} at ${to.ip[family]}, served by ${server.name} (${shape.name})`;
    const flow = {
      label,
      client,
      server,
      frontend: { address: to.ip[family], port: to.port },
      near: inbox(t, client, family, t.cluster.freshPort(client)),
      far: servers.get(key),
    };
    delivered.push(...(await play(flow, shape)).map((datagram) => [label, ...datagram]));
  }
  for (const [label, { copiesOf }, payload] of delivered) assert.equal(copiesOf(payload).length, 1, label);
}

/** The first request opens the flow, and the second finds it. */
async function requests({ label, client, frontend, near, far }, { size, reorder }) {
  const delivered = [];
  for (const turn of ['first', 'second']) {
    const payload = sendFragments(client, near, frontend, size, reorder);
    await far.senderOf(payload, `the ${turn} request of ${label}`);
    delivered.push([far, payload]);
  }
  return delivered;
}

async function reply({ label, server, frontend, near, far }, { size, reorder }) {
  const request = Buffer.from(label);
  near.socket.send(request, frontend.port, frontend.address);
  const peer = await far.senderOf(request, `the request of ${label}`);
  const payload = sendFragments(server, far, peer, size, reorder);
  const { address, port } = await near.senderOf(payload, `the reply of ${label}`);
  assert.deepEqual({ address, port }, frontend, label);
  return [[near, payload]];
}

/** Backends on the entry node, on another, and on a host whose fragments no node has put in order. */
async function servicePaths(t, hostNumber) {
  const { a1, b1, ext } = t.lab;
  const ports = [{ port: 80, targetPort: PORT, protocol: 'UDP' }];
  const backends = [a1, b1, await plugIntoSwitch(t, hostNumber)];
  const [local, ...services] = await Promise.all([
    t.served([a1], { ports, externalTrafficPolicy: 'Local' }),
    ...backends.map((backend) => t.served([backend], { ports })),
  ]);
  const paths = services.flatMap((service, index) =>
    pathsTo(t.lab, service).map((path) => [...path, backends[index]]),
  );
  return [...paths, [ext, local.at.loadBalancerIP, a1]];
}

export const behaviours = [
  behaviour(
    'a request whose fragments are out of order is delivered',
    async (t, { n1 }) => {
      // The node's conntrack reassembles what the node itself sends.
      const paths = (await servicePaths(t, 62)).filter(([client]) => client !== n1);
      await onEach(t, paths, requests);
    },
    ALONE,
  ),

  behaviour(
    'a reply whose fragments are out of order is delivered',
    async (t) => onEach(t, await servicePaths(t, 63), reply),
    ALONE,
  ),

  behaviour(
    "a datagram that is not a Service's arrives once although its fragments are out of order",
    async (t, { a1, b1, c1, n1, ext }) => {
      const pairs = [...[a1, b1, n1, ext].map((server) => [c1, server]), [ext, n1]];
      const paths = pairs.map(([client, server]) => [client, target(server.name, server.ip, PORT), server]);
      await onEach(t, paths, async (...both) => [...(await requests(...both)), ...(await reply(...both))]);
    },
    ALONE,
  ),
];
