// Metrics for each Service port, for a limited number of ports. The omitted ports are not summed into one series,
// because such a counter could fall.

import type { Dataplane } from '../dataplane/dataplane.js';
import {
  readServicePort,
  visitEntries,
  type Counters,
  type ServicePort,
} from '../dataplane/service-counters.js';
import { service } from '../layout/layout.generated.js';
import { SAME_PORT } from '../model/targets.js';
import type { MetricRegistry } from './registry.js';

/** How long an idle port keeps its series before a busy port without series may replace it. */
const IDLE_RETENTION_MS = 3_600_000;
export const PORT_LABELS = ['namespace', 'name', 'port', 'protocol', 'ip_family'] as const;

/** Chooses which ports or backends have series, and keeps the choice stable: a series that came and went would be useless. */
export class SeriesSelector<Id = bigint> {
  /** When each chosen port was last seen to be active. */
  readonly #chosen = new Map<Id, number>();
  #activity: ReadonlyMap<Id, number> = new Map();

  constructor(private readonly size: number) {}

  /** `activity` is a running total for every port that has had traffic. */
  choose(activity: ReadonlyMap<Id, number>, nowMs: number): Id[] {
    const chosen = this.#chosen;
    const gainOf = (id: Id) => activity.get(id)! - (this.#activity.get(id) ?? 0);
    for (const id of chosen.keys()) {
      if (!activity.has(id)) chosen.delete(id);
      else if (gainOf(id) !== 0) chosen.set(id, nowMs);
    }
    const idle = [...chosen].flatMap(([id, activeAt]) => (nowMs - activeAt >= IDLE_RETENTION_MS ? [id] : []));
    if (chosen.size < this.size || idle.length > 0) {
      const waiting = [...activity.keys()].flatMap((id) =>
        chosen.has(id) ? [] : [{ id, gain: gainOf(id) }],
      );
      for (const { id, gain } of waiting.sort((a, b) => b.gain - a.gain)) {
        if (chosen.size >= this.size && gain > 0 && idle.length > 0) chosen.delete(idle.pop()!);
        if (chosen.size >= this.size) break;
        chosen.set(id, nowMs);
      }
    }
    this.#activity = activity;
    return [...chosen.keys()];
  }
}

/** Reads a 64-bit counter without a BigInt, which would create garbage for every Service at every scrape. */
function counterAt(values: Buffer, offset: number): number {
  return values.readUInt32LE(offset) + values.readUInt32LE(offset + 4) * 2 ** 32;
}

async function readChosen(
  dataplane: Dataplane,
  selector: SeriesSelector,
): Promise<{ ports: ServicePort[]; omitted: number }> {
  const { connections, turnedAway, bytesToBackends } = service.offsets;
  const activity = new Map<bigint, number>();
  await visitEntries(dataplane.map('services'), (values, offset, keys, keyOffset) => {
    const attempts = counterAt(values, offset + connections) + counterAt(values, offset + turnedAway);
    // Count bytes too, so that a port with only long connections stays active. One MiB weighs as much as one
    // connection.
    if (attempts > 0)
      activity.set(
        keys.readBigUInt64LE(keyOffset),
        attempts + counterAt(values, offset + bytesToBackends) / 2 ** 20,
      );
  });
  const key = Buffer.alloc(8);
  const chosen = selector.choose(activity, performance.now());
  const ports = chosen.flatMap((id) => {
    key.writeBigUInt64LE(id);
    const value = dataplane.map('services').lookup(key);
    return value ? [readServicePort(value, 0)] : [];
  });
  return { ports, omitted: activity.size - chosen.length };
}

export function portLabels({
  service: fullName,
  port,
  protocol,
  family,
}: ServicePort): Record<(typeof PORT_LABELS)[number], string> {
  const [namespace = '', name = ''] = fullName.split('/');
  return { namespace, name, port: port === SAME_PORT ? 'ranges' : String(port), protocol, ip_family: family };
}

export function addServiceMetrics(metrics: MetricRegistry, dataplane: Dataplane, maxPorts: number): void {
  if (maxPorts === 0) return;
  const selector = new SeriesSelector(maxPorts);
  let scan: ReturnType<typeof readChosen> | undefined;
  // A scrape reads all metrics concurrently, so these share one scan of the map.
  const read = () => (scan ??= readChosen(dataplane, selector).finally(() => (scan = undefined)));

  const perPort = (name: string, help: string, counter: keyof Counters) =>
    metrics.collect('counter', { name, help, labelNames: PORT_LABELS }, async () =>
      (await read()).ports.map((port) => [portLabels(port), port[counter]] as const),
    );
  perPort('veer_service_connections_total', 'Connections and UDP flows sent to a backend.', 'connections');
  perPort(
    'veer_service_unanswered_total',
    'Handshakes that ended with no answer from the backend.',
    'unanswered',
  );
  perPort('veer_service_refused_total', 'Handshakes that a backend refused.', 'refused');
  perPort('veer_service_icmp_errors_total', 'ICMP errors about requests.', 'icmpErrors');
  perPort('veer_service_turned_away_total', 'Packets dropped or refused.', 'turnedAway');
  metrics.collect(
    'counter',
    {
      name: 'veer_service_bytes_total',
      help: 'Bytes of IP packets.',
      labelNames: [...PORT_LABELS, 'direction'],
    },
    async () =>
      (await read()).ports.flatMap((port) => [
        [{ ...portLabels(port), direction: 'to_backends' }, port.bytesToBackends] as const,
        [{ ...portLabels(port), direction: 'from_backends' }, port.bytesFromBackends] as const,
      ]),
  );
  metrics.collect(
    'gauge',
    {
      name: 'veer_service_ports_omitted',
      help: 'Service ports with traffic that --max-service-metrics leaves out.',
    },
    async () => (await read()).omitted,
  );
}
