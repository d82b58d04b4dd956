import { askAgent } from '../../../dist/control/socket.js';
import { loadDataplane } from '../../../dist/dataplane/load.js';
import { loadConntrackModules } from '../../../dist/node/conntrack/modules.js';
import { nameIn } from '../../../dist/dataplane/service-counters.js';
import { createLogger } from '../../../dist/support/log.js';
import { until } from '../../lab/wait.js';
import { answer, datagramOf, ethernetHeader, opening } from '../../lab/packets.js';
import { entriesOf, withMaps } from './pins.js';

export const MIB = 2 ** 20;
const CLIENTS = 248;
const FLOWS_PER_TURN = 2000;
/** The offset of ifindex in struct __sk_buff, and the size of the struct. */
const [IFINDEX_AT, CONTEXT_BYTES] = [40, 192];
/** Offsets in a frame. */
const AT = { sourceHost: 29, destinationHost: 33, sourcePort: 34, destinationPort: 36 };

export const statusOf = (node) => node.within(() => askAgent(node.pinDir, { command: 'status' }));

export function servedBy(node) {
  const names = withMaps(node, (map) =>
    entriesOf(map('services')).map(([, value]) => nameIn(value.subarray(0, 128))),
  );
  return [...new Set(names)].sort();
}

export const untilHeld = (node, flows) =>
  until(`${flows} flows`, async () => (await node.metric('veer_flows')) >= flows, { interval: 200 });

/** Opens established flows from made-up pods behind the veths of `pods`, as whole handshakes through the real programs. */
export async function fillFlowTable(node, pods, { clusterIP, backend, share }) {
  const { limits } = await statusOf(node);
  const options = {
    pinDir: node.pinDir,
    limits,
    xdp: false,
    socketHooks: false,
    loadConntrackModules,
    log: createLogger('error'),
  };
  const { dataplane } = await node.within(() => loadDataplane(options));
  const links = await node.links();
  const contexts = pods.map(({ veth }) => {
    const context = Buffer.alloc(CONTEXT_BYTES);
    context.writeUInt32LE(links.find(({ ifname }) => ifname === veth).ifindex, IFINDEX_AT);
    return context;
  });

  const syn = opening('tcp', '10.244.251.0', clusterIP, 80);
  const link = ethernetHeader(Buffer.alloc(6), Buffer.alloc(6), 4);
  const [open, accept, finish] = [
    syn,
    answer({ ...syn, destination: backend, destinationPort: 8080 }),
    answer(answer(syn)),
  ].map((packet) => Buffer.concat([link, datagramOf(packet)]));
  const flows = Math.floor(limits.maxFlows * share);
  const openFlow = (index) => {
    const [host, port] = [index % CLIENTS, 10_000 + Math.floor(index / CLIENTS)];
    const context = contexts[host % contexts.length];
    open[AT.sourceHost] = finish[AT.sourceHost] = accept[AT.destinationHost] = host;
    for (const frame of [open, finish]) frame.writeUInt16BE(port, AT.sourcePort);
    accept.writeUInt16BE(port, AT.destinationPort);
    dataplane.program('ingress').testRun({ data: open, context });
    dataplane.program('egress').testRun({ data: accept, context });
    dataplane.program('ingress').testRun({ data: finish, context });
  };
  for (let first = 0; first < flows; first += FLOWS_PER_TURN) {
    node.within(() => {
      for (let index = first; index < Math.min(flows, first + FLOWS_PER_TURN); index++) openFlow(index);
    });
    // The test's other traffic runs in this process too.
    await new Promise(setImmediate);
  }
  dataplane.close();
  await untilHeld(node, flows);
  return flows;
}
