// A node of the lab, and the proxy that runs on it.
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { askAgent } from '../../dist/control/socket.js';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import { leaseHolds } from '../../dist/dataplane/firewall-map.js';
import { viewAgent } from '../../dist/cli/state/agent-view.js';
import { CLUSTER_CIDR, inFamilies, NODE_NETWORK, podNetwork } from './addresses.js';
import { FLAVOURS } from './flavours.js';
import { Host } from './host.js';
import { pastStartRace } from './kube-proxy.js';
import * as objects from './objects.js';
import { BPFFS, CGROUP, SCRATCH } from './sandbox.js';
import { tool, VEER } from './tools.js';

const HEALTH_PORT = 10256;
const METRICS_PORT = 10249;
/** A start takes a second or more, and each question about it costs the test a millisecond of CPU. */
export const START_POLL_MS = 100;

/** Gives a command the read-only /sys of its own network namespace, as a host-network pod has. */
const WITH_OWN_SYSFS = [
  ...['unshare', '--mount', 'sh', '-c'],
  ...['mount -t sysfs sysfs /sys && mount -o remount,bind,ro /sys && exec "$@"', 'sh'],
];

/** A Kubernetes node. It runs at most one proxy at a time. */
export class Node extends Host {
  /** The Process of its proxy, running or not. */
  proxy;
  /** 'veer', 'nftables' or 'iptables': whose state is on the node. */
  proxyKind;
  #options;

  constructor(lab, number) {
    super(`n${number}`);
    this.lab = lab;
    this.number = number;
    this.ip = lab.only(NODE_NETWORK.host(10 + number));
    this.pods = podNetwork(number);
    this.uplink = FLAVOURS[lab.flavour].natAdapter ? 'eth1' : 'eth0';
    this.directory = join(SCRATCH, this.name);
    this.pinDir = join(BPFFS, this.name);
    /** The Node object as first created. */
    this.object = objects.node(this.name, {
      addresses: inFamilies(lab.families, this.ip),
      podCIDRs: inFamilies(lab.families, this.pods.cidr),
      labels: { 'topology.kubernetes.io/zone': `zone-${number}` },
    });
  }

  /** Installs the CNI's netfilter rules. Call it again after flushing them. */
  async installCniRules() {
    for (const family of this.lab.families) {
      const restore = family === 4 ? 'iptables-restore' : 'ip6tables-restore';
      await this.exec([restore, '--noflush'], { input: FLAVOURS[this.lab.flavour].rules(this, family) });
    }
  }

  /** Removes every netfilter rule, as a firewall manager does when it reloads. */
  async flushFirewall() {
    for (const restore of ['iptables-restore', 'ip6tables-restore']) {
      await this.exec([restore], { input: '*nat\nCOMMIT\n*filter\nCOMMIT\n' });
    }
    await this.exec(['nft', 'flush', 'ruleset']);
  }

  /** Waits until a running veer has analysed the nftables rules as they are now. */
  async rulesRead() {
    if (this.proxyKind !== 'veer' || !this.proxy.running) return;
    // Once the agent has answered, it has been notified of the change and has cut its lease short.
    await this.health();
    const pinned = openPinned(this.pinDir);
    try {
      await this.proxy.until(`${this.name} to read its rules`, () => leaseHolds(pinned, 100), {
        interval: 5,
      });
    } finally {
      pinned.close();
    }
  }

  /** Waits until veer has applied every change that it has received. A costly Service's writes may be throttled. */
  async backlogTaken() {
    if (this.proxyKind !== 'veer') return;
    const since = performance.now();
    await this.proxy.until(`${this.name} to take up its backlog`, async () => {
      const waited = (performance.now() - since) / 1000;
      // The first release reports no backlog, and throttles no Service.
      const { backlogSeconds = 0 } = await this.within(() => viewAgent(this.pinDir));
      return backlogSeconds <= waited;
    });
  }

  /** Waits until a running veer has hooked a new pod's veth. Until then, the pod's flows go through conntrack. */
  async hooked({ name, veth }) {
    if (this.proxyKind !== 'veer' || !this.proxy.running) return;
    await this.proxy.until(`${this.name} to hook ${name}`, async () => {
      const { devices } = await this.within(() => askAgent(this.pinDir, { command: 'status' }));
      return devices.some((device) => device.name === veth && device.tc !== 'none');
    });
  }

