// ICMP errors, path-MTU discovery and stray segments.
import assert from 'node:assert/strict';
import { closeSync } from 'node:fs';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import ipaddr from 'ipaddr.js';
import { BACKEND_PORT, udpSocket } from '../../lab/index.js';
import { DOMAIN, SOCKET_TYPE, socketAddress, syscall } from '../../lab/syscalls.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { combinations, each } from '../../support/concurrency.js';
import { tcpCounter } from '../../support/parity/counters.js';
import { hopLimit, reportErrors } from '../../support/parity/socket-options.js';
import { bothProtocols, pathsTo } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';

const NARROW = 1280;

const TCP = 6;
const BULK = { protocols: ['tcp'], count: 1, size: 100_000 };

/** Narrows the route from `router` to `host`. The return route, and what either end advertises, stay as they are. */
async function narrow(t, router, host) {
  for (const [family, address] of Object.entries(host.ip)) {
    const ip = (...words) => router.exec(['ip', `-${family}`, '-json', 'route', ...words]);
    const [{ dev, gateway }] = JSON.parse((await ip('get', address)).stdout);
    const exact = JSON.parse((await ip('show', address)).stdout).length > 0;
    const route = [address, 'dev', dev, ...(gateway ? ['via', gateway, 'onlink'] : [])];
    await ip('replace', ...route, 'mtu', 'lock', NARROW);
    t.after(() => ip(exact ? 'replace' : 'delete', ...route));
  }
}

const forgetMtus = (t, hosts) =>
  each(combinations(hosts, t.lab.families), ([host, family]) =>
    host.exec(['ip', `-${family}`, 'route', 'flush', 'cache']),
  );

/** Transfers over each path in turn, from senders that know nothing of the path's MTU. */
async function transfer(t, paths, backend) {
  t.after(() => forgetMtus(t, [...paths.map(([client]) => client), backend]));
  for (const [client, target] of paths) {
    await forgetMtus(t, [client, backend]);
    await t.expect(client, target, [backend], BULK);
  }
}

/** Sends a segment of an open connection from its backend, with numbers that belong to no window. */
function sendStraySegment(backend, { family, first }) {
  const segment = Buffer.alloc(28);
  segment.writeUInt16BE(BACKEND_PORT, 0);
  segment.writeUInt16BE(first.sourcePort, 2);
  segment.writeUInt16BE(0x5010, 12);
  segment.writeUInt16BE(1000, 14);
  const addresses = [backend.ip[family], first.source].flatMap((ip) => ipaddr.parse(ip).toByteArray());
  const covered = Buffer.from([...addresses, 0, TCP, 0, segment.length, ...segment]);
  let sum = 0;
  for (let at = 0; at < covered.length; at += 2) sum += covered.readUInt16BE(at);
  segment.writeUInt16BE(0xffff - (sum % 0xffff), 16);

  const fd = backend.within(() => syscall('socket', DOMAIN[family], SOCKET_TYPE.raw, TCP));
  try {
    syscall('sendto', fd, segment, socketAddress(first.source));
  } finally {
    closeSync(fd);
  }
}

/** The client sends and closes its socket. The backend, on a connected socket, must hear that its answer was refused. */
async function answerClosedSocket(t, [client, target], backend, family, port) {
  const signal = AbortSignal.timeout(PATIENCE);
  const server = udpSocket(backend, family, { source: backend.ip[family], sourcePort: port });
  const socket = udpSocket(client, family, { sourcePort: t.cluster.cacheablePort(client) });
  try {
    socket.send('request', target.port, target.ip[family]);
    const [, peer] = await once(server, 'message', { signal });
    client.release(socket);
    server.connect(peer.port, peer.address, () => server.send('answer'));
    const [error] = await once(server, 'error', { signal });
    assert.equal(error.code, 'ECONNREFUSED');
  } catch (cause) {
    throw new Error(`${client.name} to ${backend.name} by ${target.ip[family]}: ${cause.message}`, { cause });
  } finally {
    client.release(socket);
    backend.release(server);
  }
}

