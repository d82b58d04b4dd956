// Which endpoints get new flows: conditions, hints and the merging of slices.
import assert from 'node:assert/strict';
import { objects, until } from '../../lab/index.js';
import { each } from '../../support/concurrency.js';
import { bothProtocols, frontendsOf } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';

const READY = {};
const UNREADY = { ready: false };
const DRAINING = { terminating: true };
const zone = (number) => ({ forZones: [`zone-${number}`] });
const node = (number, zoneNumber) => ({ forNodes: [`n${number}`], ...zone(zoneNumber) });

/** Seen from n1, which has a1 and a2: the endpoints, what the Cluster and the Local policy reach, and any tags. */
// prettier-ignore
const CHOICES = [
  ['every ready endpoint is used', { a1: READY, a2: READY, b1: READY, b2: READY }, ['a1', 'a2', 'b1', 'b2'], ['a1', 'a2']],
  ['unready endpoints are left out', { a1: UNREADY, b1: READY, b2: UNREADY }, ['b1'], 'dropped'],
  ['ready alone decides', { a1: { serving: false }, b1: { ready: true, terminating: true } }, ['a1', 'b1'], ['a1']],
  ['serving alone is not enough', { a1: { ready: false, serving: true } }, 'refused', 'refused'],
  ['a terminating endpoint must be serving', { a1: { terminating: true, serving: false } }, 'refused', 'refused'],
  ['draining endpoints are the last resort', { a1: DRAINING, a2: UNREADY, b1: DRAINING }, ['a1', 'b1'], ['a1']],
  ['a ready endpoint beats draining ones', { a1: DRAINING, a2: READY, b1: DRAINING }, ['a2'], ['a2']],
  ['the local set falls back on its own', { a1: DRAINING, b1: READY }, ['b1'], ['a1']],
  ['a remote draining endpoint turns a refusal into a drop', { b1: DRAINING }, ['b1'], 'dropped', ['core']],
  ['only nodeName makes an endpoint local', { a1: { nodeName: undefined } }, ['a1'], 'dropped'],
  ['zone hints narrow the cluster set only', { a1: zone(2), b1: zone(1), b2: zone(1) }, ['b1', 'b2'], ['a1']],
  ['hints for other zones are ignored', { a1: zone(2), b1: zone(3) }, ['a1', 'b1'], ['a1']],
  ['one ready endpoint without a hint voids them', { a1: zone(1), b1: zone(2), b2: READY }, ['a1', 'b1', 'b2'], ['a1']],
  ['an unready endpoint needs no hint', { a1: zone(1), b1: zone(2), b2: UNREADY }, ['a1'], ['a1']],
  ['hints do not narrow draining endpoints', { a1: { ...DRAINING, ...zone(1) }, b1: { ...DRAINING, ...zone(2) } }, ['a1', 'b1'], ['a1']],
  ['node hints come before zone hints', { a1: node(1, 1), b1: node(2, 1), b2: node(2, 2) }, ['a1'], ['a1']],
  ['without a hint for the node, its zone decides', { a1: { ...UNREADY, ...node(1, 1) }, b1: node(2, 1), b2: node(2, 2) }, ['b1'], 'dropped'],
  ["an endpoint's zone is not a hint", { a1: { zone: 'zone-1' }, b1: { zone: 'zone-2' } }, ['a1', 'b1'], ['a1']],
];

const choice = ([name, states, cluster, local, tags]) =>
  behaviour(
    name,
    async (t, lab) => {
      const endpoints = Object.entries(states).map(([pod, state]) => ({ host: lab[pod], ...state }));
      const { at } = await t.served(endpoints, { externalTrafficPolicy: 'Local' });
      await Promise.all([
        t.expect(lab.c1, at.clusterIP, cluster),
        t.expect(lab.n1, at.nodePort, cluster),
        t.expect(
          lab.ext,
          at.loadBalancerIP,
          local === 'dropped' ? t.droppedByProxy('no_local_backend') : local,
        ),
      ]);
    },
    { tags },
  );

/** Writes one more slice for each family. `edit(slice, family)` may change it first. */
async function putSlices(t, service, suffix, { hosts, state, ports, edit }) {
  await each(t.lab.families, (family) => {
    const slice = objects.endpointSlice(service.name, {
      name: `${service.name}-${suffix}-${family}`,
      family,
      ports: ports && objects.slicePorts(ports),
      endpoints: hosts.map((host) => ({ address: host.ip[family], nodeName: host.node.name, ...state })),
    });
    edit?.(slice, family);
    return t.lab.api.put(slice);
  });
  await t.settled();
}

async function healthCheck(client, service, node, family) {
  const { status, headers, body } = await client.get(node.ip[family], service.healthCheckNodePort, '/any');
  return { status, weight: headers['x-load-balancing-endpoint-weight'], ...JSON.parse(body) };
}

