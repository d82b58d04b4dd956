// Estimates how many bytes each thing costs the agent's memory cgroup. docs/architecture.md says how these were
// measured. The figures for the heap include the garbage that heap.ts lets V8 keep.

import { isExternal } from '../compile/frontend-claims.js';
import { isPortRange } from '../compile/port-lists.js';
import type { Entries, Table } from '../compile/rows.js';
import { capacityFor, GROWTH_FACTOR, MIB, type Limits } from '../dataplane/sizes.js';
import { EvidenceSize, socketSyn, tunnelFront, TunnelLimit } from '../layout/layout.generated.js';
import type { Annotations, ServiceRecord, SliceRecord } from '../kube/records.js';
import { countRanges, rangePortsOf } from '../model/port-ranges.js';
import { entriesOf } from '../model/source-ranges.js';

export type Counts = Readonly<Record<Table, number>>;

/** Node.js with its code, the programs, and the small maps. */
const AGENT = 76 * MIB;
/** The socket hooks' storage for 16,384 of the node's own connections. */
const SOCKET_ORIGINS = 16_384 * 320;
const FLOW = 220;
const AFFINITY = 136;
const BUCKET = 16;
/** The tables of the backends' handshakes and of the node's waiting SYNs, which are allocated whole. */
const EVIDENCE = EvidenceSize.BACKENDS * (176 + BUCKET) + EvidenceSize.SOCKET_SYNS * socketSyn.size;
/** The buckets of the map of peers, and the slots for split packets. */
const TUNNEL = TunnelLimit.PEERS * BUCKET + TunnelLimit.FRONTS * tunnelFront.size;

/** One map element, as Linux 6.1 lays it out and rounds it. A trie has up to one inner node for each range. */
const IN_KERNEL: Counts = { services: 264, ranges: 192, backends: 136, members: 200, frontends: 200 };
/** A Service's claim on a frontend. The claim on an external or load-balancer IP also keeps the whole row. */
const CLAIM = 100;
const EXTERNAL_CLAIM = 800;
/** A port range keeps its row too, and may be the only one in its list, which is an entry in the kernel. */
const PORT_RANGE = EXTERNAL_CLAIM + IN_KERNEL.frontends + BUCKET;
const KEPT_ROW = 140;
/** Services with this many members keep their compiled entries. Smaller ones are cheaper to compile again. */
export const KEEP_ENTRIES_FROM = 256;

/** One row while a start reads the maps back. The `services` figure includes the Service's id and name. */
const DUMPED: Counts = { services: 700, ranges: 50, backends: 50, members: 50, frontends: 130 };
/** One row while its Service is planned, compiled and compared with its last state. */
const IN_WORK: Counts = { services: 1500, ranges: 600, backends: 300, members: 300, frontends: 1500 };

const SERVICE = 900;
const SLICE = 500;
const ENDPOINT = 150;
/** The model caches a slice's sorted endpoints, for each port, if the slice has at least this many. */
const SORTED_FROM = 32;
const SORTED_ENDPOINT = 80;
/** A port, an address, a range or a hint. */
const LIST_ITEM = 90;
/** The name and the problem of a Service whose records are not kept. */
export const REFUSED_SERVICE = 250;

/** These four count only while some Service asks for the tunnel. A peer has an element in each of two maps. */
const NODE = 500;
const PEER = 1300 + 136 + 192;
const TUNNELLED_SERVICE = 600;
const HOST = 16;

export const tunnelNodeBytes = (nodes: number, peers: number): number => nodes * NODE + peers * PEER;
/** `hosts` counts the nodes that have the Service's backends. */
export const tunnelledServiceBytes = (hosts: number): number => TUNNELLED_SERVICE + hosts * HOST;

// `weigh` and `addCounts` run for every record and every change, and named fields are far quicker than a loop.
function weigh(counts: Counts, costs: Counts): number {
  return (
    counts.services * costs.services +
    counts.ranges * costs.ranges +
    counts.backends * costs.backends +
    counts.members * costs.members +
    counts.frontends * costs.frontends
  );
}

export function addCounts(
  sum: Record<Table, number>,
  counts: Counts,
  sign: 1 | -1 = 1,
): Record<Table, number> {
  sum.services += sign * counts.services;
  sum.ranges += sign * counts.ranges;
  sum.backends += sign * counts.backends;
  sum.members += sign * counts.members;
  sum.frontends += sign * counts.frontends;
  return sum;
}

/** The kernel rounds a hash map's number of buckets up to a power of two. */
const bucketBytes = (capacity: number) => BUCKET * 2 ** (32 - Math.clz32(capacity - 1));

