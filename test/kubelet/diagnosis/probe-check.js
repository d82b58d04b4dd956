// `kubectl veer check`: the common cause of each fault, and that its pods always go.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { NAT_NETWORK, objects, Process, udpSocket } from '../../lab/index.js';
import { nameOf } from '../../lab/kubelet-lab.js';
import { AGENT } from '../../support/workloads.js';
import { cluster, lab, plugin, pluginJson } from './cluster.js';
import { dropOnTheWire } from './probe-faults.js';

const CHECK = 'app.kubernetes.io/name=veer-check';

/** The names of the checks' objects that match a label selector. */
async function objectsOf(selector = CHECK) {
  const lists = ['api/v1/pods', 'api/v1/services', 'apis/batch/v1/jobs'].map((path) =>
    cluster.api.request('GET', `/${path}?labelSelector=${encodeURIComponent(selector)}`),
  );
  return (await Promise.all(lists)).flatMap(({ items }) => items.map(nameOf));
}

const tidy = () => cluster.until("the check's objects to go", async () => (await objectsOf()).length === 0);

/** Checks a broken cluster, and gives the report with its one finding. */
async function onlyFinding() {
  const { code, json } = await pluginJson('check');
  assert.deepEqual([code, json.ok, json.findings.length], [1, false, 1], JSON.stringify(json.findings));
  return { ...json, ...json.findings[0] };
}

/** Cluster DNS with a server on each node. Only those in `alive` answer. */
async function startDns(t, alive) {
  for (const pod of alive) {
    const socket = udpSocket(pod, 4, { sourcePort: 53 });
    socket.on('message', (query, { address, port }) => socket.send(query.fill(0x81, 2, 3), port, address));
    t.after(() => pod.release(socket));
  }
  const service = await lab.service('kube-dns', {
    ...{ namespace: 'kube-system', labels: { 'k8s-app': 'kube-dns' }, ipFamilies: ['IPv4'] },
    ...{ ports: [{ port: 53, protocol: 'UDP' }], endpoints: [lab.a1, lab.b1] },
  });
  t.after(() => service.delete());
  return service;
}

/** A Node without a kubelet. Its status, and that of its agent's pod, are whatever the test writes. */
async function addPretendNode(t, name, { isReady, hasAgent }) {
  const node = await cluster.api.create(objects.node(name, { labels: { 'kubernetes.io/os': 'linux' } }));
  const ownPods = `/api/v1/namespaces/kube-system/pods?fieldSelector=spec.nodeName=${name}`;
  t.after(async () => {
    await cluster.api.delete(node);
    await cluster.api.request('DELETE', `${ownPods}&gracePeriodSeconds=0`);
  });
  const conditions = [{ type: 'Ready', status: isReady ? 'True' : 'False' }];
  const allocatable = { cpu: '4', memory: '8Gi', pods: '10' };
  await cluster.api.patch(node, { status: { conditions, allocatable } }, 'status');
  const pod = await cluster.until(`an agent's pod for ${name}`, async () =>
    (await cluster.pods(AGENT)).find(({ spec }) => spec.nodeName === name),
  );
  if (!hasAgent) return;
  const [{ name: container, image }] = pod.spec.containers;
  const containerStatuses = [
    { name: container, image, imageID: '', ready: true, restartCount: 0, state: { running: {} } },
  ];
  await cluster.api.patch(
    { apiVersion: 'v1', kind: 'Pod', ...pod },
    { status: { containerStatuses } },
    'status',
  );
}

/** Starts a check of n1, and resolves once its pod exists. `selector` selects that run's objects. */
async function startCheck() {
  const others = new Set((await cluster.pods(CHECK)).map(nameOf));
  const run = new Process(['kubectl-veer', 'check', '--nodes=n1'], { env: cluster.environment });
  const { metadata } = await run.until(
    "the check's pod",
    async () => (await cluster.pods(CHECK)).find((pod) => !others.has(nameOf(pod))),
    { timeout: 60_000, interval: 50 },
  );
  return { run, selector: `app.kubernetes.io/instance=${metadata.labels['app.kubernetes.io/instance']}` };
}

