// The commands that ask every node once, and what they say of the nodes that cannot answer.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { AGENT } from '../../support/workloads.js';
import { cluster, lab, plugin, pluginJson, web } from './cluster.js';

const RBAC = 'rbac.authorization.k8s.io';

/** Creates the objects for the length of a test. */
async function create(t, ...objects) {
  for (const object of objects) {
    await cluster.api.create(object);
    t.after(() => cluster.api.delete(object));
  }
}

/** The role, and its binding to the user. */
function grant(user, rules, namespace) {
  const [kind, metadata] = [namespace ? 'Role' : 'ClusterRole', { name: user, namespace }];
  const binding = { roleRef: { apiGroup: RBAC, kind, name: user }, subjects: [{ kind: 'User', name: user }] };
  return [
    { apiVersion: `${RBAC}/v1`, kind, metadata, rules },
    { apiVersion: `${RBAC}/v1`, kind: `${kind}Binding`, metadata, ...binding },
  ];
}

const rule = (group, resource, ...verbs) => ({ apiGroups: [group], resources: [resource], verbs });

/** The DaemonSet's controller notices that a Node has gone only when one of its pods changes. */
function removeStrayAgents() {
  const daemonSet = {
    apiVersion: 'apps/v1',
    kind: 'DaemonSet',
    metadata: { namespace: 'kube-system', name: 'veer' },
  };
  return cluster.until('the DaemonSet to have two pods', async () => {
    await cluster.api.request('DELETE', '/api/v1/namespaces/kube-system/pods?fieldSelector=spec.nodeName%3D');
    const { status } = await cluster.api.get(daemonSet);
    return status.desiredNumberScheduled === 2 && (await cluster.pods(AGENT)).length === 2;
  });
}

export function fleetCases() {
  test('doctor prints once what both nodes have, and takes --skip', async (t) => {
    for (const node of [lab.n1, lab.n2]) {
      node.sysctl('net.ipv4.ip_forward', 0);
      t.after(() => node.sysctl('net.ipv4.ip_forward', 1));
    }
    const { code, stdout } = await plugin('doctor', '--skip=tables');
    assert.equal(stdout.match(/^error +forwarding on n1 and n2: /gm).length, 1);
    assert.match(stdout, /^Not checked on n1 and n2 \(named by --skip\): tables$/m);
    assert.equal(code, 1);
  });

  test('doctor finds nothing on a healthy cluster', async () => {
    const { code, json } = await pluginJson('doctor');
    assert.deepEqual([code, json.healthy, json.nodes, json.findings], [0, true, ['n1', 'n2'], []]);
  });

  test('status has a row for each node, also for one on kube-proxy and one whose agent does not run', async (t) => {
    const node = (name, labels) => ({
      ...{ apiVersion: 'v1', kind: 'Node' },
      metadata: { name, labels: { 'kubernetes.io/os': 'linux', ...labels } },
    });
    await create(t, node('old', { 'kube-veer/proxy': 'kube-proxy' }), node('new'));
    t.after(removeStrayAgents);
    await cluster.until('a third pod', async () => (await cluster.pods(AGENT)).length === 3);
    const { code, stdout, stderr } = await plugin('status');
    assert.deepEqual(
      stdout
        .trim()
        .split('\n')
        .map((line) => line.split(/ {3,}/, 2).join(': ')),
      ['NODE: STATE', 'n1: ready', 'n2: ready', 'new: no answer', 'old: without veer'],
    );
    assert.match(stderr, /^veer: new: the agent has no pod there; see "kubectl describe/m);
    assert.equal(code, 1);
  });

  test("a node that hangs is named, and the other's answer is printed", async (t) => {
    const rules =
      'table inet hang { chain input { type filter hook input priority 0; tcp dport 10250 drop; }; }';
    await lab.n2.exec(['nft', rules]);
    t.after(() => lab.n2.exec(['nft', 'delete table inet hang']));
    const { code, json, stderr } = await pluginJson('status', '--timeout=10s');
    assert.deepEqual(
      json.nodes.map(({ node, agent }) => [node, agent.nodeName]),
      [['n1', 'n1']],
    );
    assert.deepEqual(
      json.failedNodes.map(({ node }) => node),
      ['n2'],
    );
    assert.equal(stderr, 'veer: n2: no answer in 10 s; check that node and its kubelet\n');
    assert.equal(code, 1);
  });

  test('the rights to list and to exec are enough, and the one that is missing is named', async (t) => {
    const reading = [rule('apps', 'daemonsets', 'list'), rule('', 'pods', 'get', 'list')];
    const nodes = [rule('', 'nodes', 'list')];
    await create(t, ...grant('stranger', reading, 'kube-system'));
    await create(t, ...grant('reader', reading, 'kube-system'), ...grant('reader', nodes));
    await create(
      t,
      ...grant('operator', [...reading, rule('', 'pods/exec', 'create')], 'kube-system'),
      ...grant('operator', nodes),
    );
    const question = ['auth', 'can-i', 'list', 'nodes', '--as=operator'];
    await cluster.until('the rights to be in force', async () =>
      /yes/.test(await cluster.kubectl(question, { check: false })),
    );
    const [stranger, reader, operator] = await Promise.all([
      plugin('status', '--as=stranger'),
      plugin('status', '--as=reader'),
      plugin('status', '--as=operator', '--nodes=n2'),
    ]);
    assert.match(
      stranger.stderr,
      /^veer: .*"stranger" cannot list resource "nodes".*; ask for that right\n$/,
    );
    assert.equal(
      reader.stderr,
      'veer: n1 and n2: User "reader" cannot create resource "pods/exec"; ask for that right in the namespace kube-system\n',
    );
    assert.match(operator.stdout, /^n2 +ready .*\n\nAgent: +veer \S+ on n2$/m);
    assert.deepEqual([stranger.code, reader.code, operator.code], [1, 1, 0]);
  });

  test("flows lists both nodes' flows of a Service, and --limit is for all together", async () => {
    await Promise.all([lab.c1, lab.c2].map((client) => client.probe(web.spec.clusterIP, 80)));
    const { json } = await pluginJson('flows', 'web.default', '--port=80');
    assert.deepEqual(
      new Set(json.map(({ node, service, client }) => `${node} ${service} ${client.address}`)),
      new Set([`n1 default/web ${lab.c1.ip[4]}`, `n2 default/web ${lab.c2.ip[4]}`]),
    );
    const { stdout } = await plugin('flows', '-n', 'default', '--limit=1');
    assert.match(stdout, /^NODE +SERVICE .*\nn[12] +default\/\w+ +TCP .*\n$/);
  });
}
