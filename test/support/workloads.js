// What runs on the kubelet lab beside veer: a web Deployment, and kube-proxy as kubeadm installs it.
import { IMAGE } from '../../deploy/image/stage.js';

export const KUBE_PROXY_IMAGE = 'localhost/lab-kube-proxy:1';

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

export function web() {
  const labels = { app: 'web' };
  const container = {
    name: 'web',
    image: IMAGE,
    command: ['node', '--eval', SERVER],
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

/**
 * The DaemonSet runs nowhere until its node selector is removed. A kube-proxy that ran before the test's patch would
 * leave rules, and kube-proxy 1.34.3 refuses connections when it starts over such rules.
 */
export function kubeProxy({ server, clusterCidr }) {
  const metadata = { name: 'kube-proxy', namespace: 'kube-system' };
  const account = '/var/run/secrets/kubernetes.io/serviceaccount';
  const config = {
    apiVersion: 'kubeproxy.config.k8s.io/v1alpha1',
    kind: 'KubeProxyConfiguration',
    mode: 'nftables',
    clusterCIDR: clusterCidr,
    clientConnection: { kubeconfig: '/var/lib/kube-proxy/kubeconfig.conf' },
    nodePortAddresses: ['primary'],
    // The table's size is machine-wide.
    conntrack: { maxPerCore: 0 },
  };
  const kubeconfig = {
    apiVersion: 'v1',
    kind: 'Config',
    clusters: [{ name: 'default', cluster: { server, 'certificate-authority': `${account}/ca.crt` } }],
    users: [{ name: 'default', user: { tokenFile: `${account}/token` } }],
    contexts: [{ name: 'default', context: { cluster: 'default', user: 'default' } }],
    'current-context': 'default',
  };
  const container = {
    name: 'kube-proxy',
    image: KUBE_PROXY_IMAGE,
    command: ['kube-proxy', '--config=/var/lib/kube-proxy/config.conf', '--hostname-override=$(NODE_NAME)'],
    env: [{ name: 'NODE_NAME', valueFrom: { fieldRef: { fieldPath: 'spec.nodeName' } } }],
    securityContext: { privileged: true },
    volumeMounts: [{ name: 'kube-proxy', mountPath: '/var/lib/kube-proxy' }],
  };
  const pod = {
    hostNetwork: true,
    serviceAccountName: 'kube-proxy',
    nodeSelector: { matches: 'no-node' },
    containers: [container],
    volumes: [{ name: 'kube-proxy', configMap: { name: 'kube-proxy' } }],
  };
  const data = { 'config.conf': JSON.stringify(config), 'kubeconfig.conf': JSON.stringify(kubeconfig) };
  return list(
    { apiVersion: 'v1', kind: 'ConfigMap', metadata, data },
    { apiVersion: 'v1', kind: 'ServiceAccount', metadata },
    {
      apiVersion: 'rbac.authorization.k8s.io/v1',
      kind: 'ClusterRoleBinding',
      metadata: { name: 'kube-proxy' },
      roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: 'system:node-proxier' },
      subjects: [{ kind: 'ServiceAccount', ...metadata }],
    },
    workload('DaemonSet', metadata, { 'k8s-app': 'kube-proxy' }, {}, pod),
  );
}
