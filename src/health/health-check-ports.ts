// The healthCheckNodePort listeners, by which a load balancer finds the nodes that have a Service's endpoints.

import { fullNameOf } from '../compile/ids.js';
import type { HealthCheck } from '../model/plan.js';
import { formatHostPort } from '../support/address.js';
import { Listener, type Reply } from './listener.js';

export interface ServiceName {
  readonly namespace: string;
  readonly name: string;
}

export interface HealthCheckOptions<Service> {
  readonly health: { readonly healthy: boolean };
  /** Used for the Event FailedToStartServiceHealthcheck. The bind is retried, but the same failure is reported once. */
  readonly onBindFailure: (service: Service, message: string) => void;
  readonly retryMs?: number;
}

interface Registration<Service> {
  readonly service: Service;
  readonly localEndpoints: number;
}

interface Port<Service> {
  /**
   * A port can pass to a new Service before the old Service's deletion is seen. The last Service to register
   * answers.
   */
  readonly registrations: Map<string, Registration<Service>>;
  readonly listeners: Map<string | undefined, Listener>;
}

function ownerOf<Service>(port: Port<Service>): Registration<Service> {
  return [...port.registrations.values()].at(-1)!;
}

export class HealthCheckPorts<Service extends ServiceName = ServiceName> {
  readonly #options: HealthCheckOptions<Service>;
  readonly #ports = new Map<number, Port<Service>>();
  readonly #portOfService = new Map<string, number>();
  #hosts: ReadonlySet<string | undefined> = new Set([undefined]);

  constructor(options: HealthCheckOptions<Service>) {
    this.#options = options;
  }

  /** Opens, updates or, given undefined, closes the Service's port. */
  set(service: Service, check: HealthCheck | undefined): void {
    const key = fullNameOf(service);
    if (this.#portOfService.get(key) !== check?.port) this.remove(service);
    if (check === undefined) return;
    const port = this.#ports.get(check.port) ?? { registrations: new Map(), listeners: new Map() };
    port.registrations.set(key, { service, localEndpoints: check.localEndpoints });
    this.#ports.set(check.port, port);
    this.#portOfService.set(key, check.port);
    this.#listen(check.port, port);
  }

  remove(service: ServiceName): void {
    const key = fullNameOf(service);
    const number = this.#portOfService.get(key);
    if (number === undefined) return;
    this.#portOfService.delete(key);
    const port = this.#ports.get(number);
    port?.registrations.delete(key);
    if (port?.registrations.size !== 0) return;
    for (const listener of port.listeners.values()) listener.close();
    this.#ports.delete(number);
  }

  /** Sets the addresses to listen on. 0.0.0.0 or :: means a whole family, and undefined, the default, means all. */
  setAddresses(addresses: Iterable<string> | undefined): void {
    this.#hosts = new Set<string | undefined>(addresses ?? [undefined]);
    for (const [number, port] of this.#ports) this.#listen(number, port);
  }

  close(): void {
    this.setAddresses([]);
  }

  #listen(number: number, port: Port<Service>): void {
    for (const [host, listener] of port.listeners) {
      if (this.#hosts.has(host)) continue;
      listener.close();
      port.listeners.delete(host);
    }
    for (const host of this.#hosts) {
      if (port.listeners.has(host)) continue;
      const listener = new Listener({
        host,
        port: number,
        retryMs: this.#options.retryMs,
        answer: () => this.#answer(ownerOf(port)),
        onBindFailure: (code) => {
          // A kernel without IPv6 cannot bind IPv6 addresses, which is not worth reporting.
          if (code === 'EAFNOSUPPORT') return;
          const where = host === undefined ? `port ${number}` : formatHostPort(host, number);
          const message = `cannot listen for health checks on ${where} (${code}); trying again`;
          this.#options.onBindFailure(ownerOf(port).service, message);
        },
      });
      port.listeners.set(host, listener);
    }
  }

  #answer({ service: { namespace, name }, localEndpoints }: Registration<Service>): Reply {
    const serviceProxyHealthy = this.#options.health.healthy;
    return {
      status: localEndpoints > 0 && serviceProxyHealthy ? 200 : 503,
      contentType: 'application/json',
      headers: { 'X-Load-Balancing-Endpoint-Weight': localEndpoints },
      body: JSON.stringify({ service: { namespace, name }, localEndpoints, serviceProxyHealthy }, null, '\t'),
    };
  }
}
