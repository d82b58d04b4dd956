// Packs an analysis's requirements into regions. A region is a box with a single range in each dimension,
// plus one requirement (struct region in bpf/layout/firewall.h). The BPF programs search the regions for each
// new flow, and the map holds few of them, so boxes are merged and widened until they fit.
import {
  Requirement,
  AnalysisSize,
  RegionAnswer,
  type AddressRange,
  type Region,
} from '../../layout/layout.generated.js';
import { compact, familyIn, hull, join, type Box } from './boxes.js';
import { halved, RANGED, regionCountOf, withoutExceptions } from './coarsen.js';
import { except } from './hits.js';
import { ANY_ADDRESS } from './traversal.js';
import { ADDRESSES, includes, rangeOf, subtract, union, type Range, type Ranges } from './ranges.js';
import type { RequiredFlows } from './analyser.js';
import type { Chain } from './rules.js';
import type { Hit } from './walk.js';

interface ExplainedRegion extends Region {
  /** Names the rule from which the region comes. */
  readonly reason: string;
}

export interface Regions {
  readonly regions: readonly ExplainedRegion[];
  /** The flows that are dropped only because a region had to be widened, although the rules would pass them. */
  readonly overreach: () => Hit[];
}

/** The API server refuses these as endpoints. */
const NO_BACKEND = union(
  [
    { address: '127.0.0.0', prefixLength: 8 },
    { address: '169.254.0.0', prefixLength: 16 },
    { address: 'fe80::', prefixLength: 10 },
  ].map(rangeOf),
);
const PROTOCOLS = [6n, 17n, 132n];
const MAX_TO_JOIN = 256;
/** These requirements can drop flows, so the others are widened first. */
const CLOSING: readonly Requirement[] = [
  Requirement.CLOSED,
  Requirement.CLOSED_OPEN,
  Requirement.NO_ENTRY,
  Requirement.DIVERTED,
];
/** Most rules that close a flow match on its backend, so widening these dimensions loses the least. */
const FRONTEND = ['frontend', 'frontendPort'] as const;
/** When `fit` chooses what to coarsen, a closing requirement's number of regions is divided by this. */
const CLOSING_DIVISOR = 8;
/** The limit on EVERY_CONNECTION regions. Every new flow may search them, and a wider region costs only speed. */
const MAX_UNCACHED = 32;

/** Whether the box has any backend address that an endpoint can have. */
export const isPossible = ({ backend }: Box): boolean => subtract(backend, NO_BACKEND).length > 0;

export function describeChain({ backend, family, table, name }: Chain): string {
  return `chain ${name} in ${backend} ${family} ${table}`;
}

export function describeHit({ chain, rule }: Pick<Hit, 'chain' | 'rule'>): string {
  if (!rule) return describeChain(chain);
  const name = `${chain.backend === 'nftables' ? 'the rule with handle' : 'rule'} ${rule.id}`;
  return `${name} of ${describeChain(chain)}${rule.comment ? ` (${JSON.stringify(rule.comment)})` : ''}`;
}

const totalOf = (hits: readonly Hit[]): number =>
  hits.reduce((total, { box }) => total + regionCountOf(box), 0);

function grouped<Item>(items: readonly Item[], keyOf: (item: Item) => unknown): Item[][] {
  const groups = new Map<unknown, Item[]>();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return [...groups.values()];
}

/** The same flows in fewer boxes. A joined box keeps the rule of its first hit. */
function joined(hits: readonly RequiredFlows[]): RequiredFlows[] {
  const joinHits = (a: RequiredFlows, b: RequiredFlows): RequiredFlows | undefined => {
    const box = join(a.box, b.box);
    return box && a.requirement === b.requirement ? { ...a, box } : undefined;
  };
  if (hits.length <= MAX_TO_JOIN) return compact(hits, joinHits);
  const half = hits.length >> 1;
  const halves = [...joined(hits.slice(0, half)), ...joined(hits.slice(half))];
  return halves.length <= MAX_TO_JOIN ? compact(halves, joinHits) : halves;
}

/** A wider box has flows that the rule does not act on, so a sure masquerade becomes a possible one. */
function widened(hit: RequiredFlows, box: Box): RequiredFlows {
  const isGuess = hit.requirement === Requirement.MASQUERADE && box !== hit.box;
  return { ...hit, box, requirement: isGuess ? Requirement.MAY_MASQUERADE : hit.requirement };
}

/** Merges the hits into one box for each family and kind of client. A box that was alone already is halved. */
function merged(hits: readonly RequiredFlows[]): RequiredFlows[] {
  return grouped(hits, ({ box }) => `${familyIn(box)} ${box.device[0]![0] === 0n}`).map((group) => {
    const whole = withoutExceptions(hull(group.map(({ box }) => box)));
    return widened(group[0]!, group.length === 1 ? halved(whole) : whole);
  });
}

