// Service ports as the maps hold them, with their frontends and backends.
import { FRONTEND_KINDS } from '../../compile/compile.js';
import { FORWARDING_NUMBERS } from '../../compile/forwarding.js';
import { PING_PROTOCOL } from '../../compile/ping.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { evidenceOf } from '../../dataplane/evidence.js';
import * as layout from '../../layout/layout.generated.js';
import { Algorithm, BackendFlag, FrontendFlag } from '../../layout/layout.generated.js';
import { readServicePort, visitEntries, type ServicePort } from '../../dataplane/service-counters.js';
import { PLAIN_BALANCING, type Balancing } from '../../model/balancing.js';
import type { Evidence } from '../../model/evidence.js';
import type { Forwarding } from '../../model/forwarding.js';
import type { PingState } from '../../model/plan.js';
import type { AddressPort } from '../../support/address.js';
import { keyOf, nameOf } from '../state/enums.js';
import { mapSeconds } from '../../dataplane/flow-scan.js';
import { formatEnd } from '../output/format.js';

export interface Frontend extends AddressPort {
  readonly kind: string;
  /** Set for a port range, which begins at `port`. */
  readonly lastPort: number | undefined;
  readonly policy: 'Cluster' | 'Local';
  readonly forwarding: Forwarding;
  /** Whether loadBalancerSourceRanges binds it. */
  readonly hasSourceRanges: boolean;
  /** Which outside clients veer.io/source-ranges admits. */
  readonly outside: 'open' | 'in_ranges' | 'closed';
  readonly ping: PingState;
}

export interface Backend extends AddressPort {
  readonly onNode: boolean;
  /**
   * The traffic policies under which the backend takes new flows. With none, it only keeps its open flows.
   */
  readonly policies: string[];
  /** Undefined outside the sets that the frontends use. */
  weight: number | undefined;
  /** The time until the next trial. Undefined unless the backend is sidelined. */
  readonly sidelinedSeconds: number | undefined;
  /** The time until the backend gets its full share. Undefined outside a slow start. */
  readonly slowStartSeconds: number | undefined;
  /** Counted only under least-connections. */
  readonly connections: number | undefined;
  /** Undefined if this node has not called the backend. */
  readonly evidence: Evidence | undefined;
}

export interface Port extends ServicePort {
  readonly frontends: Frontend[];
  affinitySeconds: number;
  balancing: Balancing;
  readonly backendCounts: { cluster: number; local: number; sidelined: number; failing: number };
  /** Undefined unless `withBackends` was set. */
  readonly backends: Backend[] | undefined;
}

function addFrontend(port: Port, entry: layout.Frontend): void {
  const { key, flags, slowStartSeconds, drainDeadlineSeconds } = entry;
  port.frontends.push({
    kind: Object.entries(FRONTEND_KINDS).find(([, kind]) => kind === entry.kind)?.[0] ?? String(entry.kind),
    address: key.address,
    port: key.port,
    lastPort: key.lastPort || undefined,
    policy: flags & FrontendFlag.LOCAL_POLICY ? 'Local' : 'Cluster',
    forwarding: keyOf(FORWARDING_NUMBERS, entry.forwarding)!,
    hasSourceRanges: entry.rangesId !== 0n && !(flags & FrontendFlag.ONLY_OUTSIDE_RANGES),
    outside: nameOf(layout.Outside, entry.outside),
    ping: nameOf(layout.Ping, entry.ping),
  });
  port.affinitySeconds = entry.affinitySeconds;
  port.backendCounts.cluster = entry.cluster.count;
  port.backendCounts.local = entry.local.count;
  port.balancing = {
    algorithm: nameOf(Algorithm, entry.algorithm).replace('_', '-') as Balancing['algorithm'],
    sideline: (flags & FrontendFlag.SIDELINE) !== 0,
    weights: (flags & FrontendFlag.WEIGHTS) !== 0,
    slowStartSeconds,
    drainDeadlineSeconds,
  };
}

