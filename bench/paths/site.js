// A site is one contender's nodes, proxies and pods. All sites exist side by side in one lab, so that a round
// can measure every contender within a second.
import { setTimeout as sleep } from 'node:timers/promises';
import { tunnelTo } from '../../test/support/agent/tunnel.js';
import { ANALYSIS_TIME } from '../../test/support/firewall/inspect.js';
import { reusePorts } from './client.js';
import { CONTENDERS } from './contenders.js';

export class Site {
  #lab;
  #tools;

  /** `nodes` is the entry node, and a second one if some backend is far. */
  constructor(name, nodes, tools) {
    Object.assign(this, CONTENDERS[name], { name, nodes, entry: nodes[0] });
    this.#lab = this.entry.lab;
    this.#tools = tools;
  }

  /** `servers.near` and `servers.far` list the servers of the two backends. `command` runs another build of veer. */
  async start(servers, command) {
    const { proxy, flags, entry } = this;
    reusePorts(entry);
    this.client = await this.addPod('client');
    for (const [target, node] of [
      ['near', entry],
      ['far', this.nodes[1]],
    ]) {
      if (servers[target].length === 0) continue;
      this[target] = await this.addBackends(target, servers[target], { node, type: 'NodePort' });
      if (proxy === 'none') await this.#lab.routeTo(entry, this[target].pod.ip);
    }
    // Only the entry node gets socket hooks, because every node's socket hooks run for every connect in the lab.
    await this.#lab.useProxy(proxy, { nodes: [entry], flags, command });
    await this.#lab.useProxy(proxy, {
      nodes: this.nodes.slice(1),
      flags: flags?.filter((flag) => !/xdp|max-flows/.test(flag)),
      cgroupRoot: false,
      command,
    });
  }

  async addPod(name, { node = this.entry, serve = false } = {}) {
    const pod = await this.#lab.addPod(`${this.name}-${name}`, node, { serve });
    reusePorts(pod);
    await node.hooked(pod);
    return pod;
  }

  /** A Service of `count` pods that run the servers. A server without `start` is the lab's own backend. */
  async addBackends(name, servers, { node, count = 1, core, type } = {}) {
    const serve = servers.some(({ start }) => !start);
    const addBackend = async (_, index) => {
      const pod = await this.addPod(`${name}${index || ''}`, { node, serve });
      for (const { port, start } of servers) {
        const listens = async () => (await pod.exec(['ss', '-Hltun'])).stdout.includes(`:${port} `);
        await start?.({ tools: this.#tools, pod, port, core }).until(
          `${pod.name} to listen on ${port}`,
          listens,
        );
      }
      return pod;
    };
    const pods = await Promise.all(Array.from({ length: count }, addBackend));
    const ports = servers.map(({ port, protocol = 'TCP' }) => ({ port, targetPort: port, protocol }));
    const service = await this.#lab.service(`${this.name}-${name}`, { type, ports, endpoints: pods });
    return { pod: pods[0], pods, service };
  }

  /** Waits until the proxies have applied the current Services and rules. */
  async settled() {
    if (this.proxy === 'none') return;
    await this.#lab.settled({ nodes: this.nodes });
    if (this.tunnels) await tunnelTo(...this.nodes);
    // rulesRead decodes the maps with this checkout's layout, which another build may not share.
    await (this.name === 'other' ? sleep(ANALYSIS_TIME.legacy) : this.entry.rulesRead());
  }
}
