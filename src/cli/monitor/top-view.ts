// What `top` prints, and its live screen. The plugin uses this too, so nothing here may load the addon.
import type { Counters } from '../../dataplane/service-counters.js';
import type { Evidence } from '../../model/evidence.js';
import { formatBackend } from '../../model/port-ranges.js';
import type { AddressPort } from '../../support/address.js';
import { listOf } from '../../support/words.js';
import { EVIDENCE_HEADING, evidenceCells } from '../output/evidence.js';
import { formatBytes, redUnlessZero } from '../output/format.js';
import { writeLines } from '../output/list.js';
import { paint, table, toJson, type Cell, type Format } from '../output/output.js';
import { Screen } from '../output/screen.js';
import { describeSource, type Source } from '../state/source.js';

const SORT_KEYS = {
  connections: (counters: Counters) => counters.connections,
  bytes: (counters: Counters) => counters.bytesToBackends + counters.bytesFromBackends,
  failures: (counters: Counters) => counters.unanswered + counters.refused + counters.turnedAway,
};
export type Sort = keyof typeof SORT_KEYS;

const HEADING = [
  'SERVICE',
  'CONN/S',
  'SENT/S',
  'RECEIVED/S',
  'REFUSED/S',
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

export interface BackendTraffic extends AddressPort {
  readonly service: string;
  readonly protocol: string;
  readonly evidence: Evidence;
  /** In a sum over nodes, the node that called the backend. */
  readonly calledFrom?: string;
}

export interface Sample {
  readonly time: string;
  readonly flows: number;
  readonly halfOpen: number;
  readonly heaviestSource: Source | undefined;
  readonly services: Traffic[];
  /** The backends that are failing, or all that a named Service has called. */
  readonly backends?: readonly BackendTraffic[];
  /** The nodes that the plugin's sum covers, and those that it lacks. */
  readonly nodes?: readonly string[];
  readonly failedNodes?: readonly { readonly node: string }[];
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
    redUnlessZero(perSecond.refused, rate(perSecond.refused)),
    redUnlessZero(perSecond.unanswered, rate(perSecond.unanswered)),
    redUnlessZero(perSecond.turnedAway, rate(perSecond.turnedAway)),
    total.connections,
    SORT_KEYS.failures(total),
  ];
}

/** The failing backends come first. With the gap and the heading, the table takes at most `lines`. */
function backendTable({ backends = [], nodes }: Sample, lines: number): string[] {
  const rows = backends
    .toSorted((a, b) => Number(!a.evidence.failing) - Number(!b.evidence.failing))
    .slice(0, Math.max(0, lines - 2))
    .map((backend) => [
      ...(nodes ? [backend.calledFrom ?? '-'] : []),
      backend.service,
      `${formatBackend(backend)}/${backend.protocol}`,
      ...evidenceCells(backend.evidence),
    ]);
  const heading = [...(nodes ? ['FROM'] : []), 'SERVICE', 'BACKEND', ...EVIDENCE_HEADING];
  return rows.length > 0 ? ['', ...table([heading, ...rows])] : [];
}

function render(sample: Sample, sort: Sort, rows = Infinity): string[] {
  const { time, flows, halfOpen, heaviestSource: source, services, nodes, failedNodes = [] } = sample;
  const lacking = failedNodes.length > 0 ? ` (not ${listOf(failedNodes.map(({ node }) => node))})` : '';
  const where = nodes ? `   nodes: ${nodes.length}${lacking}` : '';
  const heaviest = source ? `   most from ${describeSource(source)} (${source.flows})` : '';
  const backends = backendTable(sample, Math.max(rows - services.length, Math.floor(rows / 2)));
  return [
    paint(
      `${time.slice(11, 19)}${where}   flows: ${flows} (${halfOpen} half open)   Services with traffic: ${services.length}${heaviest}`,
      'bold',
    ),
    ...table([
      HEADING,
      ...sorted(services, sort)
        .slice(0, rows - backends.length)
        .map(rowOf),
    ]),
    ...backends,
  ];
}

/** Gives the function that shows each sample. A terminal shows `first` until then. */
export function openView(
  first: Sample,
  options: Omit<TopOptions, 'intervalMs'>,
): (sample: Sample) => Promise<void> {
  const { output, count } = options;
  let { sort } = options;
  let sample = first;
  let printed = 0;
  const isLive =
    output === 'text' && count === undefined && process.stdout.isTTY && process.env.TERM !== 'dumb';
  const frame = (height: number) => [
    paint(`By ${sort}. Keys: c connections, b bytes, f failures, q quit`, 'dim'),
    ...render(sample, sort, Math.max(0, height - 3)),
  ];
  const onKey = (key: string) =>
    (sort = (Object.keys(SORT_KEYS) as Sort[]).find((name) => name[0] === key) ?? sort);
  const screen = isLive ? new Screen(frame, onKey) : undefined;

  return async (next) => {
    sample = next;
    if (screen) screen.draw();
    else if (output === 'json')
      await writeLines([toJson({ ...sample, services: sorted(sample.services, sort) }, 0)]);
    else await writeLines([...(printed++ > 0 ? [''] : []), ...render(sample, sort)]);
  };
}
