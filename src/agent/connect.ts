// Opens the agent's connections: to the API server, to netlink, and the health and metrics servers.

import { EventEmitter } from 'node:events';
import type { Settings } from '../config/settings.js';
import type { ProxyHealth } from '../health/proxy-health.js';
import { startServers } from '../health/servers.js';
import { ApiClient } from '../kube/client.js';
import { EventRecorder } from '../kube/events.js';
import { Metrics } from '../metrics/kube-proxy.js';
import { NodeNetwork } from '../node/network.js';
import type { Logger } from '../support/log.js';
import { packageVersion } from '../support/version.js';

interface Changes {
  apiAddresses: [];
  nodeAddresses: [];
  hooks: [];
  hookConflict: [message: string];
}

export interface Connections {
  readonly client: ApiClient;
  readonly events: EventRecorder;
  readonly network: NodeNetwork;
  readonly health: ProxyHealth;
  readonly metrics: Metrics;
  /** Changes from before a listener is added are not replayed, so read the current state after subscribing. */
  readonly changes: EventEmitter<Changes>;
}

export async function connect(settings: Settings, health: ProxyHealth, log: Logger): Promise<Connections> {
  const metrics = new Metrics(log);
  const changes = new EventEmitter<Changes>();
  const [client, network] = await Promise.all([
    ApiClient.connect({
      kubeconfig: settings.kubeconfig,
      servers: settings.apiServers,
      log,
      userAgent: `veer/${packageVersion()}`,
      onRequest: (sample) => metrics.apiRequest(sample),
      onAddresses: () => changes.emit('apiAddresses'),
    }),
    NodeNetwork.start({
      settings,
      log,
      onAddresses: () => changes.emit('nodeAddresses'),
      onHooks: () => changes.emit('hooks'),
      onConflict: (message) => changes.emit('hookConflict', message),
    }),
    startServers({ settings, health, metrics, log }),
  ]);
  return { client, events: new EventRecorder(client, settings.nodeName), network, health, metrics, changes };
}
