// From a Service's slices to the backend sets of one of its ports.

import type { Endpoint, SliceRecord } from '../kube/records.js';
import { canonicalAddress, familyOf } from '../support/address.js';
import { compareText } from './claims.js';
import type { Backend, BackendSets, PlanContext } from './plan.js';
import type { Target } from './targets.js';

export type Locality = Pick<PlanContext, 'nodeName' | 'zone' | 'nodeHints'>;

/** A backend with the endpoint that it came from. */
export interface Candidate extends Backend {
  readonly endpoint: Endpoint;
}

/** Which endpoints a set takes. Terminating endpoints that still serve are taken only when none is ready. */
export type Rule = 'ready' | 'ready, hinted for this node' | 'ready, hinted for this zone' | 'terminating';

const NONE: readonly never[] = [];

/** Below this many endpoints, sorting a slice again costs less than caching the result. */
const CACHE_FROM = 32;
/**
 * A sorted list is cached for each port for as long as the slice lives, and a slice can have thousands of
 * ports.
 */
const MAX_CACHED_PORTS = 4;
const sortedSlices = new WeakMap<
  SliceRecord,
  { nodeName: string; byPort: Map<number, readonly Candidate[]> }
>();

function compareBackends(a: Backend, b: Backend): number {
  return compareText(a.address, b.address) || a.port - b.port;
}

/**
 * Ranks two copies of one backend. A terminating copy loses, because a new pod may have reused the address.
 */
function rank({ endpoint, local }: Candidate): number {
  return (
    Number(!endpoint.terminating) * 8 +
    Number(local) * 4 +
    Number(endpoint.ready) * 2 +
    Number(endpoint.serving)
  );
}

/** Merges two sorted lists, keeping the better copy of a backend that is in both. */
function merge(left: readonly Candidate[], right: readonly Candidate[]): readonly Candidate[] {
  const merged = new Array<Candidate>(left.length + right.length);
  let length = 0;
  let l = 0;
  let r = 0;
  while (l < left.length && r < right.length) {
    const a = left[l]!;
    const b = right[r]!;
    const order = compareBackends(a, b);
    merged[length++] = order < 0 || (order === 0 && rank(a) >= rank(b)) ? a : b;
    if (order <= 0) l++;
    if (order >= 0) r++;
  }
  while (l < left.length) merged[length++] = left[l++]!;
  while (r < right.length) merged[length++] = right[r++]!;
  merged.length = length;
  return merged;
}

const merges = new WeakMap<
  readonly Candidate[],
  { right: readonly Candidate[]; merged: readonly Candidate[] }
>();

/**
 * Merges pairwise and caches each result, so that a change to one slice repeats only the merges that include
 * it.
 */
function mergeAll(lists: readonly (readonly Candidate[])[]): readonly Candidate[] {
  if (lists.length <= 1) return lists[0] ?? NONE;
  const half = lists.length >> 1;
  const left = mergeAll(lists.slice(0, half));
  const right = mergeAll(lists.slice(half));
  if (left.length < CACHE_FROM) return merge(left, right);
  const known = merges.get(left);
  if (known?.right === right) return known.merged;
  const merged = merge(left, right);
  merges.set(left, { right, merged });
  return merged;
}

/** Undefined for an endpoint whose address is invalid, or is not of its slice's family. */
export function candidateOf(
  endpoint: Endpoint,
  slice: SliceRecord,
  port: number,
  nodeName: string,
): Candidate | undefined {
  const address = canonicalAddress(endpoint.address);
  if (address === undefined || familyOf(address) !== slice.addressType) return undefined;
  const local = nodeName !== '' && endpoint.nodeName === nodeName;
  const { weight } = endpoint;
  return weight === undefined
    ? { address, port, local, endpoint }
    : { address, port, local, endpoint, weight };
}

function sortSlice(slice: SliceRecord, port: number, nodeName: string): readonly Candidate[] {
  const sorted = slice.endpoints
    .map((endpoint) => candidateOf(endpoint, slice, port, nodeName))
    .filter((candidate) => candidate !== undefined)
    .sort((a, b) => compareBackends(a, b) || rank(b) - rank(a));
  return sorted
    .filter((each, index) => index === 0 || compareBackends(sorted[index - 1]!, each) !== 0)
    .slice();
}

function sortSliceOnce(slice: SliceRecord, port: number, nodeName: string): readonly Candidate[] {
  if (slice.endpoints.length < CACHE_FROM) return sortSlice(slice, port, nodeName);
  let known = sortedSlices.get(slice);
  if (known?.nodeName !== nodeName) sortedSlices.set(slice, (known = { nodeName, byPort: new Map() }));
  const sorted = known.byPort.get(port) ?? sortSlice(slice, port, nodeName);
  if (known.byPort.size < MAX_CACHED_PORTS) known.byPort.set(port, sorted);
  return sorted;
}

/** Every distinct backend of a Service port, sorted. */
export function candidatesOf(targets: readonly Target[], nodeName: string): readonly Candidate[] {
  return mergeAll(targets.map(({ slice, port }) => sortSliceOnce(slice, port, nodeName)));
}

/**
 * A filter that saves memory. It returns the input array when all pass, and otherwise a copy without spare
 * capacity.
 */
function select(
  candidates: readonly Candidate[],
  passes: (candidate: Candidate) => boolean,
): readonly Candidate[] {
  if (candidates.every(passes)) return candidates;
  const passed = candidates.filter(passes);
  return passed.length === 0 ? NONE : passed.slice();
}

export function meetsRule(endpoint: Endpoint, rule: Rule, { nodeName, zone }: Locality): boolean {
  if (rule === 'ready') return endpoint.ready;
  if (rule === 'terminating') return endpoint.serving && endpoint.terminating;
  if (!endpoint.ready) return false;
  return rule === 'ready, hinted for this node'
    ? endpoint.forNodes.includes(nodeName)
    : endpoint.forZones.includes(zone);
}

/**
 * A kind of hint applies when every ready endpoint has such a hint and at least one names this node or zone.
 */
function hintsApply(candidates: readonly Candidate[], kind: 'forNodes' | 'forZones', here: string): boolean {
  return (
    here !== '' &&
    candidates.every(({ endpoint }) => !endpoint.ready || endpoint[kind].length > 0) &&
    candidates.some(({ endpoint }) => endpoint.ready && endpoint[kind].includes(here))
  );
}

export function clusterRule(
  candidates: readonly Candidate[],
  { nodeName, zone, nodeHints = true }: Locality,
): Rule {
  if (!candidates.some(({ endpoint }) => endpoint.ready)) return 'terminating';
  if (nodeHints && hintsApply(candidates, 'forNodes', nodeName)) return 'ready, hinted for this node';
  return hintsApply(candidates, 'forZones', zone) ? 'ready, hinted for this zone' : 'ready';
}

export function localRule(candidates: readonly Candidate[]): Rule {
  return candidates.some(({ local, endpoint }) => local && endpoint.ready) ? 'ready' : 'terminating';
}

export function backendSetsOf(listed: readonly Candidate[], locality: Locality): BackendSets {
  const forCluster = clusterRule(listed, locality);
  const forLocal = localRule(listed);
  const inCluster = ({ endpoint }: Candidate) => meetsRule(endpoint, forCluster, locality);
  const inLocal = ({ endpoint, local }: Candidate) => local && meetsRule(endpoint, forLocal, locality);
  const serving = select(listed, (each) => each.endpoint.serving || inCluster(each) || inLocal(each));
  return { cluster: select(serving, inCluster), local: select(serving, inLocal), serving, listed };
}