export const behaviours = [
  ...CHOICES.map(choice),

  behaviour("a change of the node's zone moves its traffic", async (t, { api, a1, b1, n3, ext }) => {
    const service = await t.served([
      { host: a1, ...zone(3) },
      { host: b1, ...zone(4) },
    ]);
    const { nodePort } = frontendsOf(service, n3);
    await t.expect(ext, nodePort, [a1]);
    await api.patch(n3.object, { metadata: { labels: { 'topology.kubernetes.io/zone': 'zone-4' } } });
    const [address] = Object.values(n3.ip);
    await until('the new zone', async () => (await ext.probe(address, nodePort.port)).backend === 'b1');
    await t.settled();
    await t.expect(ext, nodePort, [b1]);
  }),

  behaviour('missing conditions mean ready, and only the first address counts', async (t, { a1, b1, c1 }) => {
    const service = await t.service([]);
    const edit = (slice, family) => (slice.endpoints = [{ addresses: [b1.ip[family], a1.ip[family]] }]);
    await putSlices(t, service, 'bare', { hosts: [], edit });
    await t.expect(c1, service.at.clusterIP, [b1]);
  }),

  behaviour('FQDN slices and slices for other ports are ignored', async (t, { b1, c1 }) => {
    const service = await t.service([]);
    const edit = (slice) =>
      Object.assign(slice, { addressType: 'FQDN', endpoints: [{ addresses: ['b1.example'] }] });
    await putSlices(t, service, 'names', { hosts: [], edit });
    await putSlices(t, service, 'other', { hosts: [b1], ports: bothProtocols(81, 8080) });
    await t.expect(c1, service.at.clusterIP, 'refused');
  }),

  behaviour('addresses merge across slices, and survive a move between them', async (t, { a1, b1, c1 }) => {
    const service = await t.service([a1]);
    await putSlices(t, service, 'more', { hosts: [a1, b1] });
    await t.expect(c1, service.at.clusterIP, [a1, b1]);
    await t.move(service, []);
    await t.expect(c1, service.at.clusterIP, [a1, b1]);
    await service.setEndpoints([b1]);
    await putSlices(t, service, 'more', { hosts: [] });
    await t.expect(c1, service.at.clusterIP, [b1]);
  }),

  behaviour('ports merge across slices', async (t, { a1, b1, c1, n1 }) => {
    const [first, second] = [bothProtocols(80, 8080), bothProtocols(81, 8080)];
    const service = await t.service([], { ports: [...first, ...second] });
    await Promise.all([
      putSlices(t, service, 'first', { hosts: [a1], ports: first }),
      putSlices(t, service, 'second', { hosts: [b1], ports: second }),
    ]);
    await t.expect(c1, service.at.clusterIP, [a1]);
    await t.expect(c1, frontendsOf(service, n1, 2).clusterIP, [b1]);
  }),

  behaviour('a named target port has its own number in each slice', async (t, { a1, b1 }) => {
    await t.serve(b1, 8081, { name: 'b1:8081' });
    const ports = (endpointPort) => bothProtocols(80, 'web', { endpointPort });
    const service = await t.service([a1, b1], { ports: ports(8080) });
    await putSlices(t, service, 'other', { hosts: [b1], ports: ports(8081) });
    await t.expectEverywhere(service, [a1, b1, 'b1:8081'], { count: 1 });
  }),

  behaviour(
    'an address that is both ready and terminating is ready, in either order',
    async (t, { b1, b2, c1 }) => {
      const orders = [
        [READY, DRAINING],
        [DRAINING, READY],
      ];
      await each(orders, async ([first, second]) => {
        const service = await t.served([{ host: b1, ...first }, b2]);
        await putSlices(t, service, 'reused', { hosts: [b1], state: second });
        await t.expect(c1, service.at.clusterIP, t.differs('Duplicate endpoints', { veer: [b1, b2] }));
      });
    },
    { when: underVeer },
  ),

  behaviour(
    'the health-check port counts ready local endpoints while draining ones still serve',
    async (t, lab) => {
      const { a1, a2, b1, n1, n3, ext } = lab;
      const service = await t.served([a1, a2, b1], { externalTrafficPolicy: 'Local' });
      const expectCount = (node, count) =>
        each(lab.families, async (family) =>
          assert.deepEqual(await healthCheck(ext, service, node, family), {
            status: count > 0 ? 200 : 503,
            weight: String(count),
            service: { namespace: 'default', name: service.name },
            localEndpoints: count,
            serviceProxyHealthy: true,
          }),
        );
      await Promise.all([expectCount(n1, 2), expectCount(n3, 0)]);
      await t.move(service, [{ host: a1, ...DRAINING }, b1]);
      await expectCount(n1, 0);
      await t.expect(ext, service.at.nodePort, [a1], { source: ext });
      await t.move(service, [a1]);
      await expectCount(n1, 1);

      const port = service.healthCheckNodePort;
      await t.change(service, { spec: { externalTrafficPolicy: 'Cluster' } });
      await each(Object.values(n1.ip), (ip) => assert.rejects(ext.get(ip, port), { code: 'ECONNREFUSED' }));
      await t.change(service, { spec: { externalTrafficPolicy: 'Local' } });
      await expectCount(n1, 1);
    },
    { tags: ['core'] },
  ),
];
