// The metrics that only veer has. Each is read from its source at the scrape, so an idle agent does no work for them.

import { TABLE_NAMES } from '../compile/rows.js';
import { readConfig } from '../dataplane/config-map.js';
import { readDrops, readEvents } from '../dataplane/counters.js';
import type { Dataplane } from '../dataplane/dataplane.js';
import { readFlowUsage, type FlowUsage } from '../dataplane/flow-walk.js';
import { countSidelined } from '../dataplane/service-counters.js';
import type { ServiceTables } from '../dataplane/service-tables.js';
import type { NodeNetwork } from '../node/network.js';
import { addBackendMetrics } from './backends.js';
import type { MetricRegistry } from './registry.js';
import { addServiceMetrics } from './service-ports.js';

const DRAIN_STATES = ['off', 'draining', 'drained', 'timed out'] as const;
const HOOK_MODES = ['tcx', 'clsact', 'xdp_native', 'xdp_generic', 'socket'];
/** Bounds the number of series of veer_service_problems. */
const MAX_PROBLEM_SERIES = 100;

type ProblemLabels = Readonly<Record<'namespace' | 'name' | 'reason', string>>;

/** The parts of the agent that its metrics read. */
export interface MetricSources {
  readonly dataplane: Dataplane;
  readonly usesConntrack: boolean;
  readonly maxServiceMetrics: number;
  readonly tables: Pick<ServiceTables, 'used' | 'sizes'>;
  readonly network: Pick<NodeNetwork, 'status' | 'socketHooks' | 'repairs'>;
  readonly cluster: { stalenessSeconds(): Record<string, number>; skippedObjects(): number };
  readonly problems: { list(): Iterable<ProblemLabels>; first(count: number): ProblemLabels[] };
  readonly balanced: { options(): string[] };
  readonly tunnel: {
    status():
      | {
          services: number;
          peerCounts: Readonly<Record<string, number>>;
          problems: readonly { reason: string }[];
        }
      | undefined;
  };
  readonly drainState: () => (typeof DRAIN_STATES)[number];
}

function tally(keys: Iterable<string>): Map<string, number> {
  const counts = new Map<string, number>();
  for (const key of keys) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

function hooksByMode(network: MetricSources['network']): [string, number][] {
  const counts = tally(network.status().flatMap(({ tc, xdp }) => [tc, `xdp_${xdp}`]));
  counts.set('socket', Number(network.socketHooks()));
  return HOOK_MODES.map((mode) => [mode, counts.get(mode) ?? 0]);
}

export function addAgentMetrics(metrics: MetricRegistry, sources: MetricSources): void {
  const { dataplane, tables, cluster, network, problems, balanced, tunnel } = sources;
  const typeOf = (name: string) => (name.endsWith('_total') ? 'counter' : 'gauge');
  const plain = (name: string, help: string, read: () => number | Promise<number>) =>
    metrics.collect(typeOf(name), { name, help }, read);
  const labelled = (
    name: string,
    label: string,
    help: string,
    read: () => Iterable<[string, number | bigint]>,
  ) =>
    metrics.collect(typeOf(name), { name, help, labelNames: [label] }, () =>
      [...read()].map(([key, value]) => [{ [label]: key }, value] as const),
    );
  const config = () => readConfig(dataplane.map('config'));
  // A scrape reads all metrics concurrently, so the two that count flows share one walk of the flow table.
  let walk: Promise<FlowUsage> | undefined;
  const usage = () => (walk ??= readFlowUsage(dataplane).finally(() => (walk = undefined)));

  labelled('veer_drops_total', 'reason', 'Packets dropped or refused.', () => readDrops(dataplane));
  labelled('veer_events_total', 'event', 'What else the programs did.', () => readEvents(dataplane));
  plain('veer_flows', 'Open flows in the flow table.', async () => (await usage()).flows);
  plain('veer_flows_limit', 'The most flows.', () => config().maxFlows);
  plain('veer_half_open_flows', 'Flows that are not established.', async () => (await usage()).halfOpen);
  plain(
    'veer_half_open_flows_limit',
    'The most flows of one source, half open or not.',
    () => config().maxHalfOpen,
  );
  plain('veer_conntrack_lookups', '1 if the programs can consult conntrack.', () =>
    Number(sources.usesConntrack),
  );
  labelled('veer_table_entries', 'table', 'Entries in use.', () => Object.entries(tables.used));
  labelled('veer_table_size', 'table', 'Entries that fit.', () => Object.entries(tables.sizes));
  labelled('veer_table_memory_bytes', 'table', 'Kernel memory of the larger maps.', () =>
    [...TABLE_NAMES, 'flows' as const, 'affinities' as const].map((name) => [
      name,
      dataplane.map(name === 'flows' ? 'flow_table' : name).memlock(),
    ]),
  );
  labelled('veer_api_staleness_seconds', 'resource', 'Time since a watch was known to be current.', () =>
    Object.entries(cluster.stalenessSeconds()),
  );
  plain('veer_api_skipped_objects_total', 'API objects that could not be read.', () =>
    cluster.skippedObjects(),
  );
  labelled('veer_hooked_devices', 'kind', 'Devices with tc hooks.', () =>
    tally(network.status().flatMap(({ kind, tc }) => (tc === 'none' ? [] : [kind]))),
  );
  labelled('veer_hooks', 'mode', 'Devices with hooks of each mode, and 1 for the socket hooks.', () =>
    hooksByMode(network),
  );
  plain(
    'veer_unhooked_devices',
    'Devices that could not be hooked.',
    () => network.status().filter(({ error }) => error !== undefined).length,
  );
  labelled('veer_repairs_total', 'kind', 'Hooks put back, and netlink overflows overcome.', () =>
    Object.entries(network.repairs),
  );
  labelled('veer_drain_state', 'state', '1 for the state that draining is in.', () =>
    DRAIN_STATES.map((state) => [state, Number(state === sources.drainState())]),
  );
  labelled('veer_balanced_services', 'option', 'Services with each balancing option in force.', () =>
    tally(balanced.options()),
  );
  plain('veer_sidelined_backends', 'Backends that get no new flows because they were silent.', () =>
    balanced.options().includes('sideline') ? countSidelined(dataplane) : 0,
  );
  plain('veer_tunnel_services', 'Services that ask for the tunnel.', () => tunnel.status()?.services ?? 0);
  labelled('veer_tunnel_peers', 'state', 'Addresses of other Nodes, by whether they answer hellos.', () =>
    Object.entries(tunnel.status()?.peerCounts ?? {}),
  );
  labelled('veer_tunnel_problems', 'reason', 'Causes of flows being masqueraded, not tunnelled.', () =>
    tally(tunnel.status()?.problems.map(({ reason }) => reason) ?? []),
  );
  addServiceMetrics(metrics, dataplane, sources.maxServiceMetrics);
  addBackendMetrics(metrics, dataplane, sources.maxServiceMetrics);
  labelled('veer_problems', 'reason', 'Problems with Services.', () =>
    tally([...problems.list()].map(({ reason }) => reason)),
  );
  metrics.collect(
    'gauge',
    {
      name: 'veer_service_problems',
      help: `The Services of the first ${MAX_PROBLEM_SERIES} problems.`,
      labelNames: ['namespace', 'name', 'reason'],
    },
    () =>
      problems
        .first(MAX_PROBLEM_SERIES)
        .map(({ namespace, name, reason }) => [{ namespace, name, reason }, 1] as const),
  );
}
