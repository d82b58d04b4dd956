// The plan of a Service: its frontends, backend sets and health check.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { serviceFromJson, sliceFromJson } from '../../dist/kube/json.js';
import { compareClaims } from '../../dist/model/claims.js';
import { explainEndpoints } from '../../dist/model/explain.js';
import { planService } from '../../dist/model/service.js';
import { formatCidr, parseCidr } from '../../dist/support/address.js';
import * as objects from '../lab/objects.js';

const PROXY_NAME = 'service.kubernetes.io/service-proxy-name';
const CONTEXT = {
  nodeName: 'here',
  zone: 'near',
  nodeAddresses: ['192.168.0.1', '192.0.2.200', 'fd00::1'],
  proxyName: undefined,
  apiServers: [{ address: '192.168.0.250', port: 6443 }],
  serviceCidrs: [parseCidr('10.96.0.0/12')],
  allowedExternalIPs: undefined,
};

function service({ ingress = [], ...options } = {}) {
  const object = objects.service('web', { clusterIP: '10.96.0.10', ports: [80], ...options });
  const entries = ingress.map((entry) => (typeof entry === 'string' ? { ip: entry } : entry));
  return serviceFromJson({ ...object, status: { loadBalancer: { ingress: entries } } });
}

const slice = (endpoints, options) =>
  sliceFromJson(
    objects.endpointSlice('web', { endpoints, ports: [{ name: 'tcp-80', port: 8080 }], ...options }),
  );
const plan = (options, slices = [], context = {}) =>
  planService(service(options), slices, { ...CONTEXT, ...context });
const frontendsOf = ({ ports }) =>
  ports.flatMap(({ frontends }) =>
    frontends.map((f) => `${f.kind} ${f.address} ${f.port}${f.local ? ' Local' : ''}`),
  );

const HERE = { nodeName: 'here' };
const UNREADY = { ready: false };
const TERMINATING = { terminating: true };
const GONE = { terminating: true, serving: false };
const zone = (name) => ({ forZones: [name] });
const node = (name) => ({ forNodes: [name] });
/** Endpoints 10.0.0.1, 10.0.0.2 and so on. */
const numbered = (traits) => traits.map((each, index) => ({ address: `10.0.0.${index + 1}`, ...each }));
const numbers = (backends) => backends.map(({ address }) => address.split('.')[3]).join('');

describe('which Services count', () => {
  const table = [
    ['an ordinary one', {}, undefined, true],
    ['a headless one', { clusterIP: 'None' }, undefined, false],
    ['one labelled headless', { labels: { 'service.kubernetes.io/headless': '' } }, undefined, false],
    ['an ExternalName with a cluster IP', { type: 'ExternalName' }, undefined, false],
    ['one with an empty proxy name', { labels: { [PROXY_NAME]: '' } }, undefined, false],
    ['one with our proxy name', { labels: { [PROXY_NAME]: 'veer' } }, 'veer', true],
    ["one with another's proxy name", { labels: { [PROXY_NAME]: 'other' } }, 'veer', false],
    ['an unlabelled one, when we have a name', {}, 'veer', false],
  ];
  for (const [name, options, proxyName, counts] of table) {
    test(name, () => assert.equal(plan(options, [], { proxyName }).ports.length, Number(counts)));
  }
});