export function checkCases() {
  test("a healthy cluster has no finding, and a migration's Lease is no obstacle", async (t) => {
    await startDns(t, [lab.a1, lab.b1]);
    const metadata = { name: 'veer-migration', namespace: 'kube-system' };
    const lease = await cluster.api.create({ apiVersion: 'coordination.k8s.io/v1', kind: 'Lease', metadata });
    t.after(() => cluster.api.delete(lease));
    const { code, stdout } = await plugin('check');
    assert.equal(code, 0, stdout);
    assert.match(stdout, /^IPv4 FROM \\ TO +n1 +n2 +DNS\n(n[12]( +[\d.]+ms){3}\n){2}/);
    assert.match(
      stdout,
      /^IPv6 FROM \\ TO +n1 +n2\n(n[12]( +[\d.]+ms){2}\n){2}\n2 nodes, 12 probes: all answered\.\n$/m,
    );
    assert.equal((await cluster.api.get(lease)).metadata.uid, lease.metadata.uid);
    assert.deepEqual(await cluster.pods(CHECK), []);
    await tidy();
  });

  test('a dead DNS server is named', async (t) => {
    await startDns(t, [lab.a1]);
    const { scope, nodes, cause, problem } = await onlyFinding();
    assert.deepEqual([scope, nodes, cause], ['dns_server', ['n2'], 'not_listening']);
    assert.ok(problem.includes(lab.b1.ip[4]), problem);
  });

  test("a blocked overlay port is one finding, which DNS's failures do not add to", async (t) => {
    await startDns(t, [lab.a1, lab.b1]);
    await dropOnTheWire(t, [lab.n1, lab.n2]);
    const { scope, families, cause, problem } = await onlyFinding();
    assert.deepEqual([scope, families, cause], ['everywhere', ['IPv4', 'IPv6'], 'never_arrived']);
    assert.match(problem, /blocks the VXLAN overlay \(UDP port 8472\)/);
    await tidy();
  });

  test('an overlay on the NAT adapter is named, and a cluster without DNS gets a note', async (t) => {
    const shared = NAT_NETWORK.host(15)[4];
    const point = async (addressOf, device) => {
      for (const [node, peer] of [
        [lab.n1, lab.n2],
        [lab.n2, lab.n1],
      ]) {
        await node.configure(`link set flannel.1 type vxlan local ${addressOf(node)} dev ${device}`);
        const mac = `02:00:00:00:04:0${peer.number}`;
        await node.exec(['bridge', 'fdb', 'replace', mac, 'dev', 'flannel.1', 'dst', addressOf(peer)]);
      }
    };
    t.after(() => point((node) => node.ip[4], 'eth1'));
    await point(() => shared, 'eth0');
    const { scope, families, cause, problem, fix, notes } = await onlyFinding();
    assert.deepEqual([scope, families, cause], ['everywhere', ['IPv4'], 'overlay_address']);
    assert.match(
      problem,
      /10\.0\.2\.15, which is the sender's own address on n1 and n2\. It runs on a NAT adapter/,
    );
    assert.match(fix, /--iface/);
    assert.match(notes.join(), /DNS was not probed/);
  });

  test('large packets that are lost, and DNS without a ready server, are two findings', async (t) => {
    await (await startDns(t, [])).setEndpoints([]);
    await dropOnTheWire(t, [lab.n1, lab.n2], 'udp dport 8472 udp length > 1330');
    const { json } = await pluginJson('check');
    assert.deepEqual(
      json.findings.map(({ scope, cause }) => [scope, cause]),
      [
        ['everywhere', 'large_packets'],
        ['dns', undefined],
      ],
    );
    // UDP, VXLAN and Ethernet take 30 bytes.
    assert.match(json.findings[0].problem, /has 1300 bytes/);
  });

  describe('what a check leaves', () => {
    test('nothing after Ctrl-C', async () => {
      const { run, selector } = await startCheck();
      assert.equal((await run.stop('SIGINT')).code, 1, run.logs);
      assert.match(run.logs, /interrupted/);
      assert.deepEqual(await cluster.pods(selector), []);
      await tidy();
    });

    // The killed run's objects expire while the other run waits for a pod, which in turn outlasts its first deadline.
    test('nothing after SIGKILL, nor after nodes that cannot be checked', async (t) => {
      const { run, selector } = await startCheck();
      await run.kill();
      assert.equal((await objectsOf(selector)).length, 3);
      await Promise.all([
        addPretendNode(t, 'down', { isReady: false, hasAgent: true }),
        addPretendNode(t, 'no-agent', { isReady: true, hasAgent: false }),
        addPretendNode(t, 'no-pod', { isReady: true, hasAgent: true }),
      ]);
      const { code, json } = await pluginJson('check', '--timeout=22s');
      assert.equal(code, 1);
      assert.deepEqual(
        json.findings.map(({ problem }) => problem),
        [
          'Could not check down: the Node is not Ready.',
          'Could not check no-agent: the agent does not run (its pod is Pending).',
          "Could not check no-pod: the check's pod does not start (it is Pending).",
        ],
      );
      assert.deepEqual(
        json.pairs.map(({ result }) => result),
        Array(8).fill('answered'),
      );
      await tidy();
    });
  });
}
