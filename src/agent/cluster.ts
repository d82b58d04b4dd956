// The agent's watches on the API server: Services, EndpointSlices, ServiceCIDRs and this machine's Node.

import type { Settings } from '../config/settings.js';
import type { ApiClient } from '../kube/client.js';
import type { EventRecorder } from '../kube/events.js';
import { NodeFollower, type Identity } from '../kube/identity.js';
import { listOnce } from '../kube/list.js';
import type { NodeRecord, ServiceCidrRecord, ServiceRecord, SliceRecord } from '../kube/records.js';
import { endpointSlices, nodes, serviceCidrs, services } from '../kube/resources.js';
import type { RecordHandler } from '../kube/store.js';
import { Watch } from '../kube/watch.js';
import { balancingIn } from '../model/balancing.js';
import type { PlanContext } from '../model/plan.js';
import { canonicalAddress, formatCidr, parseCidr } from '../support/address.js';
import { compareText } from '../model/claims.js';
import { NodeAddresses } from './node-addresses.js';

/** Shorter than the control socket's timeout. */
const LIST_TIMEOUT_MS = 8000;

export interface ClusterOptions {
  readonly settings: Settings;
  readonly client: ApiClient;
  readonly events: EventRecorder;
  readonly machineAddresses: () => Iterable<string>;
  readonly services: RecordHandler<ServiceRecord>;
  readonly slices: RecordHandler<SliceRecord>;
  readonly onIdentity: (identity: Identity) => void;
  /** `context()` may have changed. */
  readonly onContext: () => void;
}

export class Cluster {
  readonly follower: NodeFollower;
  readonly services: Watch<ServiceRecord>;
  readonly slices: Watch<SliceRecord>;
  readonly #serviceCidrs: Watch<ServiceCidrRecord>;
  readonly #nodeAddresses: NodeAddresses;
  #hadContext = false;

  constructor(private readonly options: ClusterOptions) {
    const { settings, client, events, machineAddresses, onContext: synced } = options;
    const proxyName = settings.serviceProxyName;
    this.follower = new NodeFollower({
      client,
      events,
      name: settings.nodeName,
      machineAddresses,
      onChange(identity) {
        options.onIdentity(identity);
        synced();
      },
    });
    this.#serviceCidrs = new Watch(client, serviceCidrs(), { upsert: synced, remove: synced, synced });
    this.#nodeAddresses = new NodeAddresses(client, settings.answerPing, synced);
    this.services = new Watch(client, services(proxyName), {
      ...options.services,
      upsert: (service, previous) => {
        options.services.upsert(service, previous);
        this.#nodeAddresses.noteService(service, previous);
      },
      synced,
    });
    this.slices = new Watch(client, endpointSlices(proxyName), { ...options.slices, synced });
  }

  get node(): NodeRecord | undefined {
    return this.follower.identity?.node;
  }

  /** Undefined until every watch has synced and the Node is known. */
  context(): PlanContext | undefined {
    const { node } = this;
    if (!node || !this.#watches.every((watch) => watch.synced)) return undefined;
    if (!this.#hadContext && this.#nodeAddresses.isAwaited) return undefined;
    this.#hadContext = true;
    const { settings, client } = this.options;
    const addresses = [settings.nodeIpOverride ?? [], node.addresses].flat();
    return {
      nodeName: node.name,
      zone: node.zone,
      nodeAddresses: addresses.flatMap((text) => canonicalAddress(text) ?? []),
      nodeHints: settings.nodeHints,
      proxyName: settings.serviceProxyName,
      apiServers: client.addresses,
      nodeAddressesInUse: this.#nodeAddresses.among(this.services.records()),
      serviceCidrs: [...this.#serviceCidrs.records()]
        .flatMap(({ cidrs }) => cidrs.flatMap((text) => parseCidr(text) ?? []))
        .sort((a, b) => compareText(formatCidr(a), formatCidr(b))),
      answerPing: settings.answerPing,
      allowedExternalIPs: settings.allowedExternalIps,
      balancing: balancingIn(settings),
      forwarding: settings.forwarding,
    };
  }

  /** Lists all Nodes from the API server, since the agent may watch only its own. */
  listNodes(): Promise<NodeRecord[]> {
    return listOnce(this.options.client, nodes(), LIST_TIMEOUT_MS);
  }

  /** For each resource, the time since its watch was last known to be current. */
  stalenessSeconds(): Record<string, number> {
    const watches = this.#watches.map((watch) => [watch.resource.name, watch.stalenessSeconds()] as const);
    const ofNodes = Math.max(this.follower.stalenessSeconds(), this.#nodeAddresses.stalenessSeconds());
    return { ...Object.fromEntries(watches), nodes: ofNodes };
  }

  skippedObjects(): number {
    return this.#watches.reduce((sum, watch) => sum + watch.skipped, 0);
  }

  get #watches() {
    return [this.services, this.slices, this.#serviceCidrs];
  }
}