describe('frontends', () => {
  const everything = {
    ports: [{ port: 80, nodePort: 30080 }],
    externalIPs: ['192.0.2.1'],
    ingress: ['198.51.100.1'],
  };
  const CLUSTER_IP = 'clusterIP 10.96.0.10 80';
  const EXTERNAL = ['loadBalancer 198.51.100.1 80', 'externalIP 192.0.2.1 80', 'nodePort 0.0.0.0 30080'];
  const table = {
    'every kind': [everything, [CLUSTER_IP, ...EXTERNAL]],
    'the internal policy governs the cluster IP alone': [
      { ...everything, internalTrafficPolicy: 'Local' },
      [`${CLUSTER_IP} Local`, ...EXTERNAL],
    ],
    'the external policy governs the rest': [
      { ...everything, externalTrafficPolicy: 'Local' },
      [CLUSTER_IP, ...EXTERNAL.map((frontend) => `${frontend} Local`)],
    ],
    'none for a proxying or nameless load balancer': [
      { ingress: [{ ip: '198.51.100.1', ipMode: 'Proxy' }, { hostname: 'lb.test' }] },
      [CLUSTER_IP],
    ],
    'none in a family without a cluster IP': [{ externalIPs: ['2001:db8::1'] }, [CLUSTER_IP]],
    'both families, in canonical form': [
      { clusterIPs: ['FD00:96:0::A', '10.96.0.10'], externalIPs: ['192.000.002.001', '2001:DB8::1'] },
      ['clusterIP fd00:96::a 80', 'externalIP 2001:db8::1 80', CLUSTER_IP, 'externalIP 192.0.2.1 80'],
    ],
    'an address listed twice is the load balancer, once': [
      { externalIPs: ['198.51.100.1'], ingress: ['198.51.100.1', '198.51.100.1'] },
      [CLUSTER_IP, 'loadBalancer 198.51.100.1 80'],
    ],
  };
  for (const [name, [options, expected]] of Object.entries(table)) {
    test(name, () => {
      assert.deepEqual(frontendsOf(plan(options)), expected);
      assert.deepEqual(plan(options).problems, []);
    });
  }

  test('a port out of range is reported, and the others work', () => {
    const planned = plan({ ports: [70000, { port: 80, nodePort: -1 }] });
    assert.deepEqual(frontendsOf(planned), [CLUSTER_IP]);
    assert.deepEqual(
      planned.problems.map(({ reason }) => reason),
      ['InvalidPort', 'InvalidPort'],
    );
  });
});

describe('an external or load-balancer IP is refused', () => {
  const table = [
    ['127.0.0.53', /loopback/],
    ['::ffff:127.0.0.1', /loopback/],
    ['::1', /loopback/],
    ['169.254.7.7', /link-local/],
    ['fe80::1', /link-local/],
    ['224.0.0.251', /multicast/],
    ['ff02::1', /multicast/],
    ['0.0.0.0', /unspecified/],
    ['::', /unspecified/],
    ['255.255.255.255', /broadcast/],
    ['10.96.0.1', /cluster IP range 10.96.0.0\/12/],
    ['192.168.0.250', /API server/],
    ['web.test', /not an address/],
    ['192.0.2.1', /--allowed-external-ips/, { allowedExternalIPs: [parseCidr('192.0.2.128/25')] }],
    ['192.0.2.2', /--allowed-external-ips/, { allowedExternalIPs: [] }],
  ];
  for (const [address, pattern, context] of table) {
    test(address, () => {
      for (const field of ['externalIPs', 'ingress']) {
        const options = { clusterIPs: ['10.96.0.10', 'fd00:96::a'], ports: [6443], [field]: [address] };
        const planned = plan(options, [], context);
        assert.deepEqual(frontendsOf(planned), ['clusterIP 10.96.0.10 6443', 'clusterIP fd00:96::a 6443']);
        assert.equal(planned.problems.length, 1);
        assert.match(planned.problems[0].message, pattern);
      }
    });
  }

  test("but not on another port of the API server's address, or inside the allowed ranges", () => {
    const planned = plan({ externalIPs: ['192.168.0.250'] }, [], {
      allowedExternalIPs: [parseCidr('192.168.0.0/24')],
    });
    assert.equal(frontendsOf(planned)[1], 'externalIP 192.168.0.250 80');
  });
});

describe('source ranges', () => {
  const table = {
    'are trimmed and masked': [[' 203.0.113.9/24 '], ['203.0.113.0/24']],
    'of the other family leave this one open': [['2001:db8::/32'], []],
    'are lifted by a /0': [['203.0.113.0/24', '0.0.0.0/0'], []],
    'that are bad are ignored': [['nonsense', '203.0.113.0/24'], ['203.0.113.0/24'], 1],
    'that hold the primary node address allow the load balancer too': [
      ['192.168.0.0/16'],
      ['192.168.0.0/16', '198.51.100.1/32'],
    ],
    'that hold another node address do not': [['192.0.2.0/24'], ['192.0.2.0/24']],
  };
  for (const [name, [loadBalancerSourceRanges, expected, problems = 0]] of Object.entries(table)) {
    test(name, () => {
      const ports = [{ port: 80, nodePort: 30080 }];
      const planned = plan({
        loadBalancerSourceRanges,
        ports,
        ingress: ['198.51.100.1'],
        externalIPs: ['192.0.2.1'],
      });
      const ranges = planned.ports[0].frontends.map(({ sourceRanges }) => sourceRanges.map(formatCidr));
      assert.deepEqual(ranges, [[], expected, [], []]);
      assert.equal(planned.problems.length, problems);
    });
  }
});

