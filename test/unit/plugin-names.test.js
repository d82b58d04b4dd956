// What the plugin takes sources and destinations for, and which node it then asks.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Api } from '../../dist/migration/api.js';
import { Agents } from '../../dist/plugin/agents.js';
import { resolveQuery, serviceArguments } from '../../dist/plugin/names.js';

function metadata(fullName, labels) {
  const [namespace, name] = fullName.split('/');
  return { namespace, name, labels };
}

const node = (number, labels) => ({
  metadata: { name: `n${number}`, labels },
  spec: { podCIDRs: [`10.244.${number}.0/24`, `fd00:${number}::/64`] },
  status: { addresses: [{ address: `192.168.0.${number}` }, { address: '10.0.2.15' }] },
});

const pod = (name, app, nodeName, ips, { phase = 'Running', ready = true, hostNetwork } = {}) => ({
  metadata: metadata(name, { app }),
  spec: { nodeName, hostNetwork, containers: [{ name: app }] },
  status: {
    phase,
    podIP: ips[0],
    podIPs: ips.map((ip) => ({ ip })),
    conditions: [{ type: 'Ready', status: ready ? 'True' : 'False' }],
    containerStatuses: [
      {
        name: app,
        state:
          phase === 'Running'
            ? { running: {} }
            : { waiting: { reason: 'ErrImagePull', message: 'no image' } },
      },
    ],
  },
});

const service = (name, app, { port = 80, annotations, ...spec } = {}) => ({
  metadata: { ...metadata(name), annotations },
  spec: {
    selector: app && { app },
    ipFamilies: ['IPv4'],
    ports: [{ name: `p${port}`, port, protocol: 'TCP' }],
    ...spec,
  },
});

const workload = (name, app, spec = {}) => ({
  metadata: metadata(name),
  spec: { selector: { matchLabels: { app } }, template: { metadata: { labels: { app } }, spec } },
});

const AGENT = workload('kube-system/veer', 'veer', {
  affinity: {
    nodeAffinity: {
      requiredDuringSchedulingIgnoredDuringExecution: {
        nodeSelectorTerms: [
          { matchExpressions: [{ key: 'kube-veer/proxy', operator: 'NotIn', values: ['kube-proxy'] }] },
        ],
      },
    },
  },
});

const OBJECTS = {
  nodes: [node(1), node(2), node(3, { 'kube-veer/proxy': 'kube-proxy' }), node(4)],
  pods: [
    pod('kube-system/veer-1', 'veer', 'n1', ['192.168.0.1'], { hostNetwork: true }),
    pod('kube-system/veer-2', 'veer', 'n2', ['192.168.0.2'], { hostNetwork: true }),
    pod('kube-system/veer-4', 'veer', 'n4', [], { phase: 'Pending' }),
    pod('shop/done', 'batch', 'n1', ['10.244.2.5'], { phase: 'Succeeded' }),
    pod('shop/waiting', 'batch', undefined, [], { phase: 'Pending' }),
    pod('shop/web-c', 'web', 'n3', ['10.244.3.5']),
    pod('shop/web-a', 'web', 'n1', ['10.244.1.5', 'fd00:1::5'], { ready: false }),
    pod('shop/web-b', 'web', 'n2', ['10.244.2.5', 'fd00:2::5']),
    pod('shop/cart', 'db', 'n1', ['10.244.1.6']),
    pod('jobs/runner', 'runner', 'n1', ['10.244.1.7']),
  ],
  services: [
    service('shop/web', 'web'),
    service('shop/web-metrics', 'web', {
      port: 9090,
      annotations: { 'veer.io/port-ranges': '7000-7010/udp' },
    }),
    service('shop/cart', 'cart'),
    service('shop/db', 'db'),
    service('shop/db-peers', 'db', { clusterIP: 'None' }),
    service('shop/six', undefined, { ipFamilies: ['IPv6', 'IPv4'] }),
    service('shop/edge', undefined, { externalTrafficPolicy: 'Local' }),
    service('shop/alias', undefined, { type: 'ExternalName', externalName: 'web.jobs.svc.cluster.local' }),
    service('shop/away', undefined, { type: 'ExternalName', externalName: 'example.com' }),
    service('jobs/web', 'none'),
    service('jobs/queue', 'none'),
  ],
  deployments: [workload('shop/web', 'web'), workload('shop/batch', 'batch')],
  statefulsets: [workload('shop/db', 'db')],
  jobs: [],
  endpointslices: [
    {
      metadata: metadata('shop/edge-1', { 'kubernetes.io/service-name': 'edge' }),
      endpoints: [{ nodeName: 'n2' }],
    },
  ],
};