export const flowTableBytes = (maxFlows: number): number => maxFlows * FLOW;
export const dumpBytes = (counts: Counts): number => weigh(counts, DUMPED);
export const workBytes = (counts: Counts): number => weigh(counts, IN_WORK);
export const kernelBytes = (counts: Counts): number => weigh(counts, IN_KERNEL);

/** The memory that does not depend on the Services. The affinity map counts in full, since any Service may need it. */
export function fixedBytes({ maxFlows, maxAffinity }: Limits): number {
  return (
    AGENT +
    SOCKET_ORIGINS +
    EVIDENCE +
    TUNNEL +
    flowTableBytes(maxFlows) +
    maxAffinity * AFFINITY +
    bucketBytes(maxAffinity)
  );
}

/** The bytes of the hash maps' buckets when sized for `counts`, and of the entries copied while the maps grow. */
export function tableOverhead(
  counts: Counts,
  { maxFrontends, maxBackends }: Limits,
): { buckets: number; copies: number } {
  const overhead = { buckets: 0, copies: 0 };
  const add = (entries: number, limit: number, cost: number) => {
    const capacity = capacityFor(entries, limit);
    overhead.buckets += bucketBytes(capacity);
    overhead.copies += Math.min(entries, capacity / GROWTH_FACTOR) * cost;
  };
  add(counts.services, maxFrontends, IN_KERNEL.services);
  add(counts.frontends, maxFrontends, IN_KERNEL.frontends);
  add(counts.backends, maxBackends, IN_KERNEL.backends);
  add(counts.members, maxBackends, IN_KERNEL.members);
  return overhead;
}

/** The heap that one Service with this many entries occupies for as long as it is served. */
function heapBytes(counts: Counts, externalFrontends: number): number {
  const keptRows =
    counts.members >= KEEP_ENTRIES_FROM ? counts.members + counts.backends + counts.frontends : 0;
  return counts.frontends * CLAIM + externalFrontends * EXTERNAL_CLAIM + keptRows * KEPT_ROW;
}

export function entriesHeapBytes(entries: Entries, counts: Counts): number {
  return (
    heapBytes(
      counts,
      entries.frontends.reduce((sum, row) => sum + Number(isExternal(row)), 0),
    ) + entries.frontends.reduce((sum, row) => sum + (isPortRange(row) ? PORT_RANGE : 0), 0)
  );
}

function annotationBytes(annotations: Annotations): number {
  let bytes = 0;
  for (const key in annotations) bytes += LIST_ITEM + 2 * (key.length + annotations[key]!.length);
  return bytes;
}

export function recordBytes(record: ServiceRecord | SliceRecord): number {
  const common =
    record.ports.length * LIST_ITEM + 2 * record.name.length + annotationBytes(record.annotations);
  if (!('endpoints' in record)) {
    const { externalIPs, ingress, sourceRanges } = record;
    return SERVICE + common + (externalIPs.length + ingress.length + sourceRanges.length) * LIST_ITEM;
  }
  let hints = 0;
  for (const { forZones, forNodes } of record.endpoints) hints += forZones.length + forNodes.length;
  const { length } = record.endpoints;
  const sorted = length >= SORTED_FROM ? record.ports.length * SORTED_ENDPOINT : 0;
  return SLICE + common + length * (ENDPOINT + sorted) + hints * LIST_ITEM;
}

/**
 * Estimates the entries that a record adds to the maps, without planning its Service. A slice also serves
 * `unlistedPorts`, one for each protocol in which its Service has port ranges.
 */
export function expectedEntries(record: ServiceRecord | SliceRecord, unlistedPorts = 0): Counts {
  if ('endpoints' in record) {
    const backends = (record.ports.length + unlistedPorts) * record.endpoints.length;
    return { services: 0, ranges: 0, backends, members: backends, frontends: 0 };
  }
  const { clusterIPs, ports, externalIPs, ingress, sourceRanges } = record;
  const rangePorts = rangePortsOf(record);
  const services = clusterIPs.length * (ports.length + rangePorts.length);
  const nodePorts = ports.some(({ nodePort }) => nodePort) ? clusterIPs.length * ports.length : 0;
  const addresses = clusterIPs.length > 0 ? clusterIPs.length + externalIPs.length + ingress.length : 0;
  // Each protocol's ranges have a list at each address.
  const perAddress = ports.length + countRanges(rangePorts) + rangePorts.length;
  const frontends = addresses * perAddress + clusterIPs.length + nodePorts;
  // A load balancer's address may have a copy of the annotation's ranges.
  const ranges = sourceRanges.length + 2 * entriesOf(record.annotations).length;
  return { services, ranges, backends: 0, members: 0, frontends };
}
