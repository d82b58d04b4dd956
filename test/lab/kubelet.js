// Runs a real kubelet on a node of the lab.
import { copyFileSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { networkConfig } from './flavours.js';
import { exec } from './process.js';
import { CGROUP } from './sandbox.js';
import { CNI_PLUGINS, tool } from './tools.js';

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
      { env: { ...process.env, NODE_IPS: Object.values(node.ip).join() } },
    );
    await this.process.logged(/containerd successfully booted/);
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

  mountBpffs() {
    return this.exec(['mount', '-t', 'bpf', 'bpf', '/sys/fs/bpf']);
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
    write('containerd.toml', containerdConfig(directory));
    write('kubelet.json', JSON.stringify(kubeletConfig(directory)));
    copyFileSync(
      controlPlane.kubeconfig({ server, token: controlPlane.tokens.admin }),
      join(directory, 'kubeconfig'),
    );
  }
}