describe('backend sets', () => {
  // Each row has the endpoints, and then the numbers of those in the cluster set, the local set and the
  // serving set.
  const table = {
    'ready endpoints': [[HERE, {}, UNREADY], '12', '1', '12'],
    'none usable': [[UNREADY, GONE], '', '', ''],
    'terminating ones are the last resort': [
      [TERMINATING, { ...TERMINATING, ...HERE }, GONE],
      '12',
      '2',
      '12',
    ],
    'each set falls back by itself': [[{}, { ...TERMINATING, ...HERE }], '1', '2', '12'],
    'a ready local one displaces a terminating one': [[HERE, { ...TERMINATING, ...HERE }], '1', '1', '12'],
    'ready alone decides': [[{ ready: true, ...GONE }, TERMINATING], '1', '', '12'],
    'serving alone gets no new flows': [[{ ready: false, serving: true }], '', '', '1'],
    'zone hints': [[zone('near'), { ...zone('far'), ...HERE }], '1', '2', '12'],
    'one missing hint turns them off': [[zone('near'), zone('far'), {}], '123', '', '123'],
    'unless that endpoint is not ready': [[zone('near'), zone('far'), UNREADY], '1', '', '12'],
    'hints that all point elsewhere': [[zone('far'), zone('far')], '12', '', '12'],
    'node hints come first': [
      [
        { ...node('here'), ...zone('far') },
        { ...node('b'), ...zone('near') },
      ],
      '1',
      '',
      '12',
    ],
    'then zone hints': [
      [
        { ...node('a'), ...zone('far') },
        { ...node('b'), ...zone('near') },
      ],
      '2',
      '',
      '12',
    ],
    'node hints with their gate off': [[node('here'), node('b')], '12', '', '12', { nodeHints: false }],
    'no hints among terminating ones': [
      [
        { ...TERMINATING, ...zone('near') },
        { ...TERMINATING, ...zone('far') },
      ],
      '12',
      '',
      '12',
    ],
    'no name makes nothing local': [[{}], '1', '', '1', { nodeName: '' }],
  };
  for (const [name, [traits, cluster, local, serving, context]] of Object.entries(table)) {
    test(name, () => {
      const slices = [slice(numbered(traits).reverse())];
      const [port] = plan({}, slices, context).ports;
      assert.deepEqual([port.cluster, port.local, port.serving].map(numbers), [cluster, local, serving]);
      assert.equal(port.listed.length, traits.length);

      const explained = explainEndpoints(port, slices, { ...CONTEXT, ...context }).reverse();
      const eligibleIn = (set) =>
        numbers(explained.filter((each) => each[set].eligible).map(({ endpoint }) => endpoint));
      assert.deepEqual([eligibleIn('cluster'), eligibleIn('local')], [cluster, local]);
    });
  }

  test('slices join by family, port name and protocol, and give the port number', () => {
    const slices = [
      slice(['10.0.0.1'], { name: 'a', ports: [{ name: 'tcp-80', port: 81 }] }),
      slice(['10.0.0.1', 'bad', 'fd00::5'], { name: 'b', ports: [{ name: 'tcp-80', port: 82 }] }),
      slice(['10.0.0.2'], { name: 'c', ports: [{ name: 'other', port: 80 }] }),
      slice(['10.0.0.3'], { name: 'd', ports: [{ name: 'tcp-80', port: 80, protocol: 'UDP' }] }),
      slice(['fd00::4']),
      { ...slice(['10.0.0.5']), addressType: 'FQDN' },
    ];
    const { cluster } = plan({}, slices).ports[0];
    assert.deepEqual(
      cluster.map(({ address, port }) => `${address}:${port}`),
      ['10.0.0.1:81', '10.0.0.1:82'],
    );
  });

  test('of two copies, one that is not terminating wins, then a local one, in any order', () => {
    const copies = [
      { ...TERMINATING, ...HERE },
      {},
      { address: '10.0.0.2' },
      { address: '10.0.0.2', ...HERE },
    ];
    const endpoints = copies.map((traits) => ({ address: '10.0.0.1', ...traits }));
    for (const order of [endpoints, endpoints.toReversed()]) {
      for (const slices of [
        [slice(order)],
        order.map((each, index) => slice([each], { name: `s${index}` })),
      ]) {
        const [port] = plan({}, slices).ports;
        assert.deepEqual([port.cluster, port.local, port.listed].map(numbers), ['12', '2', '12']);
      }
    }
  });

  test('the cache for large slices never gives a stale plan', () => {
    const large = (index, version) =>
      slice(
        Array.from({ length: 40 }, (_, host) => ({
          address: `10.0.${(index + version) % 5}.${host + version}`,
          nodeName: host % 3 ? 'here' : 'there',
          terminating: (host + version) % 4 === 0,
        })),
        { name: `s${index}` },
      );
    const slices = Array.from({ length: 7 }, (_, index) => large(index, 0));
    for (let step = 1; step < 40; step++) {
      slices[step % 7] = large(step % 7, step);
      const context = { nodeName: step % 10 < 5 ? 'here' : 'there' };
      const present = slices.slice(step % 3);
      assert.deepEqual(plan({}, present, context), plan({}, structuredClone(present).reverse(), context));
    }
  });
});

