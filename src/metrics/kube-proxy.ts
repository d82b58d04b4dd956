// The metrics that veer shares with kube-proxy. Their names, labels and buckets are kube-proxy's, so that its
// dashboards and alerts keep working.

import { FAMILIES, type Family } from '../support/address.js';
import type { Logger } from '../support/log.js';
import { addProcessMetrics } from './process.js';
import { MetricRegistry, type MetricSpec } from './registry.js';

function steps(first: number, last: number, step: number): number[] {
  return Array.from({ length: (last - first) / step + 1 }, (_, index) => first + index * step);
}

const DURATION_BUCKETS = steps(0, 14, 1).map((power) => 0.001 * 2 ** power);
const PROGRAMMING_BUCKETS = [0, 0.25, 0.5, ...steps(1, 59, 1), ...steps(60, 115, 5), ...steps(120, 300, 30)];
const REQUEST_BUCKETS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60];

function perFamily(name: string, help: string): MetricSpec<'ip_family'> {
  return { name: `kubeproxy_${name}`, help, labelNames: ['ip_family'] };
}

function probeSpec(probe: string): MetricSpec<'code'> {
  return { name: `kubeproxy_proxy_${probe}_total`, help: `Answers to /${probe}.`, labelNames: ['code'] };
}

export interface ApiRequest {
  readonly method: string;
  readonly host: string;
  /** The HTTP status, or "<error>". */
  readonly code: string | number;
  readonly seconds: number;
}

export type ChangeKind = 'service' | 'endpoint';

/** How many changes of each kind are not applied yet. */
export interface PendingChanges extends Readonly<Record<ChangeKind, number>> {
  /** The age of the oldest pending change. */
  readonly waitedMs: number;
}

/** A registry that starts with kube-proxy's metrics and the process's. agent.ts adds veer's own. */
export class Metrics extends MetricRegistry {
  // These are plain numbers for speed: the first lists bring a change for every object in the cluster.
  readonly #changes = { service: { total: 0, pending: 0 }, endpoint: { total: 0, pending: 0 } };
  #lastQueuedMs: number | undefined;
  #lastSyncedMs: number | undefined;

  readonly #syncs = this.histogram(
    perFamily('sync_proxy_rules_duration_seconds', 'Time to apply one batch of changes.'),
    DURATION_BUCKETS,
  );
  readonly #fullSyncs = this.histogram(
    perFamily('sync_full_proxy_rules_duration_seconds', 'Time to apply a batch that covers every Service.'),
    DURATION_BUCKETS,
  );
  readonly #partialSyncs = this.histogram(
    perFamily('sync_partial_proxy_rules_duration_seconds', 'Time to apply any other batch.'),
    DURATION_BUCKETS,
  );
  readonly #programming = this.histogram(
    perFamily(
      'network_programming_duration_seconds',
      'Time from the cause of an endpoint change to its effect.',
    ),
    PROGRAMMING_BUCKETS,
  );
  readonly #noLocalEndpoints = this.gauge({
    name: 'kubeproxy_sync_proxy_rules_no_local_endpoints_total',
    help: 'Service ports with a Local policy whose endpoints are all on other nodes.',
    labelNames: ['ip_family', 'traffic_policy'],
  });
  readonly #probes = { healthz: this.counter(probeSpec('healthz')), livez: this.counter(probeSpec('livez')) };
  readonly #requests = this.counter({
    name: 'rest_client_requests_total',
    help: 'Requests to the API server.',
    labelNames: ['code', 'host', 'method'],
  });
  readonly #requestDurations = this.histogram(
    {
      name: 'rest_client_request_duration_seconds',
      help: 'Time that the API server took to answer.',
      labelNames: ['host', 'verb'],
    },
    REQUEST_BUCKETS,
  );

  constructor(log: Logger) {
    super(log);
    for (const [kind, counts] of Object.entries(this.#changes)) {
      const name = `kubeproxy_sync_proxy_rules_${kind}_changes`;
      const objects = kind === 'service' ? 'Service' : 'EndpointSlice';
      this.collect(
        'counter',
        { name: `${name}_total`, help: `${objects} changes seen.` },
        () => counts.total,
      );
      this.collect(
        'gauge',
        { name: `${name}_pending`, help: `${objects} changes not yet applied.` },
        () => counts.pending,
      );
    }
    this.#timestamp('last_queued', 'When a change last arrived.', () => this.#lastQueuedMs);
    this.#timestamp('last', 'When changes were last applied.', () => this.#lastSyncedMs);
    for (const family of FAMILIES) {
      // The usual dashboard finds its instances by this series, so it must exist before any endpoint changes.
      this.#programming.zero({ ip_family: family });
      this.setNoLocalEndpoints(family, 'internal', 0);
      this.setNoLocalEndpoints(family, 'external', 0);
    }
    addProcessMetrics(this);
  }

  changeQueued(kind: ChangeKind): void {
    this.#changes[kind].total++;
    this.#changes[kind].pending++;
    this.#lastQueuedMs = Date.now();
  }

  /** Records a finished batch. A batch serves both families, so it is counted for each. */
  synced(scope: 'full' | 'partial', seconds: number, pending?: PendingChanges): void {
    for (const ip_family of FAMILIES) {
      this.#syncs.observe({ ip_family }, seconds);
      (scope === 'full' ? this.#fullSyncs : this.#partialSyncs).observe({ ip_family }, seconds);
    }
    const { service = 0, endpoint = 0, waitedMs = 0 } = pending ?? {};
    this.#changes.service.pending = service;
    this.#changes.endpoint.pending = endpoint;
    // Alerts compare the last-queued and last-synced timestamps, so keep the latter before the oldest pending change.
    const latest = service + endpoint > 0 ? (this.#lastQueuedMs ?? Infinity) - 1 : Infinity;
    this.#lastSyncedMs = Math.min(Date.now() - Math.ceil(waitedMs), latest);
  }

  /**
   * Records that a slice with this last-change-trigger-time is in effect. Times before the agent's start are
   * ignored.
   */
  sliceProgrammed(family: Family, triggeredAtMs: number): void {
    if (!(triggeredAtMs >= performance.timeOrigin)) return;
    this.#programming.observe({ ip_family: family }, Math.max(0, Date.now() - triggeredAtMs) / 1000);
  }

  setNoLocalEndpoints(family: Family, policy: 'internal' | 'external', ports: number): void {
    this.#noLocalEndpoints.set({ ip_family: family, traffic_policy: policy }, ports);
  }

  apiRequest({ method, host, code, seconds }: ApiRequest): void {
    this.#requests.inc({ code, host, method });
    this.#requestDurations.observe({ host, verb: method }, seconds);
  }

  probeAnswered(probe: 'healthz' | 'livez', status: number): void {
    this.#probes[probe].inc({ code: status });
  }

  #timestamp(name: string, help: string, readMs: () => number | undefined): void {
    this.collect('gauge', perFamily(`sync_proxy_rules_${name}_timestamp_seconds`, help), () => {
      const ms = readMs();
      return ms === undefined ? [] : FAMILIES.map((ip_family) => [{ ip_family }, ms / 1000] as const);
    });
  }
}
