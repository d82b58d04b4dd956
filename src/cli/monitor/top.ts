// `veer top`: rates by Service, from the difference between two samples of the counters.
import { setTimeout as sleep } from 'node:timers/promises';
import { openPinned, type Dataplane } from '../../dataplane/dataplane.js';
import { readFlowUsage } from '../../dataplane/flow-walk.js';
import {
  COUNTERS,
  readUsedPorts,
  type Counters,
  type ServicePort,
} from '../../dataplane/service-counters.js';
import { describeSource, heaviestOf, samplePinnedTable, type Source } from '../state/flow-sources.js';
import { paint, table, toJson, type Cell, type Format } from '../output/output.js';
import { serviceNamesIn } from '../state/pinned.js';
import { formatBytes, redUnlessZero } from '../output/format.js';
import { writeLines } from '../output/list.js';
import { Screen } from '../output/screen.js';
import { unknownServiceError, includesService, type ServiceSelection } from './selection.js';

const SORT_KEYS = {
  connections: (counters: Counters) => counters.connections,
  bytes: (counters: Counters) => counters.bytesToBackends + counters.bytesFromBackends,
  failures: (counters: Counters) => counters.unanswered + counters.turnedAway,
};
export type Sort = keyof typeof SORT_KEYS;

const HEADING = [
  'SERVICE',
  'CONN/S',
  'SENT/S',
  'RECEIVED/S',
  'UNANSWERED/S',
  'TURNED-AWAY/S',
  'CONNS',
  'FAILURES',
];

export interface TopOptions {
  readonly output: Format;
  readonly sort: Sort;
  readonly intervalMs: number;
  readonly count?: number;
}

export interface Traffic {
  readonly service: string;
  readonly perSecond: Counters;
  readonly total: Counters;
}

interface Sample {
  readonly time: string;
  readonly flows: number;
  readonly halfOpen: number;
  readonly heaviestSource: Source | undefined;
  readonly services: Traffic[];
}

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

function sorted(services: Traffic[], sort: Sort): Traffic[] {
  const key = SORT_KEYS[sort];
  return services.sort(
    (a, b) =>
      key(b.perSecond) - key(a.perSecond) || key(b.total) - key(a.total) || (a.service < b.service ? -1 : 1),
  );
}

function rowOf({ service, perSecond, total }: Traffic): Cell[] {
  const rate = (value: number) => value.toFixed(value === 0 || value >= 100 ? 0 : 1);
  return [
    service,
    rate(perSecond.connections),
    formatBytes(perSecond.bytesToBackends),
    formatBytes(perSecond.bytesFromBackends),
    redUnlessZero(perSecond.unanswered, rate(perSecond.unanswered)),
    redUnlessZero(perSecond.turnedAway, rate(perSecond.turnedAway)),
    total.connections,
    SORT_KEYS.failures(total),
  ];
}

function render(sample: Sample, sort: Sort, rows = Infinity): string[] {
  const { time, flows, halfOpen, heaviestSource: source, services } = sample;
  const heaviest = source ? `   most from ${describeSource(source)} (${source.flows})` : '';
  return [
    paint(
      `${time.slice(11, 19)}   flows: ${flows} (${halfOpen} half open)   Services with traffic: ${services.length}${heaviest}`,
      'bold',
    ),
    ...table([HEADING, ...sorted(services, sort).slice(0, rows).map(rowOf)]),
  ];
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
  const { output, intervalMs, count = Infinity } = options;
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
    }));
  let { sort } = options;
  let before = await read();
  const sampleOf = (now: typeof before): Sample => ({
    time: new Date().toISOString(),
    ...now.usage,
    services: trafficBetween(before.ports, now.ports, (now.at - before.at) / 1000 || 1).filter(
      ({ service }) => includesService(selection, service),
    ),
  });
  let sample = sampleOf(before);

  const isLive =
    output === 'text' && count === Infinity && process.stdout.isTTY && process.env.TERM !== 'dumb';
  const frame = (height: number) => [
    paint(`By ${sort}. Keys: c connections, b bytes, f failures, q quit`, 'dim'),
    ...render(sample, sort, Math.max(0, height - 3)),
  ];
  const onKey = (key: string) =>
    (sort = (Object.keys(SORT_KEYS) as Sort[]).find((name) => name[0] === key) ?? sort);
  const screen = isLive ? new Screen(frame, onKey) : undefined;

  for (let taken = 0; taken < count; taken++) {
    await sleep(intervalMs);
    const now = await read();
    sample = sampleOf(now);
    before = now;
    if (screen) screen.draw();
    else if (output === 'json')
      await writeLines([toJson({ ...sample, services: sorted(sample.services, sort) }, 0)]);
    else await writeLines([...(taken > 0 ? [''] : []), ...render(sample, sort)]);
  }
}