test('explanations say why', () => {
  const traits = [
    { ...zone('near'), ...HERE },
    { ...zone('far'), nodeName: 'b' },
    UNREADY,
    { ...TERMINATING, ...HERE },
    GONE,
  ];
  const slices = [
    slice(numbered(traits)),
    slice(['10.0.0.1', 'bad'], { name: 'x' }),
    slice(['10.0.0.9'], { ports: [9] }),
  ];
  const explained = explainEndpoints({ name: 'tcp-80', protocol: 'TCP', family: 'IPv4' }, slices, CONTEXT);
  assert.deepEqual(
    explained.map(({ cluster }) => cluster.reason),
    [
      'ready, hinted for this zone',
      'hinted for zone far',
      'not ready',
      'terminating, and others are ready',
      'terminating and not serving',
      'another entry for this address and port counts',
      'not an IPv4 address',
      'its slice has no TCP port named "tcp-80", as when the pod lacks a named targetPort',
    ],
  );
  assert.deepEqual(
    explained.slice(0, 3).map(({ local }) => local.reason),
    ['ready', 'on node b', 'names no node'],
  );
});

describe('the health check', () => {
  const balancer = { type: 'LoadBalancer', externalTrafficPolicy: 'Local', healthCheckNodePort: 30999 };

  test('counts each ready local pod once, over ports and families', () => {
    const ports = objects.slicePorts([80, 81]);
    const slices = [
      slice(numbered([HERE, HERE, {}, { ...TERMINATING, ...HERE }]), { ports }),
      slice([{ address: 'fd00::a', ...HERE }], { ports }),
    ];
    const options = { ...balancer, clusterIPs: ['10.96.0.10', 'fd00:96::a'], ports: [80, 81] };
    assert.deepEqual(plan(options, slices).healthCheck, { port: 30999, localEndpoints: 2 });
  });

  test('exists only for a load balancer with the Local policy', () => {
    assert.equal(plan({ ...balancer, type: 'NodePort' }).healthCheck, undefined);
    assert.equal(plan({ ...balancer, externalTrafficPolicy: 'Cluster' }).healthCheck, undefined);
  });
});

test('affinity lasts three hours unless the Service says otherwise', () => {
  const seconds = (options) => plan(options).ports[0].affinitySeconds;
  const sessionAffinityConfig = { clientIP: { timeoutSeconds: 5 } };
  assert.equal(seconds({ sessionAffinityConfig }), 0);
  assert.equal(seconds({ sessionAffinity: 'ClientIP' }), 10800);
  assert.equal(seconds({ sessionAffinity: 'ClientIP', sessionAffinityConfig }), 5);
});

test('a cluster IP wins a conflict, then the oldest Service, then the first by name', () => {
  const ranked = [
    ['clusterIP', 9, 'z', 'z'],
    ['externalIP', 1, 'z', 'z'],
    ['loadBalancer', 2, 'a', 'z'],
    ['externalIP', 2, 'b', 'a'],
    ['loadBalancer', 2, 'b', 'b'],
  ].map(([kind, createdAt, namespace, name]) => ({ kind, service: { createdAt, namespace, name } }));
  for (const [i, a] of ranked.entries()) {
    for (const [j, b] of ranked.entries()) assert.equal(Math.sign(compareClaims(a, b)), Math.sign(i - j));
  }
});
