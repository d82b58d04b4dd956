// Builds Service and EndpointSlice records, and runs the real reconciler on them over maps in memory.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Reconciler } from '../../../dist/agent/reconciler.js';
import { ServiceTables } from '../../../dist/dataplane/service-tables.js';
import { MemoryTables } from './memory-map.js';

export const CONTEXT = {
  nodeName: 'here',
  zone: '',
  nodeAddresses: ['192.168.0.1'],
  nodeHints: true,
  proxyName: undefined,
  apiServers: [],
  serviceCidrs: [],
  allowedExternalIPs: undefined,
};

export const NO_BUDGET = {
  lacksRecords: () => false,
  canCompile: () => true,
  changeFitCheck: () => () => true,
  adopting() {},
  changed() {},
};

/** Writes cost nothing by this clock, so no Service is throttled. */
export const STOPPED_CLOCK = { now: () => 0, cpuTime: () => 0 };

export function serviceRecord(name, fields) {
  return {
    ...{ namespace: 'default', name, uid: name, createdAt: 1, type: 'ClusterIP', annotations: {} },
    ...{ externalIPs: [], ingress: [], sourceRanges: [], externalLocal: false, internalLocal: false },
    ...{ healthCheckNodePort: 0, affinitySeconds: 0, proxyName: undefined, labelledHeadless: false },
    ports: [{ name: 'web', protocol: 'TCP', port: 80, nodePort: 0 }],
    ...fields,
  };
}

export function sliceRecord(serviceName, endpoints, fields) {
  const defaults = {
    ready: true,
    serving: true,
    terminating: false,
    nodeName: '',
    forZones: [],
    forNodes: [],
  };
  return {
    ...{ namespace: 'default', name: serviceName, serviceName, addressType: 'IPv4', triggeredAt: 0 },
    ports: [{ name: 'web', protocol: 'TCP', port: 8080 }],
    endpoints: endpoints.map((each) => ({ ...defaults, ...(each.address ? each : { address: each }) })),
    annotations: {},
    ...fields,
  };
}

/** The API server's objects, and a reconciler that follows them into maps held in memory. */
export class Harness {
  services = new Map();
  slices = new Map();
  context = CONTEXT;
  /** The reason of each Service that is refused now. */
  refusals;
  /** The Services that were closed to outside clients, in order. */
  closed = [];
  #agent;

  constructor(sizes) {
    this.restart(new MemoryTables(sizes));
  }

  /** Starts a new agent on these maps. The old agent's later reports are ignored. */
  restart(memory = this.memory.copy()) {
    const refusals = new Map();
    const agent = { busy: true };
    agent.reconciler = new Reconciler(
      {
        applied: (name) => refusals.delete(name),
        refused: (name, { reason }) => refusals.set(name, reason),
        closed: (name) => this.closed.push(name),
        batchDone: ({ moreQueued }) => (agent.busy = moreQueued),
        failed: (error) => (agent.error = error),
      },
      NO_BUDGET,
      STOPPED_CLOCK,
    );
    for (const service of this.services.values()) agent.reconciler.upsertService(service);
    for (const slice of this.slices.values()) agent.reconciler.upsertSlice(slice, undefined);
    agent.reconciler.setContext(this.context);
    Object.assign(this, { memory, refusals, tables: new ServiceTables((name) => memory.maps[name]) });
    this.#agent = agent;
    agent.reconciler.start(this.tables);
  }

  put(...records) {
    for (const record of records) {
      const isSlice = 'endpoints' in record;
      if (isSlice) this.#agent.reconciler.upsertSlice(record, this.slices.get(record.name));
      else this.#agent.reconciler.upsertService(record);
      (isSlice ? this.slices : this.services).set(record.name, record);
    }
  }

  removeService(name) {
    if (this.services.has(name)) this.#agent.reconciler.removeService(this.services.get(name));
    this.services.delete(name);
  }

  removeSlice(name) {
    if (this.slices.has(name)) this.#agent.reconciler.removeSlice(this.slices.get(name));
    this.slices.delete(name);
  }

  setContext(changes) {
    this.context = { ...this.context, ...changes };
    this.#agent.reconciler.setContext(this.context);
  }

  /** Waits until nothing is queued, and resolves to the number of entries written meanwhile. */
  async settled() {
    const { writes } = this.memory;
    // Changing a Service that does not exist makes a batch that writes nothing.
    this.#agent.busy = true;
    this.#agent.reconciler.removeService({ namespace: 'none', name: 'none' });
    while (this.#agent.busy && !this.#agent.error) await nextTurn();
    if (this.#agent.error) throw this.#agent.error;
    return this.memory.writes - writes;
  }
}