/** Serves OBJECTS, with selectors of one term. `requests` gets each URL. */
function agentsOf(requests = []) {
  const api = new Api(async ({ path }) => {
    const url = new URL(path, 'http://api');
    requests.push(url);
    const [, namespace, resource, name] = /v1(?:\/namespaces\/([^/]+))?\/(\w+)(?:\/(.+))?$/.exec(
      url.pathname,
    );
    const selects = (selector, read) => {
      const [key, value] = url.searchParams.get(selector)?.split('=') ?? [];
      return !key || read(key) === value;
    };
    const items = OBJECTS[resource].filter(
      (object) =>
        (!namespace || object.metadata.namespace === namespace) &&
        selects('labelSelector', (key) => object.metadata.labels?.[key]) &&
        selects('fieldSelector', (key) => key.split('.').reduce((part, field) => part[field], object)),
    );
    const answer = name ? items.find((each) => each.metadata.name === name) : { items, metadata: {} };
    return { code: answer ? 200 : 404, text: JSON.stringify(answer ?? {}) };
  });
  return new Agents(api, AGENT, { kubectlFlags: [], namespace: 'shop' });
}

function resolve(typed, requests) {
  const [from, to, node] = typed.split(' ');
  return resolveQuery(agentsOf(requests), from, to, { node });
}

/** The source, the destination and --node; then the node and its arguments; then a note. */
const QUERIES = [
  ['web-a web', 'n1 10.244.1.5 shop/web', 'From the pod shop/web-a, on n1.'],
  ['pod/web-a:4000 svc/web:p80/tcp', 'n1 10.244.1.5:4000 shop/web:p80/tcp'],
  ['web-a web/udp', 'n1 10.244.1.5 shop/web/udp'],
  ['web-a web.jobs', 'n1 10.244.1.5 jobs/web'],
  ['web-a Web.Jobs.svc.example.org.:53/UDP', 'n1 10.244.1.5 jobs/web:53/udp'],
  // A Ready pod on a node that has an agent, unless --node says where.
  ['deploy/web cart', 'n2 10.244.2.5 shop/cart'],
  ['deployment.apps/web db n1', 'n1 10.244.1.5 shop/db'],
  ['web db', 'n2 10.244.2.5 shop/db'],
  ['db.shop.svc web', 'n1 10.244.1.6 shop/web'],
  ['kube-system/veer-2 web.shop', 'n2 node shop/web', 'which uses the network of n2'],
  // "jobs" is a kind and a namespace. A bare name is in the source's namespace first.
  ['jobs/runner web', 'n1 10.244.1.7 jobs/web'],
  ['10.244.1.7 web', 'n1 10.244.1.7 jobs/web'],
  [
    'jobs/runner db',
    'n1 10.244.1.7 shop/db',
    "That pod's DNS looks for db in jobs, so it must write db.shop.",
  ],
  ['web-a cart', 'n1 10.244.1.5 shop/cart', 'For the pod shop/cart, write pod/cart.'],
  ['web-a pod/cart', 'n1 10.244.1.5 shop/db', 'The Service shop/db selects the pod shop/cart.'],
  ['web-a sts/db', 'n1 10.244.1.5 shop/db'],
  ['web-a deploy/web:9090', 'n1 10.244.1.5 shop/web-metrics:9090'],
  ['web-a deploy/web:7003/udp', 'n1 10.244.1.5 shop/web-metrics:7003/udp'],
  ['web-a:9 six', 'n1 [fd00:1::5]:9 shop/six'],
  ['cart six', 'n1 10.244.1.6 shop/six'],
  ['web-a [fd00::a]:53/udp', 'n1 fd00:1::5 [fd00::a]:53/udp'],
  ['fd00:2::5 six', 'n2 fd00:2::5 shop/six', 'From the pod shop/web-b'],
  // A finished pod of n1 shows this address too.
  ['10.244.2.5 web', 'n2 10.244.2.5 shop/web', 'From the pod shop/web-b'],
  ['node/n2:7 web', 'n2 node:7 shop/web'],
  ['node web n2', 'n2 node shop/web'],
  ['192.168.0.2 web', 'n2 192.168.0.2 shop/web'],
  ['10.0.2.15 web n2', 'n2 10.0.2.15 shop/web'],
  ['203.0.113.1 192.168.0.2:30080', 'n2 203.0.113.1 192.168.0.2:30080/tcp', 'n2, which has the destination'],
  ['203.0.113.1 web', 'n1 203.0.113.1 shop/web', 'Asking n1; --node names another.'],
  ['203.0.113.1 edge', 'n2 203.0.113.1 shop/edge'],
  ['203.0.113.1 edge n1', 'n1 203.0.113.1 shop/edge'],
];

