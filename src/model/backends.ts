// From a Service's slices to the backend sets of one of its ports.

import type { Endpoint, SliceRecord } from '../kube/records.js';
import { canonicalAddress, familyOf } from '../support/address.js';
import { compareText } from './claims.js';
import type { Backend, BackendSets, PlanContext } from './plan.js';
import type { Target } from './targets.js';

export type Place = Pick<PlanContext, 'nodeName' | 'zone' | 'nodeHints'>;

/** A backend with the endpoint that it came from. */
export interface Candidate extends Backend {
  readonly endpoint: Endpoint;
}

/** Which endpoints a set takes. Draining ones serve while they terminate, and are the last resort. */
export type Rule = 'ready' | 'ready, hinted for this node' | 'ready, hinted for this zone' | 'draining';

const NONE: readonly never[] = [];

/** Below this many endpoints, sorting a slice again costs less than remembering it. */
const CACHE_FROM = 32;
/** The cache lasts as long as the slice, whose ports could multiply it thousands of times. */
const MAX_CACHED_PORTS = 4;
const sortedSlices = new WeakMap<
  SliceRecord,
  { nodeName: string; byPort: Map<number, readonly Candidate[]> }
>();

function compareBackends(a: Backend, b: Backend): number {
  return compareText(a.address, b.address) || a.port - b.port;
}

/** Of two copies of one backend, the one that is not terminating wins: a new pod has a dying one's address. */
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

/** Merges as a tree and remembers each branch, so that a change to one slice redoes only its own path. */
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

/** Undefined for an endpoint whose address is not one of its slice's family. */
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

/** A filter that spares memory: it returns the very array when all pass, and none with spare room. */
function select(
  candidates: readonly Candidate[],
  passes: (candidate: Candidate) => boolean,
): readonly Candidate[] {
  if (candidates.every(passes)) return candidates;
  const passed = candidates.filter(passes);
  return passed.length === 0 ? NONE : passed.slice();
}

export function follows(endpoint: Endpoint, rule: Rule, { nodeName, zone }: Place): boolean {
  if (rule === 'ready') return endpoint.ready;
  if (rule === 'draining') return endpoint.serving && endpoint.terminating;
  if (!endpoint.ready) return false;
  return rule === 'ready, hinted for this node'
    ? endpoint.forNodes.includes(nodeName)
    : endpoint.forZones.includes(zone);
}

/** A kind of hint applies when every ready endpoint has one and at least one points here. */
function hintsApply(candidates: readonly Candidate[], kind: 'forNodes' | 'forZones', here: string): boolean {
  return (
    here !== '' &&
    candidates.every(({ endpoint }) => !endpoint.ready || endpoint[kind].length > 0) &&
    candidates.some(({ endpoint }) => endpoint.ready && endpoint[kind].includes(here))
  );
}

export function clusterRule(
  candidates: readonly Candidate[],
  { nodeName, zone, nodeHints = true }: Place,
): Rule {
  if (!candidates.some(({ endpoint }) => endpoint.ready)) return 'draining';
  if (nodeHints && hintsApply(candidates, 'forNodes', nodeName)) return 'ready, hinted for this node';
  return hintsApply(candidates, 'forZones', zone) ? 'ready, hinted for this zone' : 'ready';
}

export function localRule(candidates: readonly Candidate[]): Rule {
  return candidates.some(({ local, endpoint }) => local && endpoint.ready) ? 'ready' : 'draining';
}

export function backendSetsOf(listed: readonly Candidate[], place: Place): BackendSets {
  const forCluster = clusterRule(listed, place);
  const forLocal = localRule(listed);
  const inCluster = ({ endpoint }: Candidate) => follows(endpoint, forCluster, place);
  const inLocal = ({ endpoint, local }: Candidate) => local && follows(endpoint, forLocal, place);
  const serving = select(listed, (each) => each.endpoint.serving || inCluster(each) || inLocal(each));
  return { cluster: select(serving, inCluster), local: select(serving, inLocal), serving, listed };
}
