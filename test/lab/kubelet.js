// Runs a real kubelet on a node of the lab.
import assert from 'node:assert/strict';
import { copyFileSync, mkdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { networkConfig } from './flavours.js';
import { exec } from './process.js';
import { CGROUP } from './sandbox.js';
import { CNI_PLUGINS, LEAN_GO, tool } from './tools.js';

export const SANDBOX_IMAGE = 'localhost/lab-sandbox:1';

// The lab's cgroup has no controllers, so containers get cgroups but no limits.
const containerdConfig = (directory) => `
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "${SANDBOX_IMAGE}"
  restrict_oom_score_adj = true
  disable_cgroup = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "${CNI_PLUGINS}"
    conf_dir = "${directory}/cni"
`;

const kubeletConfig = (directory) => ({
  apiVersion: 'kubelet.config.k8s.io/v1beta1',
  kind: 'KubeletConfiguration',
  authentication: { anonymous: { enabled: true }, webhook: { enabled: false } },
  authorization: { mode: 'AlwaysAllow' },
  cgroupsPerQOS: false,
  enforceNodeAllocatable: [],
  failSwapOn: false,
  localStorageCapacityIsolation: false,
  evictionHard: { 'nodefs.available': '0%' },
  oomScoreAdj: 0,
  resolvConf: '',
  volumePluginDir: `${directory}/volume-plugins`,
});

/** containerd and a kubelet on a node of the lab, in mount, UTS, PID and cgroup namespaces of their own. */
export class Kubelet {
  constructor(node) {
    this.node = node;
    this.directory = join(node.directory, 'kubelet');
    this.cgroup = join(CGROUP, node.name);
  }

  async start() {
    const { node, directory } = this;
    this.#configure();
    mkdirSync(this.cgroup);
    this.process = node.spawn(
      [
        ...['sh', '-c', 'echo $$ >"$0/cgroup.procs" && exec "$@"', this.cgroup],
        ...['unshare', '--mount', '--uts', '--pid', '--cgroup', '--fork', '--kill-child', '--mount-proc'],
        ...[fileURLToPath(new URL('kubelet.sh', import.meta.url)), node.name, directory, tool('kubelet')],
      ],
      { env: { ...process.env, ...LEAN_GO, NODE_IPS: Object.values(node.ip).join() } },
    );
    await this.process.logged(/containerd successfully booted/);
  }

  /** veer's DaemonSet attaches hooks at the node's root cgroup and tunes conntrack. Neither may reach the machine's. */
  async requireConfined() {
    const { stdout } = await this.exec(['stat', '--format=%i', '/sys/fs/cgroup']);
    assert.equal(Number(stdout), statSync(this.cgroup).ino);
    const files = ['max', 'buckets'].map((name) => `/proc/sys/net/netfilter/nf_conntrack_${name}`);
    assert.equal((await this.exec(['stat', '--format=%a', ...files])).stdout, '444\n444\n');
  }

  ready() {
    const isReady = async () => {
      const { status } = await this.node.lab.api.get(this.node.object);
      return status.conditions.some((condition) => condition.type === 'Ready' && condition.status === 'True');
    };
    return this.process.until(`the kubelet of ${this.node.name} to be ready`, isReady, { interval: 200 });
  }

  /** Runs a command as a shell on the node would. */
  exec(argv, options) {
    const { pid } = this.process;
    const init = readFileSync(`/proc/${pid}/task/${pid}/children`, 'utf8').trim();
    return exec(['nsenter', '--target', init, '--mount', '--net', '--uts', '--pid', ...argv], options);
  }

  importImage(archive) {
    return this.exec(['ctr', '--namespace=k8s.io', 'images', 'import', archive]);
  }

  /** Restarts containerd without these capabilities, such as 'bpf', as on a kind node under an old Docker. */
  async withoutCapabilities(...names) {
    this.#writeBoundingSet(names);
    const starts = () => this.process.logs.match(/containerd successfully booted/g).length;
    const before = starts();
    await this.exec(['sh', '-c', 'kill "$(cat /run/containerd.pid)"']);
    await this.process.until('containerd to start again', () => starts() > before);
  }

  /** The paths of veer's pins, one on each line. */
  async pins() {
    return (await this.exec(['find', '/sys/fs/bpf', '-path', '*/veer/*'])).stdout;
  }

  /** Names the tables of veer, of a migration and of kube-proxy in either mode, if the node has them. */
  async proxyTables() {
    const { stdout } = await this.node.exec(['sh', '-c', 'nft list tables; iptables-save']);
    const patterns = {
      veer: /inet veer/,
      'keep-nat': /inet keep-nat/,
      'kube-proxy': /kube-proxy$|KUBE-SERVICES/m,
    };
    return Object.keys(patterns).filter((name) => patterns[name].test(stdout));
  }

  mountBpffs() {
    return this.exec(['mount', '-t', 'bpf', 'bpf', '/sys/fs/bpf']);
  }

  #writeBoundingSet(lacking) {
    writeFileSync(join(this.directory, 'bounding-set'), lacking.map((name) => `-${name}`).join());
  }

  #configure() {
    const { node, directory } = this;
    const { controlPlane, server } = node.lab;
    const write = (name, text) => writeFileSync(join(directory, name), text);
    mkdirSync(join(directory, 'cni'), { recursive: true });
    write(
      'cni/lab.conflist',
      JSON.stringify({ cniVersion: '1.0.0', name: 'lab', plugins: [networkConfig(node)] }),
    );
    this.#writeBoundingSet([]);
    write('containerd.toml', containerdConfig(directory));
    write('kubelet.json', JSON.stringify(kubeletConfig(directory)));
    copyFileSync(
      controlPlane.kubeconfig({ server, token: controlPlane.tokens.admin }),
      join(directory, 'kubeconfig'),
    );
  }
}
