// Metrics for a limited number of backends: those that are failing, and then the busiest.

import type { Dataplane } from '../dataplane/dataplane.js';
import { readCalledBackends, type CalledBackend } from '../dataplane/evidence.js';
import { RESULTS, type Evidence } from '../model/evidence.js';
import { formatBackend } from '../model/port-ranges.js';
import type { MetricRegistry } from './registry.js';
import { PORT_LABELS, portLabels, SeriesSelector } from './service-ports.js';

const LABELS = [...PORT_LABELS, 'backend'] as const;

function labelsOf({ servicePort, address, port }: CalledBackend) {
  return { ...portLabels(servicePort), backend: formatBackend({ address, port }) };
}

const handshakesOf = ({ answered, refused, unanswered }: Evidence) => answered + refused + unanswered;

export function addBackendMetrics(metrics: MetricRegistry, dataplane: Dataplane, maxBackends: number): void {
  const selector = new SeriesSelector<string>(maxBackends);
  async function readChosen() {
    const all = await readCalledBackends(dataplane);
    const byId = new Map(all.map((backend) => [Object.values(labelsOf(backend)).join(' '), backend]));
    const activity = new Map([...byId].map(([id, { evidence }]) => [id, handshakesOf(evidence)]));
    const failing = [...byId].flatMap(([id, { evidence }]) => (evidence.failing ? id : [])).sort();
    const ids = [...new Set([...failing, ...selector.choose(activity, performance.now())])];
    const chosen = ids.slice(0, maxBackends).map((id) => byId.get(id)!);
    return { chosen, failing: failing.length, omitted: byId.size - chosen.length };
  }
  let scan: ReturnType<typeof readChosen> | undefined;
  // A scrape reads all metrics concurrently, so these share one scan of the map.
  const read = () => (scan ??= readChosen().finally(() => (scan = undefined)));

  metrics.collect(
    'gauge',
    { name: 'veer_failing_backends', help: 'Backends that failed most of their latest handshakes.' },
    async () => (await read()).failing,
  );
  if (maxBackends === 0) return;

  const perBackend = (name: string, help: string, valueOf: (evidence: Evidence) => number) =>
    metrics.collect(
      name.endsWith('_total') ? 'counter' : 'gauge',
      { name, help, labelNames: LABELS },
      async () =>
        (await read()).chosen.map((backend) => [labelsOf(backend), valueOf(backend.evidence)] as const),
    );
  metrics.collect(
    'counter',
    {
      name: 'veer_backend_handshakes_total',
      help: 'Handshakes by how they ended.',
      labelNames: [...LABELS, 'result'],
    },
    async () =>
      (await read()).chosen.flatMap((backend) =>
        RESULTS.map((result) => [{ ...labelsOf(backend), result }, backend.evidence[result]] as const),
      ),
  );
  perBackend(
    'veer_backend_handshake_seconds_total',
    'The time that the answered handshakes took.',
    (it) => it.handshakeSeconds,
  );
  perBackend('veer_backend_icmp_errors_total', 'ICMP errors about requests.', (it) => it.icmpErrors);
  perBackend('veer_backend_failing', '1 if most of the latest handshakes failed.', (it) =>
    it.failing ? 1 : 0,
  );
  metrics.collect(
    'gauge',
    { name: 'veer_backends_omitted', help: 'Backends with traffic that --max-service-metrics leaves out.' },
    async () => (await read()).omitted,
  );
}
