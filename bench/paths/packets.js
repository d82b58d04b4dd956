// The packet rate of the entry node alone: frames go in by its NIC, and are counted and dropped as they come out.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { REPOSITORY } from '../../test/lab/tools.js';
import { datagramOf, ethernetHeader, opening } from '../../test/lab/packets.js';
import { run } from './client.js';

/** The port on which the lab's own backend answers. */
export const DATAGRAM_PORT = 8080;
/** A veth pair with no node on it, to measure what sending and counting cost. */
export const BARE_WIRE = ['bare0', 'bare1'];
const FLOOD_FRAMES = 30_000;
const SINK = join(REPOSITORY, 'out/bench-bpf/sink.bpf.o');
const FLOOD_PORT = 39_000;
/** With its headers and the frame check sequence, this makes 64 bytes on a wire. */
const FLOOD_PAYLOAD = Buffer.alloc(18, 1);

const macOf = async (host, device) =>
  Buffer.from(
    (await host.links()).find(({ ifname }) => ifname === device).address.replaceAll(':', ''),
    'hex',
  );

export async function flood({ lab, tools, contender: { entry }, client, to }) {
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
