// `veer top`: rates by Service, from the difference between two samples of the counters.
import { setTimeout as sleep } from 'node:timers/promises';
import { openPinned, type Dataplane } from '../../dataplane/dataplane.js';
import { readCalledBackends, type CalledBackend } from '../../dataplane/evidence.js';
import { readFlowUsage } from '../../dataplane/flow-walk.js';
import {
  COUNTERS,
  readUsedPorts,
  type Counters,
  type ServicePort,
} from '../../dataplane/service-counters.js';
import { heaviestOf, samplePinnedTable } from '../state/flow-sources.js';
import { serviceNamesIn } from '../state/pinned.js';
import { unknownServiceError, includesService, type ServiceSelection } from './selection.js';
import { byText } from './service-ports.js';
import { openView, type BackendTraffic, type Sample, type TopOptions, type Traffic } from './top-view.js';

type PortCounters = ReadonlyMap<bigint, ServicePort>;

const zeros = () => Object.fromEntries(COUNTERS.map((name) => [name, 0])) as Counters;

/**
 * Subtracts port by port, because a removed port's counts disappear, and a recreated port starts again at 0.
 */
export function trafficBetween(before: PortCounters, now: PortCounters, seconds: number): Traffic[] {
  const byService = new Map<string, Traffic>();
  for (const [id, port] of now) {
    const { service } = port;
    if (!byService.has(service)) byService.set(service, { service, perSecond: zeros(), total: zeros() });
    const { perSecond, total } = byService.get(service)!;
    for (const name of COUNTERS) {
      const earlier = before.get(id)?.[name] ?? 0;
      perSecond[name] += (port[name] - (port[name] >= earlier ? earlier : 0)) / seconds;
      total[name] += port[name];
    }
  }
  return [...byService.values()];
}

function backendsToShow(called: readonly CalledBackend[], selection: ServiceSelection): BackendTraffic[] {
  return called
    .map(({ servicePort: { service, protocol }, address, port, evidence }) => ({
      service,
      address,
      port,
      protocol,
      evidence,
    }))
    .filter(
      ({ service, evidence }) =>
        includesService(selection, service) && (selection.name !== undefined || evidence.failing),
    )
    .sort((a, b) => byText(a.service, b.service) || byText(a.address, b.address) || a.port - b.port);
}

/** The pins are opened for each sample, because an agent that restarts with other sizes replaces the maps. */
async function withPins<T>(pinDir: string, read: (dataplane: Dataplane) => T | Promise<T>): Promise<T> {
  const dataplane = openPinned(pinDir);
  try {
    return await read(dataplane);
  } finally {
    dataplane.close();
  }
}

export async function top(pinDir: string, selection: ServiceSelection, options: TopOptions): Promise<void> {
  const { intervalMs, count = Infinity } = options;
  const unknown =
    selection.name && unknownServiceError(selection, (await withPins(pinDir, serviceNamesIn)).values());
  if (unknown) throw unknown;
  const read = () =>
    withPins(pinDir, async (dataplane) => ({
      at: performance.now(),
      usage: {
        ...(await readFlowUsage(dataplane)),
        heaviestSource: heaviestOf(samplePinnedTable(pinDir, dataplane)),
      },
      ports: await readUsedPorts(dataplane),
      backends: backendsToShow(await readCalledBackends(dataplane), selection),
    }));
  let before = await read();
  const sampleOf = (now: typeof before): Sample => ({
    time: new Date().toISOString(),
    ...now.usage,
    services: trafficBetween(before.ports, now.ports, (now.at - before.at) / 1000 || 1).filter(
      ({ service }) => includesService(selection, service),
    ),
    backends: now.backends,
  });
  const show = openView(sampleOf(before), options);
  for (let taken = 0; taken < count; taken++) {
    await sleep(intervalMs);
    const now = await read();
    await show(sampleOf(now));
    before = now;
  }
}
