// Fills a node's flow table, and reads what its agent serves, for the tests of the memory limit.
import { join } from 'node:path';
import { askAgent } from '../../../dist/control/socket.js';
import { loadDataplane } from '../../../dist/dataplane/load.js';
import { loadConntrackModules } from '../../../dist/node/conntrack/modules.js';
import { nameIn } from '../../../dist/dataplane/service-counters.js';
import { createLogger } from '../../../dist/support/log.js';
import { exec, SCRATCH, until } from '../../lab/index.js';
import { answer, datagramOf, ethernetHeader, opening } from '../../lab/packets.js';
import { entriesOf, withMaps } from './pins.js';

export const MIB = 2 ** 20;
const CLIENTS = 248;
/** The offsets in struct record of run-frames.c, and its size. */
const RECORD = { ifindex: 0, program: 4, length: 6, frame: 8, size: 72 };
const PROGRAMS = ['ingress', 'egress'];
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

/**
 * Opens established flows from made-up pods behind the veths of `pods`, as whole handshakes through the real
 * programs.
 */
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
  const ifindexes = pods.map(({ veth }) => links.find(({ ifname }) => ifname === veth).ifindex);

  const syn = opening('tcp', '10.244.251.0', clusterIP, 80);
  const link = ethernetHeader(Buffer.alloc(6), Buffer.alloc(6), 4);
  const [open, accept, finish] = [
    syn,
    answer({ ...syn, destination: backend, destinationPort: 8080 }),
    answer(answer(syn)),
  ].map((packet) => Buffer.concat([link, datagramOf(packet)]));
  const flows = Math.floor(limits.maxFlows * share);
  const handshake = [
    ['ingress', open],
    ['egress', accept],
    ['ingress', finish],
  ];
  const input = Buffer.alloc(flows * handshake.length * RECORD.size);
  for (let index = 0, at = 0; index < flows; index++) {
    const [host, port] = [index % CLIENTS, 10_000 + Math.floor(index / CLIENTS)];
    open[AT.sourceHost] = finish[AT.sourceHost] = accept[AT.destinationHost] = host;
    for (const frame of [open, finish]) frame.writeUInt16BE(port, AT.sourcePort);
    accept.writeUInt16BE(port, AT.destinationPort);
    for (const [program, frame] of handshake) {
      input.writeUInt32LE(ifindexes[host % ifindexes.length], at + RECORD.ifindex);
      input.writeUInt16LE(PROGRAMS.indexOf(program), at + RECORD.program);
      input.writeUInt16LE(frame.length, at + RECORD.length);
      input.set(frame, at + RECORD.frame);
      at += RECORD.size;
    }
  }
  const runner = join(SCRATCH, 'run-frames');
  await exec(['cc', '-O2', '-o', runner, join(import.meta.dirname, 'run-frames.c'), '-lbpf']);
  await node.exec([runner, ...PROGRAMS.map((name) => dataplane.program(name).info().id)], { input });
  dataplane.close();
  await untilHeld(node, flows);
  return flows;
}
