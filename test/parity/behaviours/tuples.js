// Flows that compete for one tuple.
import assert from 'node:assert/strict';
import dgram from 'node:dgram';
import { parseGreeting } from '../../lab/backend.js';
import { BACKEND_PORT, outcomeOf, until } from '../../lab/index.js';
import { openSocket } from '../../lab/sockets.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { combinations, each, range, sendTogether } from '../../support/concurrency.js';
import { tcpCounter } from '../../support/parity/counters.js';
import { bothProtocols, frontendsOf, target } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';

const ordersOf = (items) =>
  items.length < 2
    ? [items]
    : items.flatMap((item, at) => ordersOf(items.toSpliced(at, 1)).map((rest) => [item, ...rest]));

/** Opens flows from one source port to each target in turn, and has all of them work side by side. */
async function sharePort(t, client, targets, backend) {
  const sourcePort = t.cluster.cacheablePort(client);
  const flows = [];
  for (const to of targets) {
    const opened = await t.hold([[client, to]], { sourcePort });
    for (const flow of opened) {
      flow.label += ` after [${targets.slice(0, targets.indexOf(to)).map(({ name }) => name)}]`;
      assert.ok(flow.first.backend === backend.name, `${flow.label}: ${outcomeOf(flow.first)}`);
    }
    flows.push(...opened);
  }
  await t.expectHeld(flows, backend);
}

const clashes = (who, clientOf) =>
  behaviour(
    `one source port of ${who} serves two Services and their backend, in every order`,
    async (t, lab) => {
      for (const backend of [lab.a1, lab.b1]) {
        const [first, second] = await each(range(2), () => t.served([backend], { type: 'ClusterIP' }));
        const targets = [
          first.at.clusterIP,
          second.at.clusterIP,
          target(backend.name, backend.ip, BACKEND_PORT),
        ];
        await each(ordersOf(targets), (order) => sharePort(t, clientOf(lab), order, backend));
      }
    },
  );

/** Two threads send the first datagrams of each of `count` sockets at once. Gives each socket's replies. */
async function race(host, address, family, count) {
  // Bound first: of two threads that send from an unbound socket, the kernel may give one source port 0.
  const fds = range(count).map(() => openSocket(host, 'udp', family));
  const sockets = fds.map((fd) => host.own(dgram.createSocket(`udp${family}`).bind({ fd })));
  const replies = sockets.map((socket) => {
    const received = [];
    socket.on('message', (message, from) => {
      received.push(`${parseGreeting(String(message)).backend} as ${from.address}`);
    });
    return received;
  });
  const sends = fds.map((fd) => ({ fd, bytes: Buffer.alloc(64) }));
  await sendTogether([sends, sends], address, 80);
  await until(
    `both replies from ${address} on each socket`,
    () => replies.every(({ length }) => length === 2),
    {
      timeout: PATIENCE,
    },
  );
  sockets.forEach((socket) => host.release(socket));
  return replies;
}