const halves = (value: bigint): bigint[] => [value >> 64n, BigInt.asUintN(64, value)];
const addresses = ([first, last]: Range): AddressRange => ({ first: halves(first), last: halves(last) });
const numbers = ([first, last]: Range) => ({ first: Number(first), last: Number(last) });
const bitsOf = (ranges: Ranges, values = [0n, 1n]): number =>
  values.reduce((bits, value, bit) => bits | (Number(includes(ranges, value)) << bit), 0);

function regionsOf(hit: RequiredFlows): ExplainedRegion[] {
  const { box, requirement } = hit;
  // A refused flow has no backend. A region that does not restrict the backend must match such a flow too.
  const namesBackends = subtract(ADDRESSES[familyIn(box)].slice(-1), box.backend).length > 0;
  const ranged = { ...box, backend: namesBackends ? box.backend : ANY_ADDRESS };
  const combinations = RANGED.reduce<Range[][]>(
    (sofar, each) => sofar.flatMap((chosen) => ranged[each].map((range) => [...chosen, range])),
    [[]],
  );
  return combinations.map(([device, frontendPort, backendPort, client, frontend, backend]) => ({
    requirement,
    protocols: bitsOf(box.protocol, PROTOCOLS),
    frontendIsLocal: bitsOf(box.frontendIsLocal),
    backendIsLocal: bitsOf(box.backendIsLocal),
    masquerades: bitsOf(box.masquerades),
    // A socket hook does not look up the socket's user.
    byRoot: requirement === Requirement.NO_SOCKET ? RegionAnswer.NO | RegionAnswer.YES : bitsOf(box.byRoot),
    device: numbers(device!),
    frontendPort: numbers(frontendPort!),
    backendPort: numbers(backendPort!),
    client: addresses(client!),
    frontend: addresses(frontend!),
    backend: addresses(backend!),
    reason: describeHit(hit),
  }));
}

/** The flows of one requirement, and how many times `fit` has coarsened them. */
interface RequirementList extends Pick<RequiredFlows, 'requirement' | 'isOptional'> {
  hits: RequiredFlows[];
  steps: number;
}

const sizeOf = (lists: readonly RequirementList[]): number => totalOf(lists.flatMap(({ hits }) => hits));

function weightOf({ requirement, isOptional, hits }: RequirementList): number {
  const total = totalOf(hits);
  // The minimum is four regions: one for each family and kind of client.
  return total <= 4 ? 0 : total / (CLOSING.includes(requirement) && !isOptional ? CLOSING_DIVISOR : 1);
}

/**
 * Coarsens the requirement with the most regions until all fit. The first step joins the boxes of different
 * rules, the next two fill in small exceptions, and later steps close the gaps between ranges. An optional
 * requirement loses half of its hits instead of being widened.
 */
function fit(lists: readonly RequirementList[], capacity: number): void {
  while (sizeOf(lists) > capacity) {
    const largest = lists.reduce((a, b) => (weightOf(a) >= weightOf(b) ? a : b));
    const { hits } = largest;
    const step = largest.steps++;
    if (step === 0) largest.hits = joined(hits);
    else if (largest.isOptional) largest.hits = hits.slice(0, hits.length >> 1);
    else if (step <= 2)
      largest.hits = joined(
        hits.map((hit) => widened(hit, withoutExceptions(hit.box, step === 1 ? FRONTEND : RANGED))),
      );
    else largest.hits = merged(hits);
  }
}

export function buildRegions(
  requirements: readonly RequiredFlows[],
  capacity: number = AnalysisSize.REGIONS,
): Regions {
  const possible = requirements.filter(({ box }) => isPossible(box));
  const lists = grouped(possible, ({ requirement, isOptional }) => `${requirement} ${isOptional}`).map(
    (hits): RequirementList => ({
      requirement: hits[0]!.requirement,
      isOptional: hits[0]!.isOptional,
      hits: grouped(hits, describeHit).flatMap(joined),
      steps: 0,
    }),
  );
  // EVERY_CONNECTION is guaranteed only one region for each family.
  // Beyond that it gets what the others leave.
  const uncached = lists.filter(({ requirement }) => requirement === Requirement.EVERY_CONNECTION);
  const others = lists.filter((list) => !uncached.includes(list));
  fit(others, capacity - new Set(uncached[0]?.hits.map(({ box }) => familyIn(box))).size);
  fit(uncached, Math.min(MAX_UNCACHED, capacity - sizeOf(others)));
  const closing = lists.filter(
    ({ requirement, isOptional, steps }) => CLOSING.includes(requirement) && !isOptional && steps > 1,
  );
  const exact = (wanted: Requirement): Box[] =>
    possible.flatMap(({ requirement, box }) => (requirement === wanted ? box : []));
  return {
    regions: [...others, ...uncached].flatMap(({ hits }) => hits.flatMap(regionsOf)),
    overreach: () => closing.flatMap(({ requirement, hits }) => except(hits, exact(requirement))),
  };
}
