// What is measured, and the servers that each measure needs.
import assert from 'node:assert/strict';
import { pinned, rateOf, run } from './client.js';
import { timeOn } from './node-time.js';
import { DATAGRAM_PORT, flood } from './packets.js';
import { endsOf, PATHS } from './paths.js';
import { QUERY_PORTS, queryRate } from './queries.js';
import { requestRate, startNginx, WEB_PACKAGES, widenPorts } from './web.js';

const SECONDS = 0.1;
/** The length of a sample in the measures that have several clients. */
const LONGER_SECONDS = 0.2;
const IPERF_BYTES = '250M';

const ownServer =
  (mode) =>
  ({ tools, pod, port, core }) =>
    pod.spawn(pinned([tools.connections, mode, port], core));

export const CONNECTIONS = { port: 7000, start: ownServer('serve') };
/** This server has its own port, so that state left by the other measures' connections cannot interfere. */
const CLOSING = { port: 7001, start: ownServer('serve') };
const IPERF = {
  port: 5201,
  start: ({ pod, port }) => pod.spawn(pinned(['iperf3', '--server', '--port', port])),
};

const WITHOUT_SCENARIO = Object.keys(PATHS).filter((path) => !PATHS[path].scenario);
const FROM_POD = ['pod-local', 'pod-remote'];

async function connectionRate({ tools, contender, client, to }, { port }, ...mode) {
  return rateOf(await run(client, [tools.connections, ...to(port), SECONDS, ...mode]), contender);
}

async function transfer({ client, to }, ...flags) {
  const [address, port] = to(IPERF.port);
  const argv = ['iperf3', '--json', '--client', address, '--port', port, '--bytes', IPERF_BYTES, ...flags];
  return (await run(client, argv)).end.sum_received;
}

async function fleetRate({ tools, contender }) {
  const { clients, pods, service } = contender.fleet;
  const addresses = contender.proxy === 'none' ? pods.map(({ ip }) => ip[4]) : [service.clusterIP[4]];
  const argv = [
    'turns',
    CONNECTIONS.port,
    LONGER_SECONDS,
    addresses.join(),
    ...clients.map(({ netns }) => netns),
  ];
  return rateOf(await run(clients[0], [tools.connections, ...argv]), contender);
}

/** One shell starts both clients, since two spawns from here would be several milliseconds apart. */
async function bothCoresRate({ tools, contender, path }) {
  const commands = contender.pairs.map(({ client, target, core }) => {
    const { to } = endsOf(path, contender, target);
    const argv = [tools.connections, ...to(CONNECTIONS.port), LONGER_SECONDS];
    return pinned(['nsenter', `--net=${client.netns}`, ...argv], core).join(' ');
  });
  const { stdout, stderr } = await contender.entry.exec(['sh', '-c', `${commands.join(' & ')}; wait`]);
  const rates = stdout.match(/.+/g)?.map((line) => rateOf(JSON.parse(line), contender));
  assert.equal(rates?.length, commands.length, stderr);
  return rates.reduce((sum, rate) => sum + rate);
}

const web = (figure, label, port, ...flags) => ({
  figures: { [figure]: { label } },
  paths: FROM_POD,
  usualPaths: [],
  packages: WEB_PACKAGES,
  servers: [{ port, start: startNginx }],
  prepare: widenPorts,
  take: async (setting) => ({ [figure]: await requestRate(setting, port, ...flags) }),
});

/**
 * `take` gives one sample of each of its `figures`. A measure can run on its `paths`; unless paths are named, it runs on
 * its `usualPaths` and in its headline cases. `servers` run in the path's backend, unless a `scenario` brings its own.
 * `prepare` may return a function that undoes it.
 */
export const MEASURES = {
  connections: {
    figures: { connections: { label: 'connections/s, ended by a reset' } },
    paths: Object.keys(PATHS),
    servers: [CONNECTIONS],
    take: async (setting) => ({ connections: await connectionRate(setting, CONNECTIONS) }),
  },
  closing: {
    figures: { closing: { label: 'connections/s, closed in order' } },
    // On these paths the client has a server to itself and is not masqueraded. On the others, the server's
    // TIME-WAIT sockets stall any proxy.
    paths: FROM_POD,
    servers: [CLOSING],
    take: async (setting) => ({ closing: await connectionRate(setting, CLOSING, 'closing') }),
  },
  iperf3: {
    figures: { throughput: { label: 'iperf3, Gbit/s' } },
    paths: [...WITHOUT_SCENARIO, 'uncached'],
    usualPaths: ['pod-remote', 'outside-remote'],
    servers: [IPERF],
    take: async (setting) => ({ throughput: (await transfer(setting)).bits_per_second / 1e9 }),
  },
  download: {
    figures: { entryTime: { label: "the entry node's CPU for a download, ms/GB", lowerIsBetter: true } },
    paths: ['outside-remote'],
    servers: [IPERF],
    async take(setting) {
      const { result, milliseconds } = await timeOn(setting.contender.entry, () =>
        transfer(setting, '--reverse'),
      );
      return { entryTime: milliseconds / (result.bytes / 1e9) };
    },
  },
  latency: {
    figures: {
      p50: { label: 'round trip p50, µs', lowerIsBetter: true },
      p99: { label: 'round trip p99, µs', lowerIsBetter: true },
    },
    paths: Object.keys(PATHS),
    usualPaths: ['pod-remote', 'outside-remote'],
    servers: [CONNECTIONS],
    take: ({ tools, client, to }) =>
      run(client, [tools.connections, ...to(CONNECTIONS.port), SECONDS, 'requests']),
  },
  udp: {
    figures: { udp: { label: 'UDP queries/s, each a new flow' } },
    paths: FROM_POD,
    servers: QUERY_PORTS.map((port) => ({ port, protocol: 'UDP', start: ownServer('answer') })),
    take: async (setting) => ({ udp: await queryRate(setting) }),
  },
  'nginx-keepalive': web('nginxKeepalive', 'nginx requests/s, keep-alive', 8001),
  'nginx-close': web('nginxClose', 'nginx requests/s, no keep-alive', 8002, '--header=Connection: close'),
  'both-cores': {
    figures: { bothCores: { label: 'connections/s, both cores' } },
    paths: ['pod-local'],
    scenario: 'pairs',
    take: async (setting) => ({ bothCores: await bothCoresRate(setting) }),
  },
  fleet: {
    figures: { fleet: { label: 'connections/s, 50 clients over 20 backends' } },
    paths: ['pod-local'],
    scenario: 'fleet',
    take: async (setting) => ({ fleet: await fleetRate(setting) }),
  },
  // This measure runs last. It turns on GRO so that a veth receives as a NIC does, which would change the other
  // measures that use the uplink.
  packets: {
    figures: {
      packets: { label: '64-byte packets/s on one core, millions' },
      netPackets: { label: 'the same, less the time of the sender' },
    },
    paths: ['outside-remote'],
    servers: [{ port: DATAGRAM_PORT, protocol: 'UDP' }],
    async prepare({ entry }) {
      await entry.exec(['ethtool', '-K', entry.uplink, 'gro', 'on']);
    },
    take: flood,
  },
};
