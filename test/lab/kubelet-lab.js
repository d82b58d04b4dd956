// A lab that runs real pods.
import { copyFileSync, mkdirSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { buildArchive } from '../../deploy/image/archive.js';
import { addProgram, findProgram } from '../../deploy/image/root.js';
import { startControlPlane } from './control-plane.js';
import { kubeProxyManifest } from './kubeadm.js';
import { Kubelet, SANDBOX_IMAGE } from './kubelet.js';
import { startLab } from './lab.js';
import { exec } from './process.js';
import { SCRATCH } from './sandbox.js';
import { LEAN_GO, REPOSITORY, tool } from './tools.js';
import { until } from './wait.js';

/** Holds the plugin, alone, as an operator would have it. */
const BIN = join(SCRATCH, 'bin');

const CONTROLLERS = [
  ...['daemonset', 'deployment', 'replicaset', 'endpointslice', 'garbagecollector', 'namespace'],
  ...['job', 'ttl-after-finished', 'nodelifecycle', 'serviceaccount', 'root-ca-cert-publisher'],
];

export const nameOf = (object) => object.metadata.name;
export const isReady = (pod) =>
  pod.status.conditions?.some(({ type, status }) => type === 'Ready' && status === 'True');

/** An image of this machine's programs, given as `{ name: path }`, not compressed. */
function buildToolImage(name, programs, entrypoint) {
  const stage = async (root) => {
    for (const [program, path] of Object.entries(programs))
      await addProgram(root, `/usr/bin/${program}`, path);
  };
  return buildArchive({
    stage,
    name,
    entrypoint,
    file: join(SCRATCH, `${name.replace(/\W/g, '-')}.tar`),
    level: 0,
  });
}

/** The lab with kubelets on n1 and n2, a controller manager and a scheduler. n3 is no Node. */
class KubeletLab {
  async open(options) {
    const flags = ['--kubelet-preferred-address-types=InternalIP'];
    const sandbox = buildToolImage(SANDBOX_IMAGE, { sleep: findProgram('sleep') }, ['sleep', 'infinity']);
    this.controlPlane = await startControlPlane({ families: options.families, workloads: true, flags });
    this.lab = await startLab({ ...options, controlPlane: this.controlPlane, proxy: 'none' });
    this.api = this.lab.api;
    /** An administrator's. */
    this.kubeconfig = this.controlPlane.kubeconfig({ token: this.controlPlane.tokens.admin });
    this.kubelets = [this.lab.n1, this.lab.n2].map((node) => new Kubelet(node));
    await this.api.delete(this.lab.n3.object);
    this.#startControllers();
    mkdirSync(BIN, { recursive: true });
    copyFileSync(join(REPOSITORY, 'dist/kubectl-veer.js'), join(BIN, 'kubectl-veer'));
    await Promise.all(this.kubelets.map((kubelet) => kubelet.start()));
    await Promise.all(this.kubelets.map((kubelet) => kubelet.requireConfined()));
    await this.importImage(await sandbox);
    await Promise.all(this.kubelets.map((kubelet) => kubelet.ready()));
  }

  importImage({ file }) {
    return Promise.all(this.kubelets.map((kubelet) => kubelet.importImage(file)));
  }

  async kubectl(args, options) {
    return (await exec([tool('kubectl'), ...args], { env: this.environment, ...options })).stdout;
  }

  async helm(args) {
    return (await exec([tool('helm'), ...args], { env: this.environment })).stdout;
  }

  /** For kubectl and helm, which would otherwise keep caches in the user's home. */
  get environment() {
    return {
      PATH: [BIN, dirname(tool('kubectl')), process.env.PATH].join(':'),
      HOME: SCRATCH,
      TMPDIR: SCRATCH,
      KUBECONFIG: this.kubeconfig,
      ...LEAN_GO,
    };
  }

  /** The pods of every namespace that match a label selector. */
  async pods(selector) {
    const { items } = await this.api.request(
      'GET',
      `/api/v1/pods?labelSelector=${encodeURIComponent(selector)}`,
    );
    return items;
  }

  /** `query` may give `container` and `previous`. Tests poll logs, and each start of kubectl would cost a tenth of a second. */
  logOf({ metadata }, query) {
    const path = `/api/v1/namespaces/${metadata.namespace}/pods/${metadata.name}/log`;
    return this.api.request('GET', `${path}?${new URLSearchParams(query)}`);
  }

  /** Waits until exactly `count` pods match, all Ready and none of them among the `former` ones. */
  running(selector, count, former = []) {
    const isNew = (pod) => !former.map(nameOf).includes(nameOf(pod));
    return this.until(`${count} ready pods with ${selector}`, async () => {
      const pods = await this.pods(selector);
      return pods.length === count && pods.every((pod) => isReady(pod) && isNew(pod)) && pods;
    });
  }

  /** Installs kube-proxy, whose image the nodes must have, and waits until it has written its rules on both. */
  async startKubeProxy(mode, settings) {
    await this.kubectl(['apply', '--filename=-'], {
      input: await kubeProxyManifest(this, { mode, ...settings }),
    });
    await Promise.all(this.kubelets.map((kubelet) => this.kubeProxySynced(kubelet)));
    await this.running('k8s-app=kube-proxy', 2);
  }

  /** In both modes, a Service's name is in the rules once they are complete. */
  kubeProxySynced({ node }) {
    const rules = async () => (await node.exec(['sh', '-c', 'nft list ruleset; iptables-save'])).stdout;
    return this.until(
      `kube-proxy to sync on ${node.name}`,
      async () => /default\/kubernetes/.test(await rules()),
      { interval: 250 },
    );
  }

  /** Like `until`, and shows the pods and their events on failure. */
  async until(what, check, options) {
    try {
      return await until(what, check, { timeout: 60_000, interval: 100, ...options });
    } catch (cause) {
      const pods = await this.kubectl(['get', 'pods', '--all-namespaces', '--output=wide']);
      const events = await this.kubectl(['events', '--all-namespaces', '--types=Warning']);
      throw new Error(`${cause.message}\n${pods}${events}`, { cause });
    }
  }

  async close() {
    // The API server goes with the lab, so nothing needs deleting from it.
    if (this.lab) this.lab.api = undefined;
    await this.lab?.close();
    await this.controlPlane?.close();
  }

  #startControllers() {
    const shared = [`--kubeconfig=${this.kubeconfig}`, '--leader-elect=false', '--secure-port=0'];
    const env = { ...process.env, ...LEAN_GO };
    this.lab.switch.spawn([tool('kube-scheduler'), ...shared], { env });
    this.lab.switch.spawn(
      [
        ...[tool('kube-controller-manager'), ...shared],
        ...[`--controllers=${CONTROLLERS}`, `--root-ca-file=${this.controlPlane.caFile}`],
      ],
      { env },
    );
  }
}

/** Takes `flavour` and `families`, as `startLab` does. No proxy runs. */
export async function startKubeletLab(options = {}) {
  const cluster = new KubeletLab();
  try {
    await cluster.open(options);
  } catch (error) {
    await cluster.close().catch(() => {});
    throw error;
  }
  return cluster;
}