function backendOf(
  { balancing, frontends }: Port,
  { key, flags, stats }: layout.Member,
  evidence: Evidence | undefined,
): Backend {
  const now = mapSeconds();
  const rampLeft = balancing.slowStartSeconds - (stats.since ? now - stats.since : 0);
  const takesLocal = flags & BackendFlag.IN_LOCAL_SET && frontends.some(({ policy }) => policy === 'Local');
  return {
    address: key.address,
    port: key.port,
    onNode: (flags & BackendFlag.ON_NODE) !== 0,
    policies: [...(flags & BackendFlag.IN_CLUSTER_SET ? ['Cluster'] : []), ...(takesLocal ? ['Local'] : [])],
    weight: undefined,
    sidelinedSeconds:
      balancing.sideline && stats.sidelinedUntil ? Math.max(0, stats.sidelinedUntil - now) : undefined,
    slowStartSeconds: rampLeft > 0 ? rampLeft : undefined,
    connections: balancing.algorithm === 'least-connections' ? stats.connections : undefined,
    evidence,
  };
}

function addWeights(dataplane: Dataplane, port: Port, sets: Iterable<layout.BackendSet>): void {
  const byEnd = new Map(port.backends?.map((backend) => [formatEnd(backend), backend]));
  for (const { id: setId, count } of sets) {
    for (let slot = 0; slot < count; slot++) {
      const value = dataplane.map('backends').lookup(layout.backendKey.encode({ setId, slot }));
      const entry = value && layout.backend.read(value, 0);
      const backend = entry && byEnd.get(formatEnd(entry));
      if (backend) backend.weight = entry.weight;
    }
  }
}

function addMembers(dataplane: Dataplane, ports: ReadonlyMap<bigint, Port>): Promise<void> {
  return visitEntries(dataplane.map('members'), (values, offset) => {
    const port = ports.get(values.readBigUInt64LE(offset + layout.memberKey.offsets.serviceId));
    if (!port) return;
    const member = layout.member.read(values, offset);
    const backend = backendOf(port, member, evidenceOf(dataplane, member));
    if (backend.evidence?.failing) port.backendCounts.failing++;
    if (backend.sidelinedSeconds !== undefined) port.backendCounts.sidelined++;
    port.backends?.push(backend);
  });
}

/** Scanning the members is slow on a large node, so it is done only for a page with such a port. */
const mayHaveFailures = ({ balancing, refused, unanswered, icmpErrors }: Port) =>
  balancing.sideline || refused + unanswered + icmpErrors > 0;

export const byText = new Intl.Collator('en', { numeric: true }).compare;
const KIND_ORDER = Object.keys(FRONTEND_KINDS);

/**
 * Returns the ports sorted. Each call scans the frontends and members maps, so ask for many ports at once.
 */
export async function readPorts(
  dataplane: Dataplane,
  ids: readonly bigint[],
  withBackends: boolean,
): Promise<Port[]> {
  const ports = new Map<bigint, Port>();
  const key = Buffer.alloc(8);
  for (const id of ids) {
    key.writeBigUInt64LE(id);
    const value = dataplane.map('services').lookup(key);
    if (!value) continue;
    ports.set(
      id,
      Object.assign(readServicePort(value, 0), {
        frontends: [],
        affinitySeconds: 0,
        balancing: PLAIN_BALANCING,
        backendCounts: { cluster: 0, local: 0, sidelined: 0, failing: 0 },
        backends: withBackends ? [] : undefined,
      }),
    );
  }

  const sets = new Map<Port, Map<bigint, layout.BackendSet>>();
  await visitEntries(dataplane.map('frontends'), (values, offset) => {
    const port = ports.get(values.readBigUInt64LE(offset + layout.frontend.offsets.serviceId));
    if (!port) return;
    const entry = layout.frontend.read(values, offset);
    if (entry.key.protocol === PING_PROTOCOL) return;
    addFrontend(port, entry);
    if (!withBackends) return;
    if (!sets.has(port)) sets.set(port, new Map());
    for (const set of [entry.cluster, entry.local]) if (set.id) sets.get(port)!.set(set.id, set);
  });
  if (withBackends || [...ports.values()].some(mayHaveFailures)) await addMembers(dataplane, ports);
  for (const [port, ofPort] of sets) addWeights(dataplane, port, ofPort.values());

  for (const { frontends, backends } of ports.values()) {
    frontends.sort(
      (a, b) =>
        KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind) ||
        byText(a.address, b.address) ||
        a.port - b.port,
    );
    backends?.sort((a, b) => byText(a.address, b.address) || a.port - b.port);
  }
  return [...ports.values()].sort(
    (a, b) =>
      byText(a.service, b.service) || a.port - b.port || byText(a.protocol + a.family, b.protocol + b.family),
  );
}
