// Measures whatever proxy a cluster runs, from one pod to another, through kubectl alone.
import { randomBytes } from 'node:crypto';
import { InvalidArgumentError } from 'commander';
import { exec } from '../../test/lab/process.js';
import { until } from '../../test/lab/wait.js';
import { markdownTable, median } from '../../test/support/report.js';
import { BENCH_IMAGE } from './image.js';

const PORTS = { iperf3: 5201, connections: 5202 };
const START_TIMEOUT_MS = 180_000;

function workloads(image) {
  const pod = (name, containers, affinity) => ({
    apiVersion: 'v1',
    kind: 'Pod',
    metadata: { name, labels: { app: name } },
    spec: { containers, affinity, terminationGracePeriodSeconds: 1, automountServiceAccountToken: false },
  });
  const container = (name, ...command) => ({ name, image, command: command.map(String) });
  const apartFrom = (app) => ({
    podAntiAffinity: {
      preferredDuringSchedulingIgnoredDuringExecution: [
        {
          weight: 100,
          podAffinityTerm: { topologyKey: 'kubernetes.io/hostname', labelSelector: { matchLabels: { app } } },
        },
      ],
    },
  });
  const servers = [
    container('iperf3', 'iperf3', '--server', '--port', PORTS.iperf3),
    container('connections', 'connections', 'serve', PORTS.connections),
  ];
  const ports = Object.entries(PORTS).map(([name, port]) => ({ name, port }));
  const items = [
    pod('server', servers, apartFrom('client')),
    pod('client', [container('client', 'sleep', 'infinity')], apartFrom('server')),
    {
      apiVersion: 'v1',
      kind: 'Service',
      metadata: { name: 'server' },
      spec: { type: 'NodePort', selector: { app: 'server' }, ports },
    },
  ];
  return JSON.stringify({ apiVersion: 'v1', kind: 'List', items });
}

async function pathsTo(kubectl) {
  const [pod, service] = JSON.parse(
    await kubectl(['get', 'pod/server', 'service/server', '--output=json']),
  ).items;
  const nodePorts = Object.fromEntries(service.spec.ports.map(({ name, nodePort }) => [name, nodePort]));
  return [
    { path: 'pod address', address: pod.status.podIP, ports: PORTS },
    { path: 'cluster IP', address: service.spec.clusterIP, ports: PORTS },
    { path: 'node port', address: pod.status.hostIP, ports: nodePorts },
  ];
}

async function measurePaths(kubectl, { rounds, seconds }) {
  const inClient = async (...command) => JSON.parse(await kubectl(['exec', 'client', '--', ...command]));
  const connections = ({ address, ports }, time) => inClient('connections', address, ports.connections, time);
  const paths = (await pathsTo(kubectl)).map((path) => ({ ...path, rates: [], speeds: [], failed: 0 }));
  for (const path of paths) {
    await until(`the ${path.path} to answer`, async () => (await connections(path, 0)).failed === 0);
  }
  // The paths are interleaved, so that a busy spell on the machine does not affect one path alone.
  for (let round = 0; round < rounds; round++) {
    for (const path of paths) {
      const { end } = await inClient(
        'iperf3',
        '--json',
        '-c',
        path.address,
        '-p',
        path.ports.iperf3,
        '-t',
        seconds,
      );
      const { perSecond, failed } = await connections(path, seconds);
      path.speeds.push(end.sum_received.bits_per_second / 1e9);
      path.rates.push(perSecond);
      path.failed += failed;
    }
  }
  return paths.map(({ path, speeds, rates, failed }) => ({
    path,
    gigabits: median(speeds),
    perSecond: median(rates),
    failed,
  }));
}

/** Works in a namespace of its own, which it deletes. Gives the medians for each path. */
export async function measureCluster({ kubeconfig, image = BENCH_IMAGE, ...options }) {
  const namespace = `veer-bench-${randomBytes(3).toString('hex')}`;
  const command = ['kubectl', `--namespace=${namespace}`, `--kubeconfig=${kubeconfig}`];
  const timeout = START_TIMEOUT_MS + options.seconds * 1000;
  const kubectl = async (args, input) => (await exec([...command, ...args], { input, timeout })).stdout;
  await kubectl(['create', 'namespace', namespace]);
  try {
    await until('the default service account', () => kubectl(['get', 'serviceaccount', 'default']));
    await kubectl(['create', '--filename=-'], workloads(image));
    await kubectl(['wait', '--for=condition=Ready', 'pod', '--all', `--timeout=${START_TIMEOUT_MS}ms`]).catch(
      async (cause) => {
        throw new Error(
          `the pods did not start; can the nodes get ${image}?\n${await kubectl(['get', 'pods'])}`,
          { cause },
        );
      },
    );
    return await measurePaths(kubectl, options);
  } finally {
    await kubectl(['delete', 'namespace', namespace, '--wait=false']);
  }
}

function wholeNumber(text) {
  if (!/^[1-9]\d{0,3}$/.test(text)) throw new InvalidArgumentError('Give a whole number from 1 to 9999.');
  return Number(text);
}

export function withMeasureOptions(command) {
  return command
    .option('--rounds <n>', 'measurements of each path', wholeNumber, 5)
    .option('--seconds <n>', 'length of each measurement', wholeNumber, 3);
}

export function formatResults(rows) {
  return markdownTable(
    ['Proxy', 'Path', 'Gbit/s', 'Connections/s', 'Failed'],
    rows.map(({ proxy, path, gigabits, perSecond, failed }) => [
      proxy,
      path,
      gigabits.toFixed(2),
      perSecond.toFixed(0),
      String(failed),
    ]),
  );
}
