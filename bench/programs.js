// Nanoseconds for one packet in each program, by the kernel's own clock around BPF_PROG_TEST_RUN.
import { join } from 'node:path';
import { DeviceFlag } from '../dist/layout/layout.generated.js';
import { REPOSITORY } from '../test/lab/tools.js';
import {
  ADDRESSES,
  answer,
  DEVICES,
  frameOf,
  NODE_PORT,
  OBJECTS,
  opening,
  PacketNode,
} from '../test/support/packet/harness.js';
import { describeMachine, markdownTable, median, writeResults } from '../test/support/report.js';

const RUNS = 5000;
const at = ADDRESSES[4];
const node = await PacketNode.load(OBJECTS[0], { maxFlows: 16 * RUNS });

function timeOnce(hook, device, packet) {
  const data = Buffer.isBuffer(packet) ? packet : frameOf(hook, device, packet);
  const context = Buffer.alloc(hook === 'xdp_ingress' ? 24 : 192);
  if (hook === 'xdp_ingress') context.writeUInt32LE(data.length, 4);
  context.writeUInt32LE(DEVICES[device].ifindex, hook === 'xdp_ingress' ? 12 : 40);
  return node.program(hook).testRun({ data, context }).durationNs;
}

/** `steps(sourcePort)` lists one connection's packets as [hook, device, packet, label?]; labelled ones are reported. */
function timeSteps(steps) {
  const durations = new Map();
  for (let run = 0; run < RUNS; run++) {
    for (const [hook, device, packet, label] of steps(10_000 + run)) {
      const duration = timeOnce(hook, device, packet);
      if (label)
        durations.set(`${hook}\t${label}`, [
          ...(durations.get(`${hook}\t${label}`) ?? []).slice(-999),
          duration,
        ]);
    }
  }
  return [...durations].map(([name, values]) => [...name.split('\t'), median(values)]);
}

const toBackend = (packet, source = packet.source) => ({
  ...packet,
  source,
  destination: at.remote,
  destinationPort: 8080,
});

function fromPod(sourcePort) {
  const syn = opening('tcp', at.client, at.clusterIP, 80, { sourcePort });
  const accept = answer(toBackend(syn));
  const other = answer(answer(opening('tcp', at.client, at.remote, 443, { sourcePort })));
  return [
    ['ingress', 'client', Buffer.alloc(64), 'Not IP: the cost of the clock and the call'],
    ['ingress', 'client', other, "Not a Service's"],
    ['egress', 'eth0', other, "Not a Service's"],
    ['ingress', 'client', syn, 'Pod to cluster IP, new flow'],
    ['egress', 'client', accept],
    ['ingress', 'client', answer(answer(syn))],
    ['ingress', 'client', answer(answer(syn)), 'Pod to cluster IP, known flow'],
    ['egress', 'client', answer(answer(accept)), 'Its reply, known flow'],
  ];
}

function fromOutside(sourcePort) {
  const syn = opening('tcp', at.outside, at.node, NODE_PORT, { sourcePort: sourcePort + RUNS });
  return [
    ['ingress', 'eth0', syn, 'Node port, new flow'],
    ['egress', 'eth0', toBackend(syn), 'Masquerading, new flow'],
    ['egress', 'eth0', toBackend(answer(answer(syn))), 'Masquerading, known flow'],
  ];
}

function bypassing(sourcePort) {
  const first = opening('udp', at.outside, at.node, NODE_PORT, { sourcePort });
  return [
    ['ingress', 'eth0', first, 'Node port past the stack, new flow'],
    ['ingress', 'eth0', first, 'Node port past the stack, known flow'],
    ['xdp_ingress', 'eth0', first, 'Node port, known flow'],
    [
      'xdp_ingress',
      'eth0',
      opening('tcp', at.outside, at.node, 443, { sourcePort }),
      "A SYN that is not a Service's",
    ],
  ];
}

await node.serve(['remote']);
const rows = [...timeSteps(fromPod), ...timeSteps(fromOutside)];
node.setDevice('eth0', { flags: DeviceFlag.XDP_NATIVE | DeviceFlag.XDP_TARGET });
rows.push(...timeSteps(bypassing));
const [drops, { xdp_forwarded: forwarded }] = [node.newDrops(), node.newEvents()];
if (Object.keys(drops).length > 0 || !(forwarded > RUNS * 0.9))
  throw new Error(`packets took other paths: ${JSON.stringify(drops)}`);

writeResults(join(REPOSITORY, 'out/bench'), { 'programs.json': { machine: describeMachine(), rows } });
console.log(`${markdownTable(['Program', 'Packet', 'Median, ns'], rows)}\n`);
process.exit(0);
