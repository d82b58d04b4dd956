// Runs etcd and kube-apiserver for a lab.
import { randomUUID } from 'node:crypto';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { API_ADDRESS, inFamilies, SERVICE_CIDR } from './addresses.js';
import { Api } from './api.js';
import { exec, Process } from './process.js';
import { SCRATCH } from './sandbox.js';
import { LEAN_GO, tool } from './tools.js';

const PROXY_USER = 'system:kube-proxy';
const UNUSED_GROUPS = [
  'autoscaling/v1',
  'autoscaling/v2',
  'batch/v1',
  'certificates.k8s.io/v1',
  'resource.k8s.io/v1',
  'storage.k8s.io/v1',
  'node.k8s.io/v1',
  'policy/v1',
  'apps/v1',
];
const LEAN_FLAGS = [
  `--runtime-config=${UNUSED_GROUPS.map((group) => `${group}=false`)}`,
  '--disable-admission-plugins=' +
    'ServiceAccount,DefaultStorageClass,RuntimeClass,PersistentVolumeClaimResize,NamespaceLifecycle,' +
    'ResourceQuota,LimitRanger,TaintNodesByCondition',
];

const GO_ENVIRONMENT = { ...process.env, ...LEAN_GO };

let started = 0;

/** etcd and kube-apiserver, with RBAC on. The API server listens on every address of the sandbox. */
class ControlPlane {
  /** `proxy` and `rotated` both have the role system:node-proxier and nothing else. */
  tokens = { admin: randomUUID(), proxy: randomUUID(), rotated: randomUUID() };
  directory = mkdtempSync(join(SCRATCH, 'control-plane-'));
  caFile = join(this.directory, 'server.crt');
  port = 6443 + started;
  server = `https://127.0.0.1:${this.port}`;
  #etcdPort = 2379 + 2 * started++;
  #keyFile = join(this.directory, 'server.key');
  #tokenFile = join(this.directory, 'tokens.csv');
  #flags;
  #etcd;

  constructor({ families = [4, 6], workloads = false, flags = [] }) {
    this.families = families;
    this.#flags = [...(workloads ? [] : LEAN_FLAGS), ...flags];
  }

  async open() {
    this.#startEtcd();
    await this.#writeCredentials();
    this.api = new Api({ server: this.server, ca: readFileSync(this.caFile), token: this.tokens.admin });
    await this.start();
  }

  /** Writes a kubeconfig and returns its path. By default it is a proxy's, for loopback. */
  kubeconfig({ server = this.server, token = this.tokens.proxy, user = { token } } = {}) {
    const path = join(this.directory, `${randomUUID()}.kubeconfig`);
    const config = {
      apiVersion: 'v1',
      kind: 'Config',
      clusters: [{ name: 'lab', cluster: { server, 'certificate-authority': this.caFile } }],
      users: [{ name: 'lab', user }],
      contexts: [{ name: 'lab', context: { cluster: 'lab', user: 'lab' } }],
      'current-context': 'lab',
    };
    writeFileSync(path, JSON.stringify(config));
    return path;
  }

  /** The server's key and certificate, for a relay that stands in front of it. */
  get tls() {
    return { key: readFileSync(this.#keyFile), cert: readFileSync(this.caFile) };
  }

  /** Starts the API server, also after `stop`, and waits until it is ready. */
  async start() {
    this.process = new Process(
      [
        tool('kube-apiserver'),
        `--etcd-servers=http://127.0.0.1:${this.#etcdPort}`,
        `--secure-port=${this.port}`,
        `--advertise-address=${API_ADDRESS[this.families[0]]}`,
        `--service-cluster-ip-range=${inFamilies(this.families, SERVICE_CIDR)}`,
        `--tls-cert-file=${this.caFile}`,
        `--tls-private-key-file=${this.#keyFile}`,
        `--token-auth-file=${this.#tokenFile}`,
        `--service-account-key-file=${this.caFile}`,
        `--service-account-signing-key-file=${this.#keyFile}`,
        '--service-account-issuer=https://kubernetes.default.svc',
        '--authorization-mode=RBAC',
        '--enable-priority-and-fairness=false',
        '--allow-privileged',
        '--profiling=false',
        ...this.#flags,
      ],
      { env: GO_ENVIRONMENT },
    );
    const ready = () => this.api.request('GET', '/readyz');
    await this.process.until('the API server to be ready', ready, { timeout: 90_000, interval: 100 });
  }

  /** Kills the API server. etcd keeps the objects. */
  async stop() {
    await this.process?.kill();
    this.api?.disconnect();
  }

  async close() {
    await Promise.all([this.stop(), this.#etcd.kill()]);
    rmSync(this.directory, { recursive: true, force: true });
  }

  #startEtcd() {
    const [clients, peers] = [0, 1].map((offset) => `http://127.0.0.1:${this.#etcdPort + offset}`);
    this.#etcd = new Process(
      [
        tool('etcd'),
        `--data-dir=${join(this.directory, 'etcd')}`,
        `--listen-client-urls=${clients}`,
        `--advertise-client-urls=${clients}`,
        `--listen-peer-urls=${peers}`,
      ],
      { env: GO_ENVIRONMENT },
    );
  }

  async #writeCredentials() {
    const { admin, proxy, rotated } = this.tokens;
    // The API server itself binds the user system:kube-proxy to system:node-proxier.
    const users = [
      `${admin},admin,1,system:masters`,
      `${proxy},${PROXY_USER},2`,
      `${rotated},${PROXY_USER},2`,
    ];
    writeFileSync(this.#tokenFile, users.join('\n'));
    const addresses = ['127.0.0.1', '::1', '10.96.0.1', 'fd00:96::1', ...Object.values(API_ADDRESS)];
    const names = ['DNS:localhost', 'DNS:kubernetes.default.svc', ...addresses.map((ip) => `IP:${ip}`)];
    await exec([
      ...['openssl', 'req', '-x509', '-nodes', '-newkey', 'ec', '-pkeyopt', 'ec_paramgen_curve:P-256'],
      ...['-subj', '/CN=lab', '-addext', `subjectAltName=${names}`],
      ...['-keyout', this.#keyFile, '-out', this.caFile],
    ]);
  }
}

/**
 * Options: `families` of the Service CIDRs, the primary first; `workloads` to keep the API groups and
 * admission plugins that pods need; extra `flags` for kube-apiserver.
 */
export async function startControlPlane(options = {}) {
  const controlPlane = new ControlPlane(options);
  try {
    await controlPlane.open();
  } catch (error) {
    await controlPlane.close();
    throw error;
  }
  return controlPlane;
}
