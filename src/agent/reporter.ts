// Reports the reconciler's work through /healthz, health-check node ports, problems and kube-proxy's metrics.

import { fullNameOf } from '../compile/ids.js';
import { HealthCheckPorts } from '../health/health-check-ports.js';
import type { Metrics } from '../metrics/kube-proxy.js';
import type { ProxyHealth } from '../health/proxy-health.js';
import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import type { ServicePlan } from '../model/plan.js';
import type { HealthCheckPort } from '../node/firewall/health-checks.js';
import { FAMILIES, type Family } from '../support/address.js';
import type { Queued } from './backlog.js';
import type { Problems } from './problems.js';
import type { Refusal } from './reconciler.js';

const POLICIES = ['internal', 'external'] as const;
type NoLocalKey = `${Family} ${(typeof POLICIES)[number]}`;

/** Returns one item for each Local policy of each port that has backends, but none on this node. */
function withoutLocalEndpoints(plan: ServicePlan | undefined): NoLocalKey[] {
  const noLocal: NoLocalKey[] = [];
  for (const { family, frontends, cluster, local } of plan?.ports ?? []) {
    if (cluster.length === 0 || local.length > 0) continue;
    if (frontends[0]?.local) noLocal.push(`${family} internal`);
    if (frontends.find(({ kind }) => kind !== 'clusterIP')?.local) noLocal.push(`${family} external`);
  }
  return noLocal;
}

export class Reporter {
  readonly healthChecks: HealthCheckPorts<ServiceRecord>;
  readonly #checked = new Map<string, ServiceRecord>();
  readonly #noLocal = new Map<string, NoLocalKey[]>();
  readonly #noLocalTotals = new Map<NoLocalKey, number>();
  readonly #triggers: { fullName: string; family: Family; at: number; arrivedAt: number }[] = [];

  constructor(
    private readonly health: ProxyHealth,
    private readonly metrics: Metrics,
    private readonly problems: Problems,
  ) {
    this.healthChecks = new HealthCheckPorts({
      health,
      onBindFailure: (service, message) =>
        problems.report(fullNameOf(service), { reason: 'FailedToStartServiceHealthcheck', message }),
    });
  }

  healthCheckPorts(): HealthCheckPort[] {
    return [...this.#checked].map(([service, { healthCheckNodePort: port, clusterIPs }]) => ({
      service,
      port,
      clusterIPs,
    }));
  }

  serviceChanged(): void {
    this.health.queued();
    this.metrics.changeQueued('service');
  }

  sliceChanged(slice?: SliceRecord, previous?: SliceRecord): void {
    this.health.queued();
    this.metrics.changeQueued('endpoint');
    if (!slice || slice.addressType === 'FQDN' || slice.triggeredAt === previous?.triggeredAt) return;
    if (slice.triggeredAt < performance.timeOrigin) return;
    this.#triggers.push({
      fullName: `${slice.namespace}/${slice.serviceName}`,
      family: slice.addressType,
      at: slice.triggeredAt,
      arrivedAt: performance.now(),
    });
  }

  applied(fullName: string, service: ServiceRecord | undefined, plan: ServicePlan | undefined): void {
    this.problems.set('write', fullName, []);
    this.problems.set('plan', fullName, plan?.problems ?? []);
    this.#setHealthCheck(fullName, service, plan);
    this.#setNoLocal(fullName, withoutLocalEndpoints(plan));
  }

  refused(
    fullName: string,
    { reason, message }: Refusal,
    service: ServiceRecord | undefined,
    plan: ServicePlan | undefined,
  ): void {
    // The Service's old backends are still served, so its load balancer must still get an answer, even after a restart.
    if (plan) this.#setHealthCheck(fullName, service, plan);
    this.problems.set('write', fullName, [
      { reason, message: `the Service keeps its last state: ${message}` },
    ]);
  }

  batchDone(scope: 'full' | 'partial', seconds: number, moreQueued: Queued | undefined): void {
    this.health.synced(moreQueued?.waitedMs);
    this.metrics.synced(scope, seconds, moreQueued);
    for (const trigger of this.#triggers.splice(0)) {
      if (moreQueued?.includes(trigger.fullName, trigger.arrivedAt)) this.#triggers.push(trigger);
      else this.metrics.sliceProgrammed(trigger.family, trigger.at);
    }
    for (const family of FAMILIES) {
      for (const policy of POLICIES) {
        this.metrics.setNoLocalEndpoints(family, policy, this.#noLocalTotals.get(`${family} ${policy}`) ?? 0);
      }
    }
  }

  #setHealthCheck(fullName: string, service: ServiceRecord | undefined, plan: ServicePlan | undefined): void {
    const before = this.#checked.get(fullName);
    if (service && plan?.healthCheck) {
      this.#checked.set(fullName, service);
      this.healthChecks.set(service, plan.healthCheck);
    } else if (before) {
      this.#checked.delete(fullName);
      this.healthChecks.remove(before);
    }
  }

  #setNoLocal(fullName: string, noLocal: NoLocalKey[]): void {
    const count = (items: NoLocalKey[], step: number) =>
      items.forEach((item) => this.#noLocalTotals.set(item, (this.#noLocalTotals.get(item) ?? 0) + step));
    count(this.#noLocal.get(fullName) ?? [], -1);
    count(noLocal, 1);
    if (noLocal.length > 0) this.#noLocal.set(fullName, noLocal);
    else this.#noLocal.delete(fullName);
  }
}
