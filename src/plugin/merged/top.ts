// Sums the nodes' samples of `veer top` by Service.
import { EventEmitter, once } from 'node:events';
import { UNTIL_INPUT_ENDS } from '../../cli/commands/until-input-ends.js';
import {
  openView,
  type BackendTraffic,
  type Sample,
  type Sort,
  type Traffic,
} from '../../cli/monitor/top-view.js';
import { groupBy } from '../../support/group.js';
import type { Agents } from '../agents.js';
import { Fleet, type FleetOptions } from '../fleet.js';

export interface TopOptions extends FleetOptions {
  readonly sort: Sort;
  readonly interval: number;
  readonly count?: number;
}

/** Goes by the fields that are there, since a node may run a newer version. */
function sumOf<T extends Record<string, number>>(all: readonly T[]): T {
  const sum: Record<string, number> = {};
  for (const [name, value] of all.flatMap((each) => Object.entries(each)))
    sum[name] = (sum[name] ?? 0) + value;
  return sum as T;
}

function sumTraffic(all: readonly [Traffic, ...Traffic[]]): Traffic {
  const sum = (field: 'perSecond' | 'total') => sumOf(all.map((each) => each[field]));
  return { service: all[0].service, perSecond: sum('perSecond'), total: sum('total') };
}

const keyOf = ({ service, address, port, calledFrom }: BackendTraffic): string =>
  [service, address, port, calledFrom].join(' ');

export function sumSamples(byNode: ReadonlyMap<string, Sample>): Sample {
  const samples = [...byNode.values()];
  const sources = samples.flatMap(({ heaviestSource }) => heaviestSource ?? []);
  return {
    time: new Date().toISOString(),
    nodes: [...byNode.keys()].sort(),
    ...sumOf(samples.map(({ flows, halfOpen }) => ({ flows, halfOpen }))),
    heaviestSource: sources.sort((a, b) => b.flows - a.flows)[0],
    services: groupBy(
      samples.flatMap(({ services }) => services),
      ({ service }) => service,
    ).map(sumTraffic),
    // These stay apart, because a backend that fails only one node points at the network.
    backends: [...byNode]
      .flatMap(([calledFrom, { backends = [] }]) => backends.map((backend) => ({ ...backend, calledFrom })))
      .sort((a, b) => keyOf(a).localeCompare(keyOf(b))),
  };
}

/** `args` are for the nodes' command. A sum is shown once every node that still runs has a new sample. */
export async function top(agents: Agents, args: readonly string[], options: TopOptions): Promise<void> {
  const { interval, timeout, count = Infinity } = options;
  const fleet = (await Fleet.open(agents, options)).watched();
  const running = new Set(fleet.names);
  const fresh = new Map<string, Sample>();
  const news = new EventEmitter();
  agents.onInterrupt = () => process.exit();

  async function follow(node: string): Promise<void> {
    const command = await agents.start(node, ['top', '--output=json', UNTIL_INPUT_ENDS, ...args]);
    for await (const line of command.linesWithin(interval + timeout)) {
      fresh.set(node, await command.parse<Sample>(line));
      news.emit('change');
    }
  }
  const ended = (node: string) => running.delete(node) && news.emit('change');
  fleet.each(follow, ended).catch((error: unknown) => news.emit('error', error));

  let show: ReturnType<typeof openView> | undefined;
  for (let shown = 0; shown < count; shown++) {
    while ([...running].some((node) => !fresh.has(node))) await once(news, 'change');
    fleet.reportFailures();
    if (fresh.size === 0) return;
    const sum = { ...sumSamples(fresh), ...fleet.gaps };
    fresh.clear();
    await (show ??= openView(sum, options))(sum);
  }
}