export const behaviours = [
  clashes('a pod', ({ c1 }) => c1),
  clashes('the node', ({ n1 }) => n1),

  behaviour('one source port of an outside client serves two frontends of one backend', async (t, lab) => {
    const shapes = [
      [lab.a1, 'Local'],
      [lab.a1, 'Cluster'],
      [lab.b1, 'Cluster'],
    ];
    await each(shapes, async ([backend, externalTrafficPolicy]) => {
      const { at } = await t.served([backend], { externalTrafficPolicy });
      await each(ordersOf([at.nodePort, at.loadBalancerIP]), (order) =>
        sharePort(t, lab.ext, order, backend),
      );
    });
  }),

  behaviour(
    "a masqueraded flow and the node's own share a port, in either order",
    async (t, lab) => {
      const { a1, b1, n1, n2, ext } = lab;
      await each(combinations([a1, b1, n2], [false, true]), async ([backend, nodeFirst]) => {
        const service = await t.served([backend]);
        const own = [n1, target(backend.name, backend.ip, BACKEND_PORT)];
        const flows = [];
        if (nodeFirst) {
          const sourcePort = t.cluster.cacheablePort(n1);
          flows.push(...(await t.hold([own], { sourcePort })));
          flows.push(...(await t.hold([[ext, service.at.nodePort]], { sourcePort })));
        } else {
          for (const flow of await t.hold([[ext, service.at.nodePort]])) {
            const same = {
              families: [flow.family],
              protocols: [flow.protocol],
              sourcePort: flow.first.sourcePort,
            };
            flows.push(flow, ...(await t.hold([own], same)));
          }
        }
        await t.expectHeld(flows, backend);
      });
    },
    { alone: true },
  ),

  behaviour(
    "a reply to the CNI's masquerade is not taken for a node-port flow",
    async (t, { b1, c1, n1, ext }) => {
      const service = await t.served([b1], { ports: bothProtocols(80, BACKEND_PORT, { nodePort: 30_004 }) });
      await each([c1, n1], async (client) => {
        const options = { sourcePort: service.nodePort };
        const flows = await t.hold([[client, target('an outside server', ext.ip, BACKEND_PORT)]], options);
        await t.expect(ext, service.at.nodePort, [b1]);
        await t.expectHeld(flows, ext);
      });
    },
  ),

  behaviour("masquerading keeps the client's port when it is free", async (t, { a1, b1, ext }) => {
    // Flannel masquerades what enters the overlay by itself, with random ports.
    await each(t.setting.flavour === 'vxlan' ? [a1] : [a1, b1], async (backend) => {
      // No other flow goes to this port, so none can have drawn the client's at random.
      await t.serve(backend, 8092);
      const { at } = await t.served([backend], { ports: bothProtocols(80, 8092) });
      const flows = await t.hold([[ext, at.nodePort]], { sourcePort: backend === a1 ? 7001 : 7002 });
      await t.expectHeld(flows, backend);
      const kept = flows.every(({ first }) => first.sourcePort === first.localPort);
      assert.equal(kept, t.differs('Masquerade port', { veer: true, kubeProxy: false }));
    });
  }),

  behaviour(
    'many clients with the same source ports connect without a repeated SYN',
    async (t, lab) => {
      const { b1, n3, ext } = lab;
      const { nodePort } = frontendsOf(await t.served([b1]), n3);
      const clients = range(50, 100).map((number) => ({
        name: `outside host ${number}`,
        host: ext,
        ip: { 4: `203.0.113.${number}`, 6: `2001:db8:e::${number}` },
      }));
      await t.add(ext, (family) => clients.map(({ ip }) => `address ${ip[family]} dev eth0 preferred_lft 0`));
      // Neighbour discovery for all at once would be part of the race.
      await each(clients, (client) => t.expect(client, nodePort, [b1], { protocols: ['udp'], count: 1 }));
      const before = tcpCounter(ext, 'TCPSynRetrans');
      await each(combinations(clients, [7100, 7101]), ([client, sourcePort]) =>
        t.expect(client, nodePort, [b1], { sourcePort, count: 1 }),
      );
      assert.equal(tcpCounter(ext, 'TCPSynRetrans'), before);
    },
    { alone: true },
  ),

  behaviour(
    'two first datagrams at once both arrive, at one backend',
    async (t, { families, a1, b1, c1, n1 }) => {
      const { clusterIP } = await t.served([a1, b1], { type: 'ClusterIP' });
      t.differences.add('Racing datagrams');
      for (const [client, family] of combinations([c1, n1], families)) {
        for (const [first, second] of await race(client, clusterIP[family], family, 100)) {
          assert.equal(first, second);
          assert.ok(first.endsWith(` as ${clusterIP[family]}`), first);
        }
      }
    },
    { alone: true, when: underVeer },
  ),
];
