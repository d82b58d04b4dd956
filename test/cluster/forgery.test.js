// a2 forges the packets of c1's connections, and knows their ports and sequence numbers.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readDrops } from '../../dist/dataplane/counters.js';
import { BACKEND_PORT, outcomeOf, startControlPlane, startLab, until } from '../lab/index.js';
import { sendRaw } from '../lab/raw.js';
import * as table from '../support/packet/flow-table.js';
import { from, opening, TcpFlag, to } from '../lab/packets.js';
import { withFlowTable, withMaps } from '../support/agent/pins.js';
import { PATIENT } from '../support/agent/traffic.js';

const { FIN, SYN, RST, ACK } = TcpFlag;

let controlPlane, lab, services;
let lastPort = 20_000;

const forgedDrops = () => withMaps(lab.n1, (map) => Number(readDrops({ map }).get('forged_source')));

const flowOf = (request) => table.flowOf(withFlowTable(lab.n1, table.flowsOf), request);

/** The packets that would end or move a connection if veer accepted them. */
function forgeriesOf(request, backend, { requests, replies }) {
  if (request.protocol === 'udp') return [request];
  const answer = {
    protocol: 'tcp',
    ...from(backend, BACKEND_PORT),
    ...to(request.source, request.sourcePort),
  };
  return [
    ...[SYN, RST, FIN | ACK].map((flags) => ({ ...request, flags, seq: replies.ack, ack: requests.ack })),
    ...[RST, FIN | ACK].map((flags) => ({ ...answer, flags, seq: requests.ack, ack: replies.ack })),
  ];
}

async function resists(backend, family, protocol) {
  const { c1, a2 } = lab;
  const address = services.get(backend).clusterIP[family];
  const request = opening(protocol, c1.ip[family], address, 80, { sourcePort: lastPort++ });
  sendRaw(a2, [request]);
  await until("the flow that a2 opened in c1's name", () => flowOf(request));

  const connection = await c1.connect(address, 80, { protocol, sourcePort: request.sourcePort, ...PATIENT });
  assert.equal(outcomeOf(connection.first), backend.name);
  const flow = flowOf(request);
  const forgeries = forgeriesOf(request, backend.ip[family], flow);
  const expected = forgedDrops() + forgeries.length;
  sendRaw(a2, forgeries);
  await until('every forgery to be dropped', () => forgedDrops() === expected, { timeout: PATIENT.timeout });

  assert.equal(outcomeOf(await connection.check()), backend.name);
  const { slot, created, states, requests } = flowOf(request);
  assert.deepEqual(
    [slot, created, states, requests.expected],
    [flow.slot, flow.created, flow.states, flow.requests.expected],
  );
  assert.ok(states.includes('answered'));
  await connection.close();
}

before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane.close());

for (const flavour of ['ptp', 'bridge']) {
  describe(flavour, () => {
    before(async () => {
      lab = await startLab({ flavour, controlPlane, proxy: 'none' });
      services = new Map();
      for (const backend of [lab.a1, lab.b1])
        services.set(backend, await lab.service(backend.name, { endpoints: [backend] }));
      // On a bridge, the node learns which port has an address from the neighbour entry.
      for (const family of lab.families) await lab.n1.probe(lab.c1.ip[family], BACKEND_PORT, PATIENT);
    });
    after(() => lab.close());

    for (const flags of [[], ['--fast-forward']]) {
      test(`a pod cannot block, take over, reset or shorten another's flow ${flags}`, async () => {
        await lab.n1.startVeer({ flags });
        for (const backend of services.keys()) {
          for (const family of lab.families)
            for (const protocol of ['tcp', 'udp']) await resists(backend, family, protocol);
        }
      });
    }
  });
}