export const behaviours = [
  behaviour(
    "a backend's refusal reaches the client",
    async (t, { a1, b1, n1, n2 }) => {
      await each([a1, b1, n1, n2], async (backend) => {
        const service = await t.served([backend], {
          name: `closed-${backend.name}`,
          ports: bothProtocols(80, 9),
        });
        await t.expectEverywhere(service, 'refused');
      });
    },
    { tags: ['core'] },
  ),

  behaviour(
    "a client's refusal reaches the backend",
    async (t, lab) => {
      await each([lab.a1, lab.b1], async (backend) => {
        const service = await t.served([backend], { ports: bothProtocols(80, 8089) });
        for (const path of pathsTo(lab, service)) {
          await each(lab.families, (family) => answerClosedSocket(t, path, backend, family, 8089));
        }
      });
    },
    { tags: ['core'] },
  ),

  behaviour('time exceeded reaches the client, from the entry node and from beyond', async (t, lab) => {
    const { at } = await t.served([lab.b1]);
    const expiring = [
      [lab.c1, at.clusterIP, 1],
      [lab.c1, at.clusterIP, 2],
      [lab.n1, at.clusterIP, 1],
      [lab.ext, at.nodePort, 2],
      [lab.ext, at.nodePort, 3],
    ];
    await each(combinations(expiring, lab.families), ([[client, target, hops], family]) => {
      const socketOptions = [hopLimit(family, hops), reportErrors(family)];
      const labelled = { ...target, name: `${target.name} with ${hops} hops` };
      return t.expect(client, labelled, 'unreachable', {
        families: [family],
        protocols: ['udp'],
        socketOptions,
      });
    });
  }),

  behaviour(
    'a backend learns the MTU of the path to an outside client',
    async (t, { a1, b1, n1, rtr, ext }) => {
      const shapes = [
        [a1, 'Local'],
        [a1, 'Cluster'],
        [b1, 'Cluster'],
        [n1, 'Local'],
      ];
      const services = await each(shapes, ([host, externalTrafficPolicy]) =>
        t.served([host], { externalTrafficPolicy }),
      );
      await narrow(t, rtr, ext);
      for (const [index, { at }] of services.entries()) {
        await transfer(
          t,
          [
            [ext, at.loadBalancerIP],
            [ext, at.nodePort],
          ],
          shapes[index][0],
        );
      }
    },
    { alone: true, tags: ['core'] },
  ),

  behaviour(
    'a backend learns the MTU of the path to a pod',
    async (t, { b1, c1, n1 }) => {
      const { at } = await t.served([b1]);
      await narrow(t, n1, c1);
      await transfer(
        t,
        [
          [c1, at.clusterIP],
          [c1, at.nodePort],
        ],
        b1,
      );
    },
    { alone: true, tags: ['core'] },
  ),

  ...[
    ['the entry node', 'n1'],
    ["the backend's node", 'n2'],
  ].map(([where, node]) =>
    behaviour(
      `a client learns the MTU of the path to a backend from ${where}`,
      async (t, lab) => {
        const service = await t.served([lab.b1]);
        await narrow(t, lab[node], lab.b1);
        const paths = pathsTo(lab, service);
        const notLooped = paths.filter(([client, { ip }]) => client.ip !== ip);
        await transfer(
          t,
          t.setting.mode === 'conntrack'
            ? notLooped
            : t.differs("The node's own node port", { veer: paths, kubeProxy: notLooped }),
          lab.b1,
        );
      },
      { alone: true, tags: ['core'] },
    ),
  ),

  behaviour(
    'a segment outside the window does not reset a connection',
    async (t, lab) => {
      const service = await t.served([lab.b1]);
      const flows = await t.hold(pathsTo(lab, service), { protocols: ['tcp'] });
      await t.expectHeld(flows, lab.b1);
      const resets = () => [lab.c1, lab.ext].map((host) => tcpCounter(host, 'OutRsts'));
      const before = resets();
      for (const flow of flows) sendStraySegment(lab.b1, flow);
      // A reset that the first exchange overtook would break the second.
      await t.expectHeld(flows, lab.b1);
      await t.expectHeld(flows, lab.b1);
      if (t.differs('Stray segments', { veer: true, kubeProxy: false })) assert.deepEqual(resets(), before);
    },
    { alone: true },
  ),

  behaviour(
    'a connection is reset at once when it speaks after the idle limit',
    async (t, { b1, c1, ext }) => {
      const { at } = await t.served([b1]);
      const flows = await t.hold(
        [
          [c1, at.clusterIP],
          [ext, at.nodePort],
        ],
        { protocols: ['tcp'] },
      );
      await t.expectHeld(flows, b1);
      // The test is about a timeout, and veer first checks a flow's expiry when it is five seconds old.
      await sleep(6500);
      await t.expectHeld(flows, t.differs('Forgotten connections', { veer: 'reset' }));
    },
    {
      restart: () => ({ flags: ['--tcp-idle-timeout=2s'] }),
      when: (setting) => underVeer(setting) && setting.mode === 'sockets',
      tags: ['vxlan-only'],
    },
  ),
];
