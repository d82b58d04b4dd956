// Waits for the proxies by changing a Service of the lab's own.
import { Service } from './service.js';

const BACKEND_PORT = 7999;
const FIRST_PORT = 10_000;

/**
 * Finds out when proxies have caught up. Each watch is ordered, so a proxy that serves a change made last,
 * to both a Service and its slices, has seen every earlier one.
 */
export class Marker {
  #lab;
  #service;
  #generation = 0;
  #current = Promise.resolve();

  constructor(lab) {
    this.#lab = lab;
  }

  async create() {
    const { switch: backend } = this.#lab;
    await backend.serve(BACKEND_PORT, { protocols: ['tcp'] });
    this.#service = await Service.create(this.#lab, 'lab-marker', {
      ports: this.#ports(),
      endpoints: [backend],
    });
  }

  settled(nodes, timeout) {
    const turn = this.#current.then(async () => {
      // A proxy may serve the marker in the middle of a sync. The second change follows the end of that sync.
      await this.#advance(nodes, timeout);
      await Promise.all(nodes.map((node) => node.backlogTaken()));
      await this.#advance(nodes, timeout);
    });
    this.#current = turn.catch(() => {});
    return turn;
  }

  #ports() {
    const port = FIRST_PORT + (this.#generation % 50_000);
    return [{ name: `tcp-${port}`, port, targetPort: BACKEND_PORT }];
  }

  async #advance(nodes, timeout) {
    this.#generation++;
    const ports = this.#ports();
    await Promise.all([
      this.#service.patch({ spec: { ports } }),
      this.#service.setEndpoints([this.#lab.switch], ports),
    ]);
    const served = (node, address) => async () => {
      const result = await node.probe(address, ports[0].port, { timeout: 50, reset: true });
      if (!result.backend) throw new Error(`${address} port ${ports[0].port}: ${result}`);
      return true;
    };
    const waits = nodes.flatMap((node) =>
      Object.values(this.#service.clusterIP).map((address) =>
        node.proxy.until(`${node.name} to serve the marker Service`, served(node, address), {
          timeout,
          // An idle proxy takes a few milliseconds, and a busy one should not compete with constant probes.
          firstInterval: 4,
          interval: 15,
        }),
      ),
    );
    await Promise.all(waits);
  }
}
