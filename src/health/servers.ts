// The two HTTP servers that kube-proxy has, on --healthz-bind-address and --metrics-bind-address.

import type { ListenAddress, Settings } from '../config/settings.js';
import { formatHostPort } from '../support/address.js';
import { OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { BIND_RETRY_MS, jsonReply, Listener, textReply, type Reply } from './listener.js';
import type { Metrics } from '../metrics/kube-proxy.js';
import type { ProxyHealth } from './proxy-health.js';

const PROXY_MODE = 'ebpf';

export interface ServerOptions {
  readonly settings: Pick<
    Settings,
    'healthzBindAddress' | 'metricsBindAddress' | 'bindAddressHardFail' | 'configz'
  >;
  readonly health: ProxyHealth;
  readonly metrics: Metrics;
  readonly log: Logger;
  readonly retryMs?: number;
}

export interface Servers {
  close(): void;
}

type Routes = Readonly<Record<`/${string}`, () => Reply | Promise<Reply>>>;

function healthRoutes({ health, metrics }: ServerOptions): Routes {
  const counted = (probe: 'healthz' | 'livez') => (): Reply => {
    const reply = health[probe]();
    metrics.probeAnswered(probe, reply.status);
    return reply;
  };
  return { '/healthz': counted('healthz'), '/livez': counted('livez') };
}

function metricsRoutes({ settings, metrics }: ServerOptions): Routes {
  return {
    '/metrics': async () => ({ status: 200, contentType: metrics.contentType, body: await metrics.scrape() }),
    '/proxyMode': () => textReply(200, PROXY_MODE),
    '/configz': () => jsonReply(200, settings.configz),
    '/healthz': () => textReply(200, 'ok'),
  };
}

async function serve(
  flag: string,
  { host, port }: ListenAddress,
  routes: Routes,
  { settings, log, retryMs }: ServerOptions,
): Promise<Listener> {
  const byPath = new Map(Object.entries(routes));
  let failure: OperatorError | undefined;
  const listener = new Listener({
    // As in Go, either wildcard address listens on both families.
    host: host === '0.0.0.0' || host === '::' ? undefined : host,
    port,
    retryMs,
    answer: (path) => byPath.get(path)?.() ?? textReply(404, '404 page not found\n'),
    onBindFailure(code) {
      const fix =
        code === 'EADDRINUSE' ? 'stop what holds the port, such as kube-proxy, or change' : 'change';
      failure = new OperatorError(
        `cannot listen on ${formatHostPort(host, port)} (${code})`,
        `${fix} ${flag}`,
      );
      if (!settings.bindAddressHardFail) {
        log.warn(`${failure.message}; trying again every ${(retryMs ?? BIND_RETRY_MS) / 1000} s`);
      }
    },
  });
  await listener.firstAttempt;
  if (failure && settings.bindAddressHardFail) {
    listener.close();
    throw failure;
  }
  return listener;
}

/** Rejects only if bindAddressHardFail is set and a bind fails, and then leaves neither server open. */
export async function startServers(options: ServerOptions): Promise<Servers> {
  const { healthzBindAddress: healthz, metricsBindAddress: metrics } = options.settings;
  const listeners: Listener[] = [];
  const close = (): void => listeners.forEach((listener) => listener.close());
  try {
    if (healthz)
      listeners.push(await serve('--healthz-bind-address', healthz, healthRoutes(options), options));
    if (metrics)
      listeners.push(await serve('--metrics-bind-address', metrics, metricsRoutes(options), options));
  } catch (error) {
    close();
    throw error;
  }
  return { close };
}