for (const [typed, expected, note = ''] of QUERIES) {
  test(`${typed} is ${expected}`, async () => {
    const requests = [];
    const { node, from, destination, notes } = await resolve(typed, requests);
    assert.equal([node, from, destination].join(' '), expected);
    assert.ok(notes.join('\n').includes(note), notes.join('\n'));
    const listsAllPods = ({ pathname, search }) => pathname.endsWith('/pods') && !search.includes('Selector');
    assert.deepEqual(requests.filter(listsAllPods), []);
  });
}

const MISTAKES = [
  ['web-a crat', 'there is no service, pod or deployment crat in the namespace shop; did you mean cart?'],
  ['web-a queue', 'there is one in the namespace jobs'],
  ['deploy/wbe web', 'there is no deployment wbe in the namespace shop; did you mean web?'],
  ['node/n11 web', 'there is no node "n11"; did you mean n1?'],
  ['node/n1 web n2', 'node/n1 is on n1, not n2'],
  ['waiting web', 'the pod shop/waiting is Pending, so it has no address'],
  ['done web', 'the pod shop/done is Succeeded, so it has no address'],
  ['deploy/batch web', 'the deployment shop/batch has no running pod'],
  ['10.0.2.15 web', '4 nodes have the address 10.0.2.15'],
  ['web-a deploy/web', 'the Services shop/web and shop/web-metrics select the deployment shop/web'],
  ['web-a deploy/batch', 'no Service selects the deployment shop/batch'],
  ['web-a db-peers', 'shop/db-peers is headless'],
  ['web-a alias', 'a DNS alias of web.jobs.svc.cluster.local; ask about jobs/web'],
  ['web-a away', 'a DNS alias of example.com; veer has no part'],
  ['cart [fd00::a]:80', 'give two addresses of one family'],
  ['web-a:0 web', '--from cannot be'],
  ['10.244.1.300 web', '--from cannot be'],
  ['--help web', '--from cannot be'],
  ['web-a --pin-dir', 'the destination cannot be'],
  ['web-a ../secrets', 'the destination cannot be'],
  ['web-a 10.96.0.1', 'the destination cannot be'],
  ['web-a web:65536', 'out of range'],
];

for (const [typed, message] of MISTAKES) {
  test(`${typed} is refused`, async () => {
    const error = await resolve(typed).then(assert.fail, (thrown) => thrown);
    assert.equal(error.name, 'OperatorError', error.stack);
    assert.ok(error.message.includes(message), error.message);
  });
}

test('a node on kube-proxy cannot be asked, and the error says how to switch it', async () => {
  const { node } = await resolve('web-c web');
  await assert.rejects(
    agentsOf().start(node, ['status']),
    /n3: this node does not use veer; .*migrate --nodes=n3/,
  );
});

test('each node has an agent that runs, one that does not, or is not meant to have one', async () => {
  const { running, failed, withoutVeer } = await agentsOf().nodes();
  assert.deepEqual([running.map(({ metadata }) => metadata.name), withoutVeer], [['n1', 'n2'], ['n3']]);
  assert.deepEqual(
    failed.map(({ message }) => message),
    ['n4: the agent does not run (ErrImagePull: no image); see "kubectl describe -n kube-system pod/veer-4"'],
  );
  await assert.rejects(agentsOf().start('n4', ['status']), failed[0]);
});

test('top, flows and trace are narrowed to a Service, or else to --namespace', async () => {
  assert.deepEqual(await serviceArguments(agentsOf(), 'web.jobs.svc'), ['jobs/web']);
  assert.deepEqual(await serviceArguments(agentsOf(), undefined), ['--namespace=shop']);
  await assert.rejects(serviceArguments(agentsOf(), 'web:80'), /give a Service with no port/);
});
