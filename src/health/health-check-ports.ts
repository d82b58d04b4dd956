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
  /** For the Event FailedToStartServiceHealthcheck. The bind is tried again without further calls. */
  readonly onBindFailure: (service: Service, message: string) => void;
  readonly retryMs?: number;
}

interface Claim<Service> {
  readonly service: Service;
  readonly localEndpoints: number;
}

interface Port<Service> {
  /** A port can pass to a new Service before the old one's deletion is seen. The last to claim it answers. */
  readonly claims: Map<string, Claim<Service>>;
  readonly listeners: Map<string | undefined, Listener>;
}

function ownerOf<Service>(port: Port<Service>): Claim<Service> {
  return [...port.claims.values()].at(-1)!;
}

/** The healthCheckNodePort listeners, by which a load balancer finds the nodes that have a Service's endpoints. */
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
    const port = this.#ports.get(check.port) ?? { claims: new Map(), listeners: new Map() };
    port.claims.set(key, { service, localEndpoints: check.localEndpoints });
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
    port?.claims.delete(key);
    if (port?.claims.size !== 0) return;
    for (const listener of port.listeners.values()) listener.close();
    this.#ports.delete(number);
  }

  /** The node-port addresses, where 0.0.0.0 or :: stands for a whole family. Undefined, as at first, means all. */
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
          // A kernel without IPv6 has no such address to serve.
          if (code === 'EAFNOSUPPORT') return;
          const where = host === undefined ? `port ${number}` : formatHostPort(host, number);
          const message = `cannot listen for health checks on ${where} (${code}); trying again`;
          this.#options.onBindFailure(ownerOf(port).service, message);
        },
      });
      port.listeners.set(host, listener);
    }
  }

  #answer({ service: { namespace, name }, localEndpoints }: Claim<Service>): Reply {
    const serviceProxyHealthy = this.#options.health.healthy;
    return {
      status: localEndpoints > 0 && serviceProxyHealthy ? 200 : 503,
      contentType: 'application/json',
      headers: { 'X-Load-Balancing-Endpoint-Weight': localEndpoints },
      body: JSON.stringify({ service: { namespace, name }, localEndpoints, serviceProxyHealthy }, null, '\t'),
    };
  }
}
