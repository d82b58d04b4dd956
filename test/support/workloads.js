// The kubelet lab with the images of veer and kube-proxy, a web Deployment to run on it, and traffic for that.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { IMAGE } from '../../deploy/image/stage.js';
import { buildVeerImage } from '../../deploy/image/veer.js';
import { SCRATCH } from '../lab/index.js';
import { buildKubeProxyImage } from '../lab/kubeadm.js';
import { startKubeletLab } from '../lab/kubelet-lab.js';

export const AGENT = 'app.kubernetes.io/name=veer';
export const REMOVER = 'app.kubernetes.io/name=veer-remover';
export const KUBE_PROXY = 'k8s-app=kube-proxy';
export const WEB = 'app=web';

// Speaks the protocol of the lab's backends. On SIGTERM it serves until clients stop coming, as a careful server does.
const SERVER = `
  const net = require('net');
  let quiet;
  const server = net.createServer((socket) => {
    quiet?.refresh();
    socket.on('error', () => {});
    socket.write([process.env.HOSTNAME, socket.remoteAddress, socket.remotePort, 8080].join(' ') + '\\n');
    socket.pipe(socket);
  });
  server.listen(8080, '0.0.0.0', () => net.createServer((probe) => probe.destroy()).listen(8081).unref());
  process.on('SIGTERM', () => (quiet = setTimeout(() => server.close(), 2000)));
`;

/** A command for veer's image that prints a backend's greeting. */
export const greet = (address, port) => [
  ...['node', '--eval'],
  `net.connect(${port}, '${address}').once('data', (line) => process.stdout.write(line, process.exit))`,
];

const list = (...items) => JSON.stringify({ apiVersion: 'v1', kind: 'List', items });

function workload(kind, metadata, labels, spec, pod) {
  const template = { metadata: { labels }, spec: pod };
  return {
    apiVersion: 'apps/v1',
    kind,
    metadata,
    spec: { ...spec, selector: { matchLabels: labels }, template },
  };
}

function web() {
  const labels = { app: 'web' };
  const container = {
    name: 'web',
    image: IMAGE,
    command: ['node', '--eval', SERVER],
    ports: [{ name: 'http', containerPort: 8080 }],
    readinessProbe: { tcpSocket: { port: 8081 }, periodSeconds: 1 },
  };
  const strategy = { rollingUpdate: { maxSurge: 2, maxUnavailable: 0 } };
  return list(
    workload('Deployment', { name: 'web' }, labels, { replicas: 2, strategy }, { containers: [container] }),
    {
      apiVersion: 'v1',
      kind: 'Service',
      metadata: { name: 'web' },
      spec: { type: 'NodePort', selector: labels, ports: [{ port: 80, targetPort: 8080 }] },
    },
  );
}

/** Resolves to the Service once both backends are Ready. */
export async function startWeb(cluster) {
  await cluster.kubectl(['apply', '--filename=-'], { input: web() });
  await cluster.running(WEB, 2);
  return cluster.api.get({
    apiVersion: 'v1',
    kind: 'Service',
    metadata: { name: 'web', namespace: 'default' },
  });
}

/** Takes the options of `startKubeletLab` and gzip's `level`, and promises of more images. `image` is veer's. */
export async function startClusterWithImages({ level = 0, ...options }, ...more) {
  const building = Promise.all([
    buildVeerImage(join(SCRATCH, 'veer.tar'), { level }),
    buildKubeProxyImage(),
    ...more,
  ]);
  const [cluster, images] = await Promise.all([startKubeletLab(options), building]);
  await Promise.all(images.map((each) => cluster.importImage(each)));
  return { cluster, image: images[0] };
}

/** Runs `action` while pods, a node and an outside client open connections, and each keeps `held` more busy. */
export async function underLoad({ lab }, service, held, action) {
  const { clusterIP, ports } = service.spec;
  const paths = [
    [lab.c1, clusterIP, 80],
    [lab.c2, clusterIP, 80],
    [lab.n1, clusterIP, 80],
    [lab.ext, lab.n2.ip[4], ports[0].nodePort],
  ];
  const loads = await Promise.all(
    paths.map(([host, ...to]) => host.load(...to, { held, interval: 100, timeout: 10_000 })),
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

/**
 * Runs `action`, which ends with a drain of both nodes, under load. Connections that are open at its start stay busy until
 * both nodes drain. Their end then ends the drain, long before its deadline.
 */
export async function throughDrain(cluster, service, action) {
  const isDraining = async (pod) => /draining:/.test(await cluster.logOf(pod, { container: 'drain' }));
  const bothDrain = async () =>
    (await Promise.all((await cluster.pods(REMOVER)).map(isDraining))).filter(Boolean).length === 2;
  let running;
  await underLoad(cluster, service, 0, async () => {
    await underLoad(cluster, service, 2, async () => {
      running = action();
      const failed = running.then(() => new Promise(() => {}));
      await Promise.race([
        cluster.until('both nodes to drain', bothDrain, { timeout: 200_000, interval: 300 }),
        failed,
      ]);
    });
    await running;
  });
  return running;
}
