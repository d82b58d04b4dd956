// What happens to open flows when their Service changes.
import assert from 'node:assert/strict';
import { inFamilies, outcomeOf, until } from '../../lab/index.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { combinations, each, range } from '../../support/concurrency.js';
import { tcpCounter } from '../../support/parity/counters.js';
import { bothProtocols, pathsTo, target } from '../../support/parity/targets.js';
import { behaviour } from '../../support/parity/trial.js';
import { untranslated } from '../../support/parity/wiring.js';

const TCP = { protocols: ['tcp'] };
const UDP = { protocols: ['udp'] };
const firstBackend = (flow) => flow.first.backend ?? 'a backend at the start';

async function holdUdp(t, paths, options) {
  const kinds = await each([true, false], (connected) => t.hold(paths, { ...UDP, connected, ...options }));
  return kinds.flat();
}

const dropOn = (t, host, match) =>
  t.firewall(host, `chain in { type filter hook input priority 0; ${match} counter drop; }`);

export const behaviours = [
  behaviour(
    'UDP flows follow their endpoint, connected or not, without a socket error',
    async (t, lab) => {
      const { a1, a2, b1, b2, n1, n2 } = lab;
      const service = await t.served([a1]);
      const flows = await holdUdp(t, pathsTo(lab, service));
      for (const next of [a2, b1, b2, n1, n2, a1]) {
        await t.move(service, [next]);
        await t.expectHeld(flows, next);
      }
    },
    { tags: ['core'] },
  ),

  behaviour(
    'UDP flows follow their endpoint under Local policies',
    async (t, lab) => {
      const service = await t.served([lab.a1, lab.n2], {
        internalTrafficPolicy: 'Local',
        externalTrafficPolicy: 'Local',
      });
      const { clusterIP, loadBalancerIP } = service.at;
      const flows = await holdUdp(t, [
        [lab.c1, clusterIP],
        [lab.n1, clusterIP],
        [lab.ext, loadBalancerIP],
      ]);
      await t.move(service, [lab.a2, lab.n2]);
      await t.expectHeld(flows, lab.a2);
    },
    { tags: ['core'] },
  ),

  behaviour(
    'UDP flows follow a new target port',
    async (t, lab) => {
      await t.serve(lab.b1, 8086, { name: 'b1:8086' });
      const service = await t.served([lab.b1]);
      const flows = await holdUdp(t, pathsTo(lab, service));
      await t.move(service, [lab.b1], bothProtocols(80, 8086));
      await t.expectHeld(flows, 'b1:8086');
    },
    { tags: ['core'] },
  ),

  behaviour('UDP flows stay while their endpoint serves, whatever the others do', async (t, lab) => {
    const { a1, a2, b1, b2 } = lab;
    const service = await t.served([a1, b1, b2]);
    const flows = await holdUdp(t, pathsTo(lab, service));
    await t.move(service, [a1, a2, { host: b1, terminating: true }, b2]);
    await t.expectHeld(flows, firstBackend);
    const others = flows.filter((flow) => firstBackend(flow) !== 'b2');
    await t.move(service, [a1, a2, { host: b1, terminating: true }]);
    await t.expectHeld(others, firstBackend);
  }),

  behaviour('a UDP flow that starts before its Service works once an endpoint is ready', async (t, lab) => {
    const { families, b1, b2, c1, n1, ext } = lab;
    const ip = { 4: '10.96.0.77', 6: 'fd00:96::77' };
    const clusterIPs = inFamilies(families, ip);
    const fields = {
      clusterIP: clusterIPs[0],
      clusterIPs,
      ports: bothProtocols(80, 8080, { nodePort: 30_003 }),
    };
    const paths = [
      ...[c1, n1].map((client) => [client, target('a future cluster IP', ip, 80)]),
      [ext, target('a future node port', n1.ip, 30_003)],
    ];
    const flows = await t.hold(paths, { ...UDP, connected: false, timeout: t.cluster.silence });
    const service = await t.served([{ host: b1, ready: false }], fields);
    // An unconnected socket does not hear of the refusal.
    await t.expectHeld(flows, t.droppedByProxy('no_backend'));
    await t.move(service, [b1]);
    await t.expectHeld(flows, b1);
    await service.delete();
    await t.served([b2], fields);
    await t.expectHeld(flows, b2);
  }),

  behaviour('UDP flows stop with the last endpoint, or with the Service', async (t, lab) => {
    const { b1, c1, n1, ext } = lab;
    const [emptied, deleted] = await Promise.all([t.served([b1]), t.served([b1])]);
    const hold = ({ at }) =>
      t.hold(
        [
          [c1, at.clusterIP],
          [n1, at.clusterIP],
          [ext, at.loadBalancerIP],
        ],
        UDP,
      );
    const [toEmptied, toDeleted] = await Promise.all([hold(emptied), hold(deleted)]);
    await t.expectHeld([...toEmptied, ...toDeleted], b1);
    const passedOn = await untranslated(t, deleted.at.loadBalancerIP);
    await lab.api.delete(deleted.object);
    await t.move(emptied, []);
    await t.expectHeld(
      toEmptied,
      t.differs('UDP flows without a backend', { veer: 'refused', kubeProxy: b1 }),
    );
    await t.expectHeld(
      toDeleted,
      t.differs('UDP flows without a backend', {
        veer: (flow) => (flow.host === ext ? passedOn : t.droppedByProxy('unallocated_address')),
        kubeProxy: b1,
      }),
    );
  }),

  behaviour(
    'TCP connections outlive their endpoint and their Service',
    async (t, lab) => {
      await each([lab.a1, lab.b1], async (backend) => {
        const service = await t.served([backend]);
        const flows = await t.hold(pathsTo(lab, service), TCP);
        for (const endpoints of [[lab.b2], []]) {
          await t.move(service, endpoints);
          await t.expectHeld(flows, backend);
        }
        await service.delete();
        await t.settled();
        await t.expectHeld(flows, backend, { size: 20_000 });
      });
    },
    { tags: ['core'] },
  ),

  behaviour("a finished connection's source port gets a fresh backend at once", async (t, lab) => {
    const { families, b1, b2, n1 } = lab;
    const [client, service] = await Promise.all([t.pod(n1), t.served([b1])]);
    // Without TIME_WAIT the client can reuse a port at once.
    client.sysctl('net.ipv4.tcp_max_tw_buckets', 0);
    const reuse = (backend) =>
      each(combinations(families, range(4, 5000)), async ([family, sourcePort]) => {
        for (const reset of [false, true, false]) {
          const options = { families: [family], sourcePort, reset, count: 1 };
          await t.expect(client, service.at.clusterIP, [backend], { ...TCP, ...options });
        }
      });
    await reuse(b1);
    await t.move(service, [b2]);
    await reuse(b2);
    assert.equal(tcpCounter(client, 'TCPSynRetrans'), 0);
  }),

  behaviour('a repeated SYN leaves a silent backend that is no longer an endpoint', async (t, lab) => {
    const { b1, b2, c1, ext } = lab;
    await t.serve(b2, 8087);
    const deaf = await dropOn(t, b1, 'tcp dport 8087');
    const service = await t.served([b1], { ports: [{ port: 80, targetPort: 8087 }] });
    const paths = [
      [c1, service.at.clusterIP],
      [ext, service.at.nodePort],
    ];
    const flows = await t.hold(paths, { ...TCP, timeout: 50 });
    await t.move(service, [b2]);
    const wanted = t.differs('Unanswered connections', { veer: b2, kubeProxy: deaf.dropped });
    await t.expectHeld(flows, wanted, wanted === b2 && { timeout: 2 * PATIENCE });
  }),

  behaviour('a repeated SYN goes to the backend of the first', async (t, lab) => {
    const backends = [lab.a1, lab.a2, lab.b1, lab.b2];
    await each(backends, (backend) => t.serve(backend, 8088));
    const [client, service] = await Promise.all([
      t.pod(lab.n1),
      t.served(backends, { ports: [{ port: 80, targetPort: 8088 }] }),
    ]);
    const deaf = await dropOn(t, client, 'tcp sport 80');
    const flows = await t.hold(Array(8).fill([client, service.at.clusterIP]), { ...TCP, timeout: 50 });
    await until('every SYN to be repeated', () => tcpCounter(client, 'TCPSynRetrans') >= flows.length);
    const halfOpen = await each(backends, async (backend) => {
      const { stdout } = await backend.exec(['ss', '-Htn', 'state', 'syn-recv', 'sport', '=', ':8088']);
      return stdout.split('\n').filter(Boolean);
    });
    assert.equal(halfOpen.flat().length, flows.length);
    await deaf.remove();
    await each(flows, async (flow) => {
      const result = await flow.check({ timeout: 2 * PATIENCE });
      assert.ok(result.backend, `${flow.label}: ${outcomeOf(result)}`);
    });
  }),
];
