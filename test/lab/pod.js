// A pod of the lab.
import { join } from 'node:path';
import { networkConfig } from './flavours.js';
import { Host } from './host.js';
import { CNI_PLUGINS } from './tools.js';

/** A namespace that the CNI plugins wire to its node. */
export class Pod extends Host {
  /** The name of its veth on the node. */
  veth;
  #plugins;
  #result;

  constructor(name, node, { number, plugins = [] }) {
    super(name);
    this.node = node;
    this.ip = node.lab.only(node.pods.host(number));
    const main = { ...networkConfig(node), args: { cni: { ips: Object.values(this.ip) } } };
    this.#plugins = [main, ...plugins];
  }

  async create() {
    await super.create();
    for (const plugin of this.#plugins) this.#result = JSON.parse(await this.#invoke('ADD', plugin));
    this.veth = this.#result.interfaces.find(({ name }) => name.startsWith('veth')).name;
    return this;
  }

  /** Unwires and removes the pod, as a container runtime would. */
  async remove() {
    for (const plugin of this.#plugins.toReversed()) await this.#invoke('DEL', plugin);
    await this.destroy();
  }

  async #invoke(command, plugin) {
    const { stdout } = await this.node.exec([join(CNI_PLUGINS, plugin.type)], {
      input: JSON.stringify({ cniVersion: '1.0.0', name: 'lab', ...plugin, prevResult: this.#result }),
      env: {
        PATH: process.env.PATH,
        CNI_COMMAND: command,
        CNI_CONTAINERID: this.name,
        CNI_NETNS: this.netns,
        CNI_IFNAME: 'eth0',
        CNI_PATH: CNI_PLUGINS,
      },
    });
    return stdout;
  }
}
