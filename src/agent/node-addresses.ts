// Finds the Nodes' addresses at which Services have port ranges or answer pings. Only the node that has such an
// address knows which of its ports are in use, and whether it is up, so the others must leave it alone.

import type { ApiClient } from '../kube/client.js';
import type { NodeRecord, ServiceRecord } from '../kube/records.js';
import { nodes } from '../kube/resources.js';
import { Watch } from '../kube/watch.js';
import { addressesToCheck, nodeAddressesInUse } from '../model/node-addresses.js';
import type { PlanContext } from '../model/plan.js';

/** How long a start waits for the Nodes. An agent that may not list them must still serve the other Services. */
const PATIENCE_MS = 10_000;

/** The Nodes are watched only once a Service has a range, or answers pings, at an external or load-balancer IP. */
export class NodeAddresses {
  #nodes: Watch<NodeRecord> | undefined;
  #isPatient = true;

  constructor(
    private readonly client: ApiClient,
    private readonly answerPing: boolean,
    private readonly onChange: () => void,
  ) {}

  /** Call this before the Service is planned. */
  noteService(service: ServiceRecord, previous: ServiceRecord | undefined): void {
    const known = new Set(previous && addressesToCheck(previous, this.answerPing));
    if (addressesToCheck(service, this.answerPing).every((address) => known.has(address))) return;
    this.#nodes ??= this.#watchNodes();
    this.onChange();
  }

  /** Whether the first plans should wait. They would otherwise suspend the ranges that the last agent served. */
  get isAwaited(): boolean {
    return this.#isPatient && this.#nodes?.synced === false;
  }

  stalenessSeconds(): number {
    return this.#nodes?.stalenessSeconds() ?? 0;
  }

  among(services: Iterable<ServiceRecord>): PlanContext['nodeAddressesInUse'] {
    if (!this.#nodes) return [];
    return this.#nodes.synced
      ? nodeAddressesInUse(services, this.#nodes.records(), this.answerPing)
      : 'unknown';
  }

  #watchNodes(): Watch<NodeRecord> {
    const changed = () => void (this.#nodes?.synced && this.onChange());
    setTimeout(() => {
      this.#isPatient = false;
      this.onChange();
    }, PATIENCE_MS).unref();
    return new Watch(this.client, nodes(), {
      upsert(node, previous) {
        if (node.addresses.join() !== previous?.addresses.join()) changed();
      },
      remove: changed,
      synced: this.onChange,
    });
  }
}
