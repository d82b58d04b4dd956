// The protobuf and JSON decoders must give the same records for the real API server's objects.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { endpointSlices, nodes, serviceCidrs, services } from '../../dist/kube/resources.js';
import { startControlPlane } from '../lab/control-plane.js';
import * as objects from '../lab/objects.js';
import { faults, isStreamingList } from '../lab/relay.js';
import { observe, openClient, openRelay, STREAMING_LISTS } from '../support/agent/api.js';

const PROXY_NAME = 'service.kubernetes.io/service-proxy-name';
const plane = await startControlPlane(STREAMING_LISTS);
after(() => plane.close());

describe('protobuf and JSON from the real server give the same records', { concurrency: true }, () => {
  const annotations = { 'veer.io/kept': 'ja ✓', 'example.com/dropped': 'x' };
  const cases = {};

  before(async () => {
    const { api } = plane;
    const service = await api.create(
      objects.service('full', {
        annotations,
        type: 'LoadBalancer',
        ipFamilyPolicy: 'RequireDualStack',
        ports: [{ port: 443, nodePort: 30443, protocol: 'SCTP', targetPort: 'named' }],
        externalIPs: ['192.0.2.1'],
        loadBalancerSourceRanges: ['203.0.113.0/24'],
        externalTrafficPolicy: 'Local',
        internalTrafficPolicy: 'Local',
        healthCheckNodePort: 30999,
        sessionAffinity: 'ClientIP',
        sessionAffinityConfig: { clientIP: { timeoutSeconds: 77 } },
      }),
    );
    await api.setIngress(service, [
      '198.51.100.1',
      { ip: '198.51.100.2', ipMode: 'Proxy' },
      { hostname: 'lb.test' },
    ]);
    await api.create(objects.service('headless', { clusterIP: 'None' }));
    await api.create(objects.service('foreign', { labels: { [PROXY_NAME]: '' } }));
    cases.services = {
      namespace: 'default',
      name: 'full',
      uid: service.metadata.uid,
      createdAt: Date.parse(service.metadata.creationTimestamp) / 1000,
      type: 'LoadBalancer',
      clusterIPs: service.spec.clusterIPs,
      externalIPs: ['192.0.2.1'],
      ingress: [
        { ip: '198.51.100.1', mode: 'VIP' },
        { ip: '198.51.100.2', mode: 'Proxy' },
      ],
      sourceRanges: ['203.0.113.0/24'],
      ports: [{ name: 'sctp-443', protocol: 'SCTP', port: 443, nodePort: 30443 }],
      externalLocal: true,
      internalLocal: true,
      healthCheckNodePort: 30999,
      affinitySeconds: 77,
      proxyName: undefined,
      labelledHeadless: false,
      annotations: { 'veer.io/kept': 'ja ✓' },
    };

    const hints = { nodeName: 'n1', forZones: ['z1', 'z2'], forNodes: ['n1'] };
    const draining = { address: '10.244.1.2', ready: false, serving: true, terminating: true, ...hints };
    const slice = objects.endpointSlice('full', {
      annotations: { 'endpoints.kubernetes.io/last-change-trigger-time': '2024-01-02T03:04:05.678Z' },
      endpoints: [draining],
    });
    slice.endpoints.push({ addresses: ['10.244.1.3', '10.244.1.4'] });
    slice.ports = [{ port: 53, protocol: 'UDP' }, { name: 'numberless' }];
    await api.create(slice);
    const defaults = {
      ready: true,
      serving: true,
      terminating: false,
      nodeName: '',
      forZones: [],
      forNodes: [],
    };
    cases.endpointslices = {
      namespace: 'default',
      name: 'full-ipv4',
      serviceName: 'full',
      addressType: 'IPv4',
      ports: [{ name: '', protocol: 'UDP', port: 53 }],
      endpoints: [draining, { address: '10.244.1.3', ...defaults }],
      triggeredAt: Date.UTC(2024, 0, 2, 3, 4, 5, 678),
      annotations: {},
    };

    const podCIDRs = ['10.244.1.0/24', 'fd00:244::/64'];
    const labels = { 'topology.kubernetes.io/zone': 'z1' };
    const node = objects.node('full', { addresses: ['192.168.50.11'], podCIDRs, labels });
    node.status.addresses.unshift(
      { type: 'ExternalIP', address: '192.0.2.7' },
      { type: 'Hostname', address: 'h' },
    );
    node.spec.taints = [{ key: 'ToBeDeletedByClusterAutoscaler', effect: 'NoSchedule' }];
    const { uid } = (await api.create(node)).metadata;
    const addresses = ['192.168.50.11', '192.0.2.7'];
    cases.nodes = { name: 'full', uid, zone: 'z1', addresses, podCIDRs, leaving: true };
    cases.servicecidrs = { name: 'kubernetes', cidrs: ['10.96.0.0/12', 'fd00:96::/108'] };
  });

  for (const resource of [services(), endpointSlices(), nodes('full'), serviceCidrs()]) {
    test(resource.name, async (t) => {
      async function read(json, paged) {
        const relay = await openRelay(t, plane);
        if (paged) relay.inject(faults.status(422), { when: isStreamingList });
        if (json) relay.inject(faults.json);
        const client = await openClient(t, { kubeconfig: plane.kubeconfig({ server: relay.url }) });
        const seen = observe(t, client, resource);
        await seen.synced();
        return seen.held;
      }
      const [first, ...others] = await Promise.all([0, 1, 2, 3].map((way) => read(way & 1, way & 2)));
      const expected = cases[resource.name];
      assert.deepEqual(first.get(expected.name), expected);
      assert.equal(first.has('foreign'), false);
      for (const other of others) assert.deepEqual(other, first);
    });
  }
});
