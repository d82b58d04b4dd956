// Sets a lab up for the parity and differential tests.
import { EVERYWHERE, podNetwork, SERVICE_CIDR, startLab } from '../../lab/index.js';
import { untrackedFlows } from '../../lab/shortcuts.js';
import { setBridgeNetfilter } from '../../lab/topology.js';
import { limiter, shared } from '../concurrency.js';
import { MODES, proxyOptions } from './modes.js';
import { SourcePorts } from './ports.js';

/** Only a failing test waits this long. */
export const PATIENCE = 20_000;

/** A lab under one proxy, with what the parity tests add to it. */
export class Cluster {
  #ports = new Map();
  /** A backend accepts one connection for each turn of the event loop, so more would only queue. */
  inTurn = limiter(24);

  /** `setting` is `{ proxy, flavour, mode }`. */
  static async start(setting, controlPlane) {
    const { proxy, flavour } = setting;
    const cluster = new Cluster();
    const lab = await startLab({ proxy: 'none', flavour, controlPlane });
    // Narrow the automatic ports first: a proxy's connection could otherwise take a port that a test is going to bind.
    for (const host of [...lab.nodes, lab.ext]) cluster.#portsOf(host);
    await lab.useProxy(proxy, proxyOptions(setting));
    Object.assign(cluster, { setting, lab, settled: shared(() => lab.settled()) });
    // Over IPv6, a TCP client notices kube-proxy's refusal only when it sends its SYN again.
    cluster.silence = proxy === 'veer' ? 300 : 1500;
    for (const host of [lab.rtr, ...lab.nodes]) host.sysctl('net.ipv6.icmp.ratemask', '\n');
    // The gateway that leads nowhere would answer some packets with an error, as its rate limit allows.
    await lab.nat.configure(lab.families.map((family) => `route add blackhole ${EVERYWHERE[family]}`));
    // Without bridge netfilter, kube-proxy never sees the reply of a backend on the client's own bridge.
    if (proxy !== 'veer' && flavour === 'bridge') lab.nodes.forEach((node) => setBridgeNetfilter(node, true));
    if (proxy !== 'veer') await cluster.#announceZones();
    const { rules } = MODES[setting.mode] ?? {};
    for (const node of rules ? lab.nodes : []) {
      await node.exec(['nft', '-f', '-'], { input: `table inet mode {\n${rules}\n}\n` });
      await node.rulesRead();
    }
    await cluster.#addRemotePod();
    return cluster;
  }

  /** A port that this host has not used lately, and from which every flow goes through the stack. */
  freshPort(host) {
    return this.#portsOf(host).take('low');
  }

  /** The same for a flow that may begin under a cached verdict. `half` is one of HALVES, or else either. */
  cacheablePort(host, half) {
    return this.#portsOf(host).take(half);
  }

  /** How many flows have begun under a cached verdict so far. */
  untrackedFlows(nodes = this.lab.nodes) {
    return this.setting.proxy === 'veer' ? nodes.reduce((sum, node) => sum + untrackedFlows(node), 0) : 0;
  }

  /** One new flow. With `slow`, no answer is expected soon, so it does not hold up other probes. */
  probe(host, address, port, { slow = false, ...options }) {
    const sourcePort = options.protocol === 'udp' ? this.cacheablePort(host) : undefined;
    const probe = () => host.probe(address, port, { timeout: PATIENCE, sourcePort, ...options });
    return slow ? probe() : this.inTurn(probe);
  }

  /** The names of the nodes that have this address. */
  async nodesWith(address) {
    this.addresses ??= Promise.all(this.lab.nodes.map((node) => addressesOf(node)));
    const addresses = await this.addresses;
    return this.lab.nodes.filter((_, index) => addresses[index].includes(address)).map(({ name }) => name);
  }

  #portsOf(host) {
    if (!this.#ports.has(host)) this.#ports.set(host, new SourcePorts(host));
    return this.#ports.get(host);
  }

  /**
   * kube-proxy 1.34 can see its Node before it has registered the handler for it. It then ignores zone hints until
   * the zone changes, so this changes each zone and puts it back.
   */
  async #announceZones() {
    for (const { object } of this.lab.nodes) {
      for (const labels of [{ 'topology.kubernetes.io/zone': 'elsewhere' }, object.metadata.labels])
        await this.lab.api.patch(object, { metadata: { labels } });
    }
  }

  /**
   * A pod's own node translates its traffic, so the pod of a fourth node without a proxy is played by ext.
   * Outside clients get a route to the cluster IPs. The CNI masquerades neither, and n2 answers both through n1.
   */
  async #addRemotePod() {
    const { lab } = this;
    const { ext, rtr, n1, n2 } = lab;
    const ip = lab.only(podNetwork(9).host(10));
    this.remotePod = { name: 'a remote pod', host: ext, ip };
    this.routedOutsider = { name: 'ext', host: ext, ip: lab.only({ 4: '203.0.113.4', 6: '2001:db8:e::4' }) };
    await lab.routeTo(n1, lab.only(SERVICE_CIDR));
    for (const family of lab.families) {
      const addresses = [ip[family], this.routedOutsider.ip[family]];
      await Promise.all([
        ext.configure(addresses.map((address) => `address add ${address} dev eth0 preferred_lft 0`)),
        rtr.configure(`route add ${ip[family]} via ${ext.ip[family]}`),
        n1.configure(`route add ${ip[family]} via ${rtr.ip[family]}`),
        n2.configure(addresses.map((address) => `route add ${address} via ${n1.ip[family]}`)),
        n1.exec([iptables(family), '-t', 'nat', '-I', 'POSTROUTING', '-s', addresses.join(), '-j', 'ACCEPT']),
      ]);
    }
  }
}

export const iptables = (family) => (family === 4 ? 'iptables' : 'ip6tables');

async function addressesOf(host) {
  const devices = JSON.parse((await host.exec(['ip', '-json', 'address'])).stdout);
  return devices.flatMap((device) => device.addr_info.map(({ local }) => local));
}