  /** Every nftables and iptables rule of the node, as text. */
  async firewall() {
    const listings = [['nft', 'list', 'ruleset'], ['iptables-legacy-save'], ['ip6tables-legacy-save']];
    const outputs = await Promise.all(listings.map((argv) => this.exec(argv)));
    return outputs.map(({ stdout }) => stdout.replace(/^[#*:].*\n|^COMMIT\n/gm, '')).join('');
  }

  /**
   * Starts `veer run`, stopping a running proxy first, and waits until it is healthy unless `ready` is false.
   * `flags` come last. `nodeName`, `kubeconfig`, `clusterCidr` and `cgroupRoot` replace the lab's own
   * values, or leave the flag out when false. `wrapper` is a command to run it under; `env` is added.
   * `command` is another installation of veer.
   */
  async startVeer(options = {}) {
    const { flags = [], wrapper = [], command = VEER, cgroupRoot = CGROUP } = options;
    if (flags.some((flag) => /^--xdp=(?!off)/.test(flag))) await this.lab.setXdpReady(true, [this]);
    const own = [`--pin-dir=${this.pinDir}`, ...(cgroupRoot ? [`--cgroup-root=${cgroupRoot}`] : [])];
    return this.#start('veer', [...wrapper, ...command, 'run', ...own], options);
  }

  /** Starts the real kube-proxy in `mode`. The other options are those of `startVeer`. */
  startKubeProxy(options = {}) {
    const { mode = 'nftables', wrapper = [], ready = true } = options;
    // The minimum sync period applies to both modes.
    const own = [`--proxy-mode=${mode}`, '--iptables-min-sync-period=0s'];
    const start = async () => {
      await this.#start(mode, [...wrapper, tool('kube-proxy'), ...own], options);
      if (ready) await this.proxy.logged(/"Caches are synced" controller="service config"/);
      return this.proxy;
    };
    return pastStartRace(start, () => this.proxy);
  }

  /** Starts the last proxy again, with these options changed. */
  restartProxy(changes) {
    const options = { ...this.#options, ready: true, ...changes };
    return this.proxyKind === 'veer' ? this.startVeer(options) : this.startKubeProxy(options);
  }

  /** Stops the proxy and has it remove what it put on the node. */
  async removeProxy() {
    await this.proxy?.stop();
    if (this.proxyKind === 'veer') await this.veer(['cleanup']);
    else if (this.proxyKind) await this.exec([tool('kube-proxy'), '--cleanup']);
    if (this.proxyKind === 'iptables') this.sysctl('net.ipv4.conf.all.route_localnet', 0);
    this.proxy = this.proxyKind = undefined;
  }

  /** Runs another veer command on this node, with its --pin-dir. */
  veer(args, options) {
    return this.exec([...WITH_OWN_SYSFS, ...VEER, ...args, `--pin-dir=${this.pinDir}`], options);
  }

  health(path = '/healthz') {
    return this.get('127.0.0.1', HEALTH_PORT, path);
  }

  ready(options) {
    const healthy = async () => (await this.health()).status === 200;
    return this.proxy.until(`the proxy of ${this.name} to be healthy`, healthy, {
      interval: START_POLL_MS,
      ...options,
    });
  }

  /** The proxy's metrics as text. */
  async metrics() {
    return (await this.get('127.0.0.1', METRICS_PORT, '/metrics')).body;
  }

  /** The sum of the samples of one metric that have these labels; undefined if there is none. */
  async metric(name, labels = {}) {
    const wanted = Object.entries(labels).map(([key, value]) => `${key}="${value}"`);
    const values = [...(await this.metrics()).matchAll(/^(\w+)(?:\{(.*)\})? (\S+)$/gm)]
      .filter(
        ([, found, pairs = '']) => found === name && wanted.every((pair) => `,${pairs}`.includes(`,${pair}`)),
      )
      .map(([, , , value]) => Number(value));
    return values.length > 0 ? values.reduce((sum, value) => sum + value) : undefined;
  }

  async destroy() {
    await super.destroy();
    for (const path of [this.pinDir, this.directory]) rmSync(path, { recursive: true, force: true });
  }

  async #start(kind, command, options) {
    const { flags = [], ready = true, env } = options;
    const shared = {
      // The size of the conntrack table and the OOM killer's order are machine-wide, so the lab leaves them alone.
      'conntrack-max-per-core': '0',
      'oom-score-adj': '0',
      kubeconfig: options.kubeconfig ?? this.lab.kubeconfig,
      'hostname-override': options.nodeName ?? this.name,
      'cluster-cidr': options.clusterCidr ?? inFamilies(this.lab.families, CLUSTER_CIDR).join(),
    };
    const sharedFlags = Object.entries(shared).flatMap(([name, value]) =>
      value ? [`--${name}=${value}`] : [],
    );
    await this.proxy?.stop();
    this.proxyKind = kind;
    this.#options = options;
    this.proxy = this.spawn([...WITH_OWN_SYSFS, ...command, ...sharedFlags, ...flags], {
      env: { ...process.env, ...env },
    });
    if (ready) {
      await this.ready();
      void this.proxy.reportOwnEnd();
    }
    return this.proxy;
  }
}
