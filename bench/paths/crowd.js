// Fills a node's maps as a large, busy cluster would, but directly, with no API objects or sockets.
import assert from 'node:assert/strict';
import { compileService } from '../../dist/compile/compile.js';
import { byTable } from '../../dist/compile/rows.js';
import { readFlowUsage } from '../../dist/dataplane/flow-walk.js';
import { loadDataplane } from '../../dist/dataplane/load.js';
import { loadConntrackModules } from '../../dist/node/conntrack/modules.js';
import { NOTHING, ServiceTables } from '../../dist/dataplane/service-tables.js';
import { limitsOf } from '../../dist/dataplane/sizes.js';
import { serviceFromJson, sliceFromJson } from '../../dist/kube/json.js';
import { planService } from '../../dist/model/service.js';
import { createLogger } from '../../dist/support/log.js';
import * as objects from '../../test/lab/objects.js';
import { answer, datagramOf, ethernetHeader, opening } from '../../test/lab/packets.js';

const SERVICES = 50_000;
const FLOWS = 500_000;
const AGENT_ENTRIES = 1000;
const BACKEND = '10.244.250.10';
const CONTEXT = { nodeName: '', zone: '', nodeAddresses: [], apiServers: [], serviceCidrs: [] };
/** Offsets in the frame, and in struct __sk_buff. */
const AT = {
  source: 26,
  destination: 30,
  sourcePort: 34,
  destinationPort: 36,
  ifindex: 40,
  contextSize: 192,
};

/** These addresses lie outside the lab's ServiceCIDR, so that none belongs to a real Service. */
const clusterIpOf = (index) => `10.200.${index >> 8}.${index & 255}`;

async function addServices({ dataplane, resizable }) {
  const tables = new ServiceTables((table) => dataplane.map(table), resizable);
  // These tables do not count the agent's own entries, so they would fill a map before growing it.
  await tables.reserve(
    byTable(() => SERVICES + AGENT_ENTRIES),
    false,
  );
  for (let index = 0; index < SERVICES; index++) {
    const name = `filler-${index}`;
    const service = serviceFromJson(objects.service(name, { clusterIP: clusterIpOf(index), ports: [80] }));
    const slice = objects.endpointSlice(name, {
      endpoints: [BACKEND],
      ports: [{ name: 'tcp-80', port: 8080 }],
    });
    const entries = compileService(`default/${name}`, planService(service, [sliceFromJson(slice)], CONTEXT));
    const outcome = await tables.replace(NOTHING, { owner: { service, entries: () => entries }, entries });
    assert.deepEqual(outcome, { kind: 'applied' });
  }
}

/** Takes a whole handshake through the real programs for each flow, so that it stays for the idle timeout. */
function addFlows(dataplane, ifindex) {
  const syn = opening('tcp', '10.244.251.0', clusterIpOf(0), 80);
  const packets = [syn, answer({ ...syn, destination: BACKEND, destinationPort: 8080 }), answer(answer(syn))];
  const link = ethernetHeader(Buffer.alloc(6), Buffer.alloc(6), 4);
  const [open, accept, finish] = packets.map((packet) => Buffer.concat([link, datagramOf(packet)]));
  const context = Buffer.alloc(AT.contextSize);
  context.writeUInt32LE(ifindex, AT.ifindex);
  for (let index = 0; index < FLOWS; index++) {
    const [host, port] = [index % 250, 10_000 + Math.floor(index / 250)];
    for (const frame of [open, finish]) {
      frame[AT.source + 3] = host;
      frame.writeUInt16BE(index % SERVICES, AT.destination + 2);
      frame.writeUInt16BE(port, AT.sourcePort);
    }
    accept[AT.destination + 3] = host;
    accept.writeUInt16BE(port, AT.destinationPort);
    dataplane.program('ingress').testRun({ data: open, context });
    dataplane.program('egress').testRun({ data: accept, context });
    dataplane.program('ingress').testRun({ data: finish, context });
  }
}

export async function crowd({ entry, client }) {
  const limits = limitsOf({ maxFlows: 1_000_000 }, 0);
  const { dataplane, resizable } = await entry.within(() =>
    loadDataplane({
      pinDir: entry.pinDir,
      limits,
      xdp: false,
      socketHooks: false,
      loadConntrackModules,
      log: createLogger('warn'),
    }),
  );
  await addServices({ dataplane, resizable });
  const { ifindex } = (await entry.links()).find(({ ifname }) => ifname === client.veth);
  entry.within(() => addFlows(dataplane, ifindex));
  const { flows, halfOpen } = await readFlowUsage(dataplane);
  assert.ok(flows - halfOpen >= FLOWS, `only ${flows - halfOpen} flows were established`);
  dataplane.close();
}
