// Services as they are created, edited and deleted.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../../lab/index.js';
import { combinations, each } from '../../support/concurrency.js';
import { bothProtocols, frontendsOf, pathsTo, target } from '../../support/parity/targets.js';
import { behaviour } from '../../support/parity/trial.js';
import { untranslated } from '../../support/parity/wiring.js';

const SKIP_LABELS = ['service.kubernetes.io/service-proxy-name', 'service.kubernetes.io/headless'];

/** Labs share an API server, which may keep an address allocated after its range is deleted. */
let laterAddresses = 0;

export const behaviours = [
  behaviour('new flows follow endpoints as they come and go', async (t, { a1, b1, b2 }) => {
    const service = await t.service([]);
    for (const endpoints of [[a1], [a1, b1], [b2], []]) {
      await t.move(service, endpoints);
      await t.expectEverywhere(service, endpoints.length > 0 ? endpoints : 'refused', { count: 1 });
    }
  }),

  behaviour(
    'each port reaches its own target, and port edits take effect',
    async (t, { b1, c1, n1, ext }) => {
      await t.serve(b1, 8082);
      const service = await t.served([b1], {
        ports: [...bothProtocols(80, 8080), ...bothProtocols(81, 8082)],
      });
      const [first, second] = [service.at, frontendsOf(service, n1, 2)];
      await t.expect(c1, first.clusterIP, [b1], { backendPort: 8080 });
      await t.expect(c1, second.clusterIP, [b1], { backendPort: 8082 });
      await t.expect(ext, second.nodePort, [b1], { backendPort: 8082 });

      const ports = bothProtocols(90, 8082, { nodePort: 30_001 }).map((port) => ({
        ...port,
        name: port.protocol.toLowerCase(),
      }));
      await service.patch({ spec: { ports } });
      await t.move(service, [b1], ports);
      await t.expectEverywhere(service, [b1], { backendPort: 8082, count: 1 });
      await Promise.all([t.expect(c1, first.clusterIP, 'refused'), t.expect(ext, first.nodePort, 'refused')]);
    },
  ),

  behaviour('TCP and UDP on one number are separate frontends', async (t, { a1, b1, c1, n1, ext }) => {
    const on = (protocol) => ({ ports: [{ port: 53, targetPort: 8080, protocol }] });
    const tcp = await t.service([a1], on('TCP'));
    const udp = await t.served([b1], { ...on('UDP'), ingress: Object.values(tcp.loadBalancerIP) });
    await t.serve(n1, tcp.nodePort, { protocols: ['udp'] });
    await Promise.all([
      t.expect(ext, tcp.at.loadBalancerIP, [a1], { protocols: ['tcp'] }),
      t.expect(ext, udp.at.loadBalancerIP, [b1], { protocols: ['udp'] }),
      t.expect(ext, tcp.at.nodePort, [a1], { protocols: ['tcp'] }),
      t.expect(ext, tcp.at.nodePort, [n1], { protocols: ['udp'], source: ext }),
      t.expect(c1, tcp.at.clusterIP, 'refused', { protocols: ['udp'] }),
    ]);
  }),

  behaviour(
    'Services that share backends are deleted and recreated independently',
    async (t, { b1, b2, c1, n1, ext }) => {
      const fixed = { ports: bothProtocols(80, 8080, { nodePort: 30_002 }) };
      const [gone, kept] = await Promise.all([t.served([b1], fixed), t.served([b1])]);
      await t.expectEverywhere(gone, [b1], { count: 1 });
      await gone.delete();
      await t.settled();
      const passedOn = await untranslated(t, gone.at.loadBalancerIP);
      const listener = await n1.serve(gone.nodePort);
      await Promise.all([
        t.expect(c1, gone.at.clusterIP, t.droppedByProxy('unallocated_address')),
        // It loops between the router and n1, and only TCP would report the time exceeded.
        t.expect(ext, gone.at.loadBalancerIP, passedOn, { protocols: ['udp'] }),
        t.expect(ext, gone.at.nodePort, [n1]),
        t.expectEverywhere(kept, [b1], { count: 1 }),
      ]);
      listener.close();
      await t.expectEverywhere(await t.served([b2], fixed), [b2], { count: 1 });
    },
  ),

  behaviour('frontends come and go with the type', async (t, { b1, c1, ext }) => {
    const service = await t.served([b1], { type: 'ClusterIP' });
    const ports = service.object.spec.ports.map((port) => ({ ...port, nodePort: 30_005 }));
    await t.change(service, { spec: { type: 'NodePort', ports } });
    const { clusterIP, nodePort } = service.at;
    await Promise.all([t.expect(c1, clusterIP, [b1]), t.expect(ext, nodePort, [b1])]);

    const { ipFamilyPolicy } = service.object.spec;
    const alias = {
      type: 'ExternalName',
      externalName: 'b1.example',
      ipFamilyPolicy: null,
      ipFamilies: null,
    };
    await t.change(service, { spec: alias });
    await Promise.all([
      t.expect(c1, clusterIP, t.droppedByProxy('unallocated_address')),
      t.expect(ext, nodePort, 'refused'),
    ]);

    await t.change(service, { spec: { type: 'NodePort', externalName: null, ipFamilyPolicy, ports } });
    await Promise.all([t.expect(c1, service.at.clusterIP, [b1]), t.expect(ext, service.at.nodePort, [b1])]);
  }),

  ...SKIP_LABELS.map((label) =>
    behaviour(`the label ${label} switches a Service off and on`, async (t, { b1, c1, ext }) => {
      const service = await t.served([b1]);
      await t.change(service, { metadata: { labels: { [label]: '' } } });
      await Promise.all([
        t.expect(c1, service.at.clusterIP, t.droppedByProxy('unallocated_address')),
        t.expect(ext, service.at.nodePort, 'refused'),
      ]);
      await t.change(service, { metadata: { labels: { [label]: null } } });
      await t.expectEverywhere(service, [b1], { count: 1 });
    }),
  ),

  behaviour(
    'a load balancer works without node ports, and node ports without an address',
    async (t, { b1, ext }) => {
      const [bare, pending] = await Promise.all([
        t.served([b1], { allocateLoadBalancerNodePorts: false }),
        t.served([b1], { ingress: [{ hostname: 'lb.example' }] }),
      ]);
      await Promise.all([
        t.expect(ext, bare.at.loadBalancerIP, [b1]),
        t.expect(ext, pending.at.nodePort, [b1]),
      ]);
    },
  ),

  behaviour(
    'a single-stack Service has no node port in the other family',
    async (t, { b1, ext }) => {
      await each([4, 6], async (family) => {
        const { at } = await t.served([b1], { ipFamilies: [`IPv${family}`] });
        await t.expect(ext, at.nodePort, [b1], { families: [family] });
        await t.expect(ext, at.nodePort, 'refused', { families: [family === 4 ? 6 : 4] });
      });
    },
    { when: ({ families }) => families.length === 2 },
  ),

  behaviour(
    'an IPv6 socket reaches IPv4 frontends by their mapped addresses',
    async (t, lab) => {
      const service = await t.served([lab.a1, lab.b1]);
      await each(
        combinations(pathsTo(lab, service), [true, false]),
        ([[client, { name, ip, port }], connected]) => {
          const mapped = target(name, { 4: `::ffff:${ip[4]}` }, port);
          return t.expect(client, mapped, [lab.a1, lab.b1], { families: [4], connected });
        },
      );
    },
    { when: ({ families }) => families.includes(4) },
  ),

  behaviour(
    'a ServiceCIDR that is added later is served',
    async (t, { api, families, b1, c1 }) => {
      const pick = (entry) => families.map((family) => entry[family]);
      const range = {
        apiVersion: 'networking.k8s.io/v1',
        kind: 'ServiceCIDR',
        metadata: { name: 'later' },
        spec: { cidrs: pick({ 4: '10.200.0.0/24', 6: 'fd00:200::/120' }) },
      };
      await api.create(range);
      t.after(() => api.delete(range));
      const service = await until('the API server to take the range', () => {
        const host = 10 + (laterAddresses++ % 240);
        const clusterIPs = pick({ 4: `10.200.0.${host}`, 6: `fd00:200::${host.toString(16)}` });
        return t.service([b1], { type: 'ClusterIP', clusterIP: clusterIPs[0], clusterIPs });
      });

      await t.settled();
      await t.expect(c1, service.at.clusterIP, [b1], { source: c1 });
    },
    { alone: true },
  ),

  behaviour(
    'a rolling update loses no request',
    async (t, lab) => {
      const { a1, a2, b1, b2, c1, n1, ext } = lab;
      const service = await t.served([a1, b1], { externalTrafficPolicy: 'Local' });
      const paths = [
        [c1, service.at.clusterIP],
        [n1, service.at.clusterIP],
        [ext, service.at.loadBalancerIP],
      ];
      let updating = true;
      async function keepAsking([[client, { name, ip, port }], family]) {
        while (updating) {
          const result = await t.cluster.probe(client, ip[family], port, { protocol: 'tcp' });
          assert.ok(result.backend, `${client.name} to ${name}: ${result}`);
          await sleep(10);
        }
      }
      async function update() {
        const draining = (host) => ({ host, terminating: true });
        await t.move(service, [draining(a1), b1]);
        await t.move(service, [draining(a1), a2, draining(b1), b2]);
        await t.move(service, [a2, b2]);
      }
      await Promise.all([
        each(combinations(paths, lab.families), keepAsking),
        update().finally(() => (updating = false)),
      ]);
    },
    { alone: true },
  ),

  behaviour('the health and mode endpoints answer', async (t, { n1 }) => {
    const health = await n1.health();
    assert.equal(health.status, 200);
    assert.ok(Date.parse(JSON.parse(health.body).lastUpdated));
    assert.equal((await n1.get('127.0.0.1', 10249, '/proxyMode')).status, 200);
  }),
];
