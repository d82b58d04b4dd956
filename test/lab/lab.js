// Builds a cluster out of network namespaces, and takes it down again.
import { renameSync } from 'node:fs';
import { join } from 'node:path';
import * as addressing from './addresses.js';
import { startControlPlane } from './control-plane.js';
import { FLAVOURS } from './flavours.js';
import { Host } from './host.js';
import { Marker } from './marker.js';
import { Node } from './node.js';
import { Pod } from './pod.js';
import { SCRATCH } from './sandbox.js';
import { Service } from './service.js';
import { unwire, wire } from './topology.js';

/** Every pod, every node and ext answer here, on TCP and UDP. */
export const BACKEND_PORT = 8080;

const FIRST_PODS = { n1: ['c1', 'a1', 'a2'], n2: ['c2', 'b1', 'b2'] };

/** Like Promise.all, but a failure waits for the rest, so that nothing is still being built during clean-up. */
async function finishAll(promises) {
  await Promise.allSettled(promises);
  return Promise.all(promises);
}

class Lab {
  #hosts = [];
  #hostNumbers = new Map();
  #marker = new Marker(this);
  #ownsControlPlane = false;
  #offload = true;

  constructor({ flavour = 'ptp', nodeCount = 3, controlPlane, families = controlPlane?.families ?? [4, 6] }) {
    if (!FLAVOURS[flavour]) throw new Error(`no flavour "${flavour}"; use one of ${Object.keys(FLAVOURS)}`);
    this.flavour = flavour;
    this.families = families;
    this.controlPlane = controlPlane;
    this.nodes = Array.from({ length: nodeCount }, (_, index) => this.#register(new Node(this, index + 1)));
    for (const name of ['switch', 'rtr', 'ext', 'nat']) this.#register(new Host(name));
    this.switch.ip = this.only(addressing.API_ADDRESS);
    this.rtr.ip = this.only(addressing.NODE_NETWORK.host(1));
    this.ext.ip = this.only(addressing.OUTSIDE_NETWORK.host(2));
    this.ext.otherIp = this.only(addressing.OUTSIDE_NETWORK.host(3));
  }

  async open({ proxy = 'veer', offload = true, proxyOptions, flags }) {
    await finishAll([this.#buildNetwork(), this.#openControlPlane()]);
    if (!offload) await this.setOffload(false);
    await this.#marker.create();
    await this.useProxy(proxy, { flags, ...proxyOptions });
  }

  /** A by-family entry, less the families that this lab lacks. */
  only(entry) {
    return Object.fromEntries(this.families.map((family) => [family, entry[family]]));
  }

  /** Host numbers of a range go round from 10 to 249. */
  nextHostNumber(range) {
    const taken = this.#hostNumbers.get(range) ?? 0;
    this.#hostNumbers.set(range, taken + 1);
    return 10 + (taken % 240);
  }

  /**
   * Runs 'veer', kube-proxy as 'nftables' or 'iptables', or 'none' on the `nodes`, by default all.
   * A proxy of another kind is cleaned up first; one of the same kind is only restarted.
   */
  async useProxy(kind, { nodes = this.nodes, ...options } = {}) {
    await finishAll(
      nodes.map(async (node) => {
        if (node.proxyKind !== kind) await node.removeProxy();
        if (kind === 'veer') await node.startVeer(options);
        else if (kind !== 'none') await node.startKubeProxy({ ...options, mode: kind });
      }),
    );
    if (kind !== 'none' && options.ready !== false) await this.settled({ nodes });
  }

  service(name, options) {
    return Service.create(this, name, options);
  }

  /** Waits until the proxies have applied every write to Services and EndpointSlices so far. */
  settled({ nodes = this.nodes.filter((node) => node.proxy?.running), timeout = 30_000 } = {}) {
    return this.#marker.settled(nodes, timeout);
  }

  /** Options: chained CNI `plugins`; `number`, the last part of its addresses; `serve: false` for no backend. */
  async addPod(name, node, { serve = true, number = this.nextHostNumber(node), plugins } = {}) {
    const pod = await this.#register(new Pod(name, node, { number, plugins })).create();
    if (!this.#offload) await Promise.all([pod.setOffload(false), node.setOffload(false)]);
    if (serve) await pod.serve(BACKEND_PORT);
    return pod;
  }

  /** A bare namespace, for a test to wire. */
  addHost(name) {
    return this.#register(new Host(name)).create();
  }

  /** Has rtr send these addresses, each a string or `{ 4, 6 }`, to a node. Both ranges start out at n1. */
  routeTo(node, ...addresses) {
    const each = addresses.flatMap((entry) => (typeof entry === 'string' ? entry : Object.values(entry)));
    return this.rtr.configure(
      each.map((to) => `route replace ${to} via ${node.ip[addressing.familyOf(to.split('/')[0])]}`),
    );
  }

  /** With offload on, a veth never checks a checksum. */
  async setOffload(on) {
    this.#offload = on;
    await Promise.all(this.#hosts.filter((host) => !host.closed).map((host) => host.setOffload(on)));
  }

  /**
   * Makes the switch ports of the nodes behave like a wire. A veth takes XDP frames only with GRO on,
   * and a frame cannot carry an unfinished checksum, so the port completes it first.
   */
  async setXdpReady(on, nodes = this.nodes) {
    const features = ['gro', on ? 'on' : 'off', 'tx', on || !this.#offload ? 'off' : 'on'];
    await Promise.all(nodes.map((node) => this.switch.exec(['ethtool', '-K', node.name, ...features])));
  }

  async close() {
    if (this.switch.closed) return;
    await unwire(this);
    await Promise.all(this.#hosts.map((host) => host.destroy()));
    if (this.#ownsControlPlane) await this.controlPlane.close();
    else if (this.api) await this.#deleteObjects();
  }

  #register(host) {
    this.#hosts.push(host);
    this[host.name] = host;
    return host;
  }

  async #buildNetwork() {
    await finishAll(this.#hosts.map((host) => host.create({ existing: host === this.switch })));
    await wire(this);
    await finishAll([
      ...[this.ext, ...this.nodes].map((host) => host.serve(BACKEND_PORT)),
      ...Object.entries(FIRST_PODS).map(async ([node, names]) => {
        for (const name of names) await this.addPod(name, this[node]);
      }),
    ]);
  }

  async #openControlPlane() {
    if (!this.controlPlane) {
      this.controlPlane = await startControlPlane({ families: this.families });
      this.#ownsControlPlane = true;
    }
    this.api = this.controlPlane.api;
    /** The API server's URL as the nodes reach it. */
    this.server = `https://${addressing.bracketed(this.switch.ip[this.families[0]])}:${this.controlPlane.port}`;
    this.kubeconfig = this.controlPlane.kubeconfig({ server: this.server });
    // For scripts/lab-enter.
    const admin = this.controlPlane.kubeconfig({
      server: this.server,
      token: this.controlPlane.tokens.admin,
    });
    renameSync(admin, join(SCRATCH, 'admin.kubeconfig'));
    await Promise.all(this.nodes.map((node) => this.api.create(node.object)));
  }

  /** Leaves a shared control plane as the next lab expects it. */
  async #deleteObjects() {
    const kinds = [
      ['v1', 'Service'],
      ['discovery.k8s.io/v1', 'EndpointSlice'],
      ['v1', 'Node'],
      ['v1', 'Event'],
    ];
    for (const kind of kinds) {
      const objects = (await this.api.list(...kind)).filter(({ metadata }) => metadata.name !== 'kubernetes');
      await Promise.all(objects.map((object) => this.api.delete(object)));
    }
  }
}

/** Starts a three-node cluster. A process has one at a time. CONTRIBUTING.md lists the options. */
export async function startLab(options = {}) {
  const lab = new Lab(options);
  try {
    await lab.open(options);
  } catch (error) {
    // The first failure is the one to report, and the sandbox takes whatever is left.
    await lab.close().catch(() => {});
    throw error;
  }
  return lab;
}
