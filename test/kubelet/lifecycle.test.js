// The real image, manifests and chart on real kubelets. Each test starts from the cluster that the previous one left.
import assert from 'node:assert/strict';
import { readFileSync, statSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { after, before, test } from 'node:test';
import { buildBenchImage } from '../../bench/cluster/image.js';
import { findProgram } from '../../deploy/image/root.js';
import { buildVeerImage } from '../../deploy/image/veer.js';
import { addOwnTable } from '../../dist/node/firewall/own-table.js';
import { AFTER_LOADING, privilegesIn } from '../lab/capabilities.js';
import { CGROUP, CLUSTER_CIDR, exec, REPOSITORY, SCRATCH, tool } from '../lab/index.js';
import { buildToolImage, startKubeletLab } from '../lab/kubelet-lab.js';
import { greet, KUBE_PROXY_IMAGE, kubeProxy, web } from '../support/workloads.js';

const AGENT = 'app.kubernetes.io/name=veer';
const REMOVER = 'app.kubernetes.io/name=veer-remover';
const KUBE_PROXY = 'k8s-app=kube-proxy';
const WEB = 'app=web';
const CLOSE_WAIT = 'net.netfilter.nf_conntrack_tcp_timeout_close_wait';
const SYSTEM = '--namespace=kube-system';

const deploy = (name) => join(REPOSITORY, 'deploy', name);
const nameOf = (pod) => pod.metadata.name;
const isReady = (pod) =>
  pod.status.conditions?.some(({ type, status }) => type === 'Ready' && status === 'True');

let cluster, lab, image, service;

const apply = (input) => cluster.kubectl(['apply', '--filename=-'], { input });
const label = (value, nodes = ['n1', 'n2']) =>
  cluster.kubectl(['label', 'node', ...nodes, `kube-veer/proxy=${value}`, '--overwrite']);
const inPod = (pod, command) =>
  cluster.kubectl(['exec', `--namespace=${pod.metadata.namespace}`, nameOf(pod), '--', ...command]);
/** Tests poll the logs, and each start of kubectl would cost a tenth of a second. */
const logsOf = (pod, container = pod.spec.containers[0].name) =>
  cluster.api.request('GET', `/api/v1/namespaces/kube-system/pods/${nameOf(pod)}/log?container=${container}`);
const rulesOf = async (node) => (await node.exec(['nft', 'list', 'tables'])).stdout;
const pinsOf = async (kubelet) => (await kubelet.exec(['find', '/sys/fs/bpf', '-path', '*/veer/*'])).stdout;
const onBothNodes = (action) => Promise.all(cluster.kubelets.map(action));

/** Waits until exactly `count` pods match, all Ready and none of them among the `former` ones. */
function running(selector, count, former = []) {
  const isNew = (pod) => !former.map(nameOf).includes(nameOf(pod));
  return cluster.until(`${count} ready pods with ${selector}`, async () => {
    const pods = await cluster.pods(selector);
    return pods.length === count && pods.every((pod) => isReady(pod) && isNew(pod)) && pods;
  });
}

function helm(action, ...values) {
  const own = ['mountBpffs=true', `flags.api-servers=${lab.server}`, `flags.cluster-cidr=${CLUSTER_CIDR[4]}`];
  return cluster.helm([
    action,
    'veer',
    deploy('chart'),
    SYSTEM,
    ...[...own, ...values].map((value) => `--set=${value}`),
  ]);
}

/** Runs `action` while pods, a node and an outside client open connections, and each keeps `held` more busy. */
async function underLoad(held, action) {
  const { clusterIP, ports } = service.spec;
  const paths = [
    [lab.c1, clusterIP, 80],
    [lab.c2, clusterIP, 80],
    [lab.n1, clusterIP, 80],
    [lab.ext, lab.n2.ip[4], ports[0].nodePort],
  ];
  const loads = await Promise.all(
    paths.map(([host, ...to]) => host.load(...to, { held, interval: 40, timeout: 10_000 })),
  );
  const advance = () => Promise.all(loads.map((load) => load.advance(10)));
  let reports;
  try {
    await advance();
    await action();
    await advance();
  } finally {
    reports = await Promise.all(loads.map((load) => load.stop()));
  }
  const failures = reports.flatMap((report, index) =>
    Object.entries(report.failures).map(([kind, count]) => `${paths[index][0].name}: ${count} ${kind}`),
  );
  assert.deepEqual(failures, []);
  return reports;
}

before(async () => {
  const programs = { 'kube-proxy': tool('kube-proxy'), nft: findProgram('nft') };
  const images = Promise.all([
    buildVeerImage(join(SCRATCH, 'veer.tar')),
    buildBenchImage(join(SCRATCH, 'bench.tar')),
    buildToolImage(KUBE_PROXY_IMAGE, programs),
  ]);
  cluster = await startKubeletLab({ families: [4] });
  ({ lab } = cluster);
  [image] = await images;
  await Promise.all((await images).map((each) => cluster.importImage(each)));
  // The DaemonSet attaches socket hooks at the nodes' /sys/fs/cgroup, which must lie inside the lab.
  await onBothNodes(async (kubelet) => {
    const { stdout } = await kubelet.exec(['stat', '--format=%i', '/sys/fs/cgroup']);
    assert.equal(Number(stdout), statSync(join(CGROUP, kubelet.node.name)).ino);
  });
  // The DaemonSet also tunes conntrack, whose limit and hash size are the machine's. No node may be able to
  // write those.
  await onBothNodes(async (kubelet) => {
    const files = ['max', 'buckets'].map((name) => `/proc/sys/net/netfilter/nf_conntrack_${name}`);
    assert.equal((await kubelet.exec(['stat', '--format=%a', ...files])).stdout, '444\n444\n');
  });
});

after(() => cluster?.close());

test('the image is under 60 MB and holds no program but node and veer', async (t) => {
  t.diagnostic(`${(image.compressed / 1e6).toFixed(1)} MB with Node.js ${process.version}`);
  assert.ok(image.compressed < 60e6);
  const [{ Layers }] = JSON.parse((await exec(['tar', '-xOf', image.file, 'manifest.json'])).stdout);
  const { stdout } = await exec(['sh', '-c', 'tar -xOf "$0" "$1" | tar -tz', image.file, Layers[0]]);
  assert.deepEqual(stdout.match(/^\.(\/usr)?\/s?bin\/.+/gm), ['./usr/bin/node', './usr/bin/veer']);
});

test('the plain manifest runs with no kube-proxy, tunes conntrack, and refuses a node that has no bpffs', async () => {
  await cluster.kubelets[0].mountBpffs();
  assert.equal(lab.n1.sysctl(CLOSE_WAIT), '60');
  const settings = [`api-servers=${lab.server}`, `cluster-cidr=${CLUSTER_CIDR[4]}`];
  await cluster.kubectl([
    'create',
    'configmap',
    'veer',
    SYSTEM,
    ...settings.map((pair) => `--from-literal=${pair}`),
  ]);
  await cluster.kubectl(['apply', `--filename=${deploy('veer.yaml')}`]);
  await apply(web());
  service = await cluster.api.get({
    apiVersion: 'v1',
    kind: 'Service',
    metadata: { name: 'web', namespace: 'default' },
  });

  const agentOn = async (node) => (await cluster.pods(AGENT)).find((pod) => pod.spec.nodeName === node);
  await cluster.until('veer to be ready on n1', async () => isReady(await agentOn('n1')));
  assert.equal(lab.n1.sysctl(CLOSE_WAIT), '3600');
  assert.equal(lab.n1.sysctl('net.netfilter.nf_conntrack_tcp_timeout_established'), '86400');
  const refusal = await cluster.until('veer to give up on n2', async () => {
    const [{ state, lastState }] = (await agentOn('n2')).status.containerStatuses;
    return (state.terminated ?? lastState.terminated)?.message;
  });
  assert.match(refusal, /bpffs/);
  await running(WEB, 2);
  await cluster.until(
    'the Service to answer',
    async () => (await lab.c1.probe(service.spec.clusterIP, 80)).backend,
  );
});

test('helm installs over the pins that are there, and mounts the missing bpffs', async () => {
  const former = await cluster.pods(AGENT);
  await cluster.kubectl(['delete', `--filename=${deploy('veer.yaml')}`]);
  await cluster.until('the old pods to go', async () => (await cluster.pods(AGENT)).length === 0);
  assert.match((await lab.c1.probe(service.spec.clusterIP, 80)).backend, /^web-/);
  await helm('install');
  await running(AGENT, 2, former);
  for (const pins of await onBothNodes(pinsOf)) assert.notEqual(pins, '');
});

test("pods on either network reach a Deployment's Service, and veer runs under kubectl exec", async (t) => {
  const agents = await cluster.pods(AGENT);
  const clients = [...(await cluster.pods(WEB)), ...agents];
  for (const greeting of await Promise.all(
    clients.map((pod) => inPod(pod, greet(service.spec.clusterIP, 80))),
  )) {
    assert.match(greeting, /^web-/);
  }
  const veer = (...args) => cluster.kubectl(['exec', SYSTEM, 'ds/veer', '--', 'veer', ...args]);
  assert.match(await veer('explain', '--from=node', 'default/web'), /10\.244\./);
  assert.match(await veer('status'), /^Agent: +veer \S+ on n[12]$/m);
  // Doctor exits with 0 only if nothing on the node would break Services.
  t.diagnostic(await veer('doctor'));
  // The lab's containerd gives no pod a negative oom_score_adj, and the machine's conntrack limit may be low.
  const unexpected = /"level":"(warn|error)"(?!.*(oom_score_adj|set nf_conntrack_max=\d+ \(read-only\);))/;
  for (const pod of agents) assert.doesNotMatch(await logsOf(pod), unexpected);
});

test('each thread of the agent is left with three capabilities, a seccomp filter and a read-only root', async (t) => {
  const [agent] = await cluster.pods(AGENT);
  const script = "fs.readFileSync('/proc/1/status') + fs.readFileSync('/proc/1/mounts')";
  const facts = await inPod(agent, ['node', '--print', script]);
  const readThreads = `JSON.stringify(
    fs.readdirSync('/proc/1/task').map((id) => fs.readFileSync('/proc/1/task/' + id + '/status', 'utf8')))`;
  const threads = JSON.parse(await inPod(agent, ['node', '--print', readThreads]));
  assert.deepEqual(privilegesIn(threads), AFTER_LOADING);
  assert.equal(await lab.n1.metric('veer_conntrack_lookups'), 1);
  t.diagnostic(
    `${facts.match(/^VmRSS:\s+(.*)/m)[1]} resident, ${await lab.n1.metric('veer_table_memory_bytes')} bytes of tables`,
  );
  assert.match(facts, /^Seccomp:\s2$/m);
  assert.match(facts, /^\S+ \/ \S+ ro,/m);
});

test('no connection fails while the Deployment rolls', async () => {
  const former = await cluster.pods(WEB);
  let current;
  const reports = await underLoad(0, async () => {
    await cluster.kubectl(['rollout', 'restart', 'deployment/web']);
    current = await running(WEB, 2, former);
  });
  const seen = new Set(reports.flatMap(({ backends }) => Object.keys(backends)));
  assert.deepEqual(seen, new Set([...former, ...current].map(nameOf)));
});

test('no connection fails while a changed flag rolls the DaemonSet', async () => {
  const former = await cluster.pods(AGENT);
  lab.n1.sysctl(CLOSE_WAIT, 61);
  await underLoad(2, async () => {
    await helm('upgrade', 'flags.masquerade-all=true', 'tuneConntrack=false', 'grantSysAdmin=false');
    await running(AGENT, 2, former);
  });
  const { source } = await lab.c1.probe(service.spec.clusterIP, 80);
  assert.notEqual(source, lab.c1.ip[4]);
  assert.equal(lab.n1.sysctl(CLOSE_WAIT), '61');
});

test('the benchmark runs from a kubeconfig', async (t) => {
  const bench = [
    process.execPath,
    join(REPOSITORY, 'bench/cluster.js'),
    `--kubeconfig=${cluster.kubeconfig}`,
  ];
  const env = { HOME: SCRATCH, PATH: `${dirname(tool('kubectl'))}:${process.env.PATH}` };
  const { stdout } = await exec([...bench, '--label=veer', '--rounds=1', '--seconds=1'], { env });
  t.diagnostic(stdout);
  const rows = stdout
    .trim()
    .split('\n')
    .slice(2)
    .map((line) => line.split(/ *\| */).slice(1));
  assert.deepEqual(
    rows.map(([, path, speed, rate, failed]) => [path, speed > 0, rate > 0, failed]),
    ['pod address', 'cluster IP', 'node port'].map((path) => [path, true, true, '0']),
  );
});

test('no connection fails during a rollback to kube-proxy, which leaves nothing of veer', async () => {
  await label('veer');
  const manifest = kubeProxy({ server: lab.server, clusterCidr: CLUSTER_CIDR[4] });
  const patch = (how) => cluster.kubectl(['patch', 'daemonset/kube-proxy', SYSTEM, how]);
  await apply(manifest);
  await patch(`--patch-file=${deploy('migration/kube-proxy-patch.yaml')}`);
  await patch('--patch={"spec":{"template":{"spec":{"nodeSelector":null}}}}');

  await underLoad(0, async () => {
    await underLoad(2, async () => {
      await label('kube-proxy');
      await Promise.all([running(AGENT, 0), running(KUBE_PROXY, 2)]);
      await onBothNodes(({ node }) =>
        cluster.until('kube-proxy to sync', () =>
          node.metric('kubeproxy_sync_proxy_rules_duration_seconds_count', { ip_family: 'IPv4' }),
        ),
      );
      await onBothNodes(({ node }) => node.within(addOwnTable));
      await label('remove-veer');
      await cluster.until('both nodes to drain', async () => {
        const logs = await Promise.all((await cluster.pods(REMOVER)).map((pod) => logsOf(pod, 'drain')));
        return logs.filter((log) => /draining:/.test(log)).length === 2;
      });
    });
    // The held connections have now ended, which ends the drain long before its deadline.
    await running(REMOVER, 2);
  });
  assert.deepEqual(await onBothNodes(pinsOf), ['', '']);
  await onBothNodes(async ({ node }) => assert.doesNotMatch(await rulesOf(node), /inet veer/));
  await cluster.helm(['uninstall', 'veer', SYSTEM]);
});

test("no connection fails during a switch from kube-proxy, node by node, with kube-proxy's ConfigMap", async () => {
  await label('kube-proxy');
  await running(REMOVER, 0);
  await cluster.kubectl(['apply', `--filename=${deploy('veer-migration.yaml')}`]);
  const removal = readFileSync(deploy('migration/remove-kube-proxy-rules.yaml'), 'utf8');

  await underLoad(2, async () => {
    for (const [index, { name }] of [lab.n1, lab.n2].entries()) {
      await label('veer', [name]);
      await Promise.all([running(AGENT, index + 1), running(KUBE_PROXY, 1 - index)]);
    }
    await onBothNodes(async ({ node }) => {
      const agent = (await cluster.pods(AGENT)).find((pod) => pod.spec.nodeName === node.name);
      await cluster.until('a warning about the rules', async () =>
        /kube-proxy's rules/.test(await logsOf(agent)),
      );
      const input = removal.replaceAll('$NODE', node.name).replaceAll('$IMAGE', KUBE_PROXY_IMAGE);
      await cluster.kubectl(['create', '--filename=-'], { input });
      await cluster.until('the rules to go', async () => !/kube-proxy/.test(await rulesOf(node)));
    });
  });
});
