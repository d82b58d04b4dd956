import assert from 'node:assert/strict';
import { join } from 'node:path';
import { exec } from '../../lab/process.js';
import { SCRATCH } from '../../lab/sandbox.js';
import { REPOSITORY } from '../../lab/tools.js';
import { datagramOf, ethernetHeader, opening } from '../../packet/packets.js';
import { CLOSING_PORT, CONNECTIONS_PORT, DATAGRAM_PORT, IPERF_PORT, PINNED } from './contenders.js';

const SECONDS = 0.1;
const IPERF_BYTES = '250M';
const FLOOD_FRAMES = 30_000;
const SINK = join(REPOSITORY, 'out/test-bpf/sink.bpf.o');
/** A veth pair with no node on it, to measure what sending and counting cost. */
const BARE_WIRE = ['bare0', 'bare1'];
const FLOOD_PORT = 39_000;
/** With its headers and the frame check sequence, this makes 64 bytes on a wire. */
const FLOOD_PAYLOAD = Buffer.alloc(18, 1);

export async function buildTools(lab) {
  const tools = { connections: join(SCRATCH, 'connections'), flood: join(SCRATCH, 'flood') };
  await exec(['cc', '-O2', '-o', tools.connections, join(REPOSITORY, 'deploy/bench/connections.c')]);
  await exec(['cc', '-O2', '-o', tools.flood, join(import.meta.dirname, 'flood.c'), '-lbpf']);
  await lab.switch.configure(
    `link add ${BARE_WIRE[0]} type veth peer name ${BARE_WIRE[1]}`,
    BARE_WIRE.map((end) => `link set ${end} up`),
  );
  return tools;
}

const direct =
  ({ pod }) =>
  (port) => [pod.ip[4], port];
const clusterIP = ({ proxy }, target) =>
  proxy === 'none' ? direct(target) : (port) => [target.service.clusterIP[4], port];
const nodePort = ({ proxy, entry }, target) =>
  proxy === 'none'
    ? direct(target)
    : (port) => [entry.ip[4], target.service.object.spec.ports.find((each) => each.port === port).nodePort];

/** `of` gives the client, and a function from a server's port to the address and port to call. */
export const PATHS = {
  'pod-local': { label: 'Pod to cluster IP, same node', of: (c) => [c.client, clusterIP(c, c.near)] },
  'pod-remote': { label: 'Pod to cluster IP, across nodes', of: (c) => [c.client, clusterIP(c, c.far)] },
  node: { label: 'Node to cluster IP', of: (c) => [c.entry, clusterIP(c, c.far)] },
  'outside-local': { label: 'Node port, local backend', of: (c, lab) => [lab.ext, nodePort(c, c.near)] },
  'outside-remote': { label: 'Node port, remote backend', of: (c, lab) => [lab.ext, nodePort(c, c.far)] },
  hairpin: {
    label: 'Hairpin',
    of: (c) => (c.proxy === 'none' ? undefined : [c.near.pod, clusterIP(c, c.near)]),
  },
  direct: { label: "Not a Service's: pod to pod", of: (c) => [c.client, direct(c.near)], baseline: 'none' },
};

const run = async (host, argv, options) =>
  JSON.parse((await host.exec([...PINNED, ...argv], options)).stdout);

async function connectionRate({ tools, contender, client, to }, port, ...mode) {
  const { perSecond, failed } = await run(client, [tools.connections, ...to(port), SECONDS, ...mode]);
  assert.equal(failed, 0, `${failed} connections failed under ${contender.label}`);
  return perSecond;
}

const macOf = async (host, device) =>
  Buffer.from(
    (await host.links()).find(({ ifname }) => ifname === device).address.replaceAll(':', ''),
    'hex',
  );

/** The entry node alone: frames go in by its NIC, and are counted and dropped as they come out. */
async function flood({ lab, tools, contender: { entry }, client, to }) {
  const [address, port] = to(DATAGRAM_PORT);
  const answer = await client.probe(address, port, { protocol: 'udp', sourcePort: FLOOD_PORT });
  assert.ok(answer.backend, `the flow to flood was ${answer}`);
  const packet = opening('udp', client.ip[4], address, port, {
    sourcePort: FLOOD_PORT,
    payload: FLOOD_PAYLOAD,
  });
  const link = ethernetHeader(await macOf(entry, entry.uplink), await macOf(lab.rtr, 'eth0'), 4);
  const input = Buffer.concat([link, datagramOf(packet)]);
  const rate = async (...devices) =>
    (await run(lab.switch, [tools.flood, SINK, ...devices, FLOOD_FRAMES], { input })).perSecond / 1e6;
  const [packets, toolAlone] = [await rate(entry.name, entry.name), await rate(...BARE_WIRE)];
  return { packets, netPackets: 1 / (1 / packets - 1 / toolAlone) };
}

/** `take` gives one sample of each of its `figures`. */
export const MEASURES = {
  connections: {
    figures: { connections: { label: 'connections/s, ended by a reset' } },
    take: async (setting) => ({ connections: await connectionRate(setting, CONNECTIONS_PORT) }),
  },
  closing: {
    figures: { closing: { label: 'connections/s, closed in order' } },
    // Each has a server to itself and no masquerading. Elsewhere the server's TIME-WAIT sockets stall any proxy.
    paths: ['pod-local', 'pod-remote'],
    take: async (setting) => ({ closing: await connectionRate(setting, CLOSING_PORT, 'closing') }),
  },
  iperf3: {
    figures: { throughput: { label: 'iperf3, Gbit/s' } },
    async take({ client, to }) {
      const [address, port] = to(IPERF_PORT);
      const { end } = await run(client, [
        'iperf3',
        '--json',
        '--client',
        address,
        '--port',
        port,
        '--bytes',
        IPERF_BYTES,
      ]);
      return { throughput: end.sum_received.bits_per_second / 1e9 };
    },
  },
  latency: {
    figures: {
      p50: { label: 'round trip p50, µs', lowerIsBetter: true },
      p99: { label: 'round trip p99, µs', lowerIsBetter: true },
    },
    take: ({ tools, client, to }) =>
      run(client, [tools.connections, ...to(CONNECTIONS_PORT), SECONDS, 'requests']),
  },
  // Last, because GRO, which makes a veth receive as a NIC does, would change the other measures.
  packets: {
    figures: {
      packets: { label: '64-byte packets/s on one core, millions' },
      netPackets: { label: 'the same, less the time of the sender' },
    },
    paths: ['outside-remote'],
    prepare: ({ entry }) => entry.exec(['ethtool', '-K', entry.uplink, 'gro', 'on']),
    take: flood,
  },
};
