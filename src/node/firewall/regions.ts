// From a reading's demands to the few regions that the programs search for each new flow.
import { Demand, ReadingSize, type AddressRange, type Region } from '../../dataplane/layout.generated.js';
import { compact, hull, join, type Box } from './boxes.js';
import { ANY_ADDRESS } from './journeys.js';
import { ADDRESSES, includes, rangeOf, subtract, union, type Range, type Ranges } from './ranges.js';
import type { Demanded } from './reading.js';
import type { Chain } from './rules.js';
import type { Hit } from './walk.js';

export interface ExplainedRegion extends Region {
  readonly reason: string;
}

export interface Regions {
  readonly regions: readonly ExplainedRegion[];
  /** Flows that another tool's DNAT would take, and that found no room. */
  readonly omitted: readonly Hit[];
}

/** The API server refuses these as endpoints. */
const NO_BACKEND = union(
  [
    { address: '127.0.0.0', prefixLength: 8 },
    { address: '169.254.0.0', prefixLength: 16 },
    { address: 'fe80::', prefixLength: 10 },
  ].map(rangeOf),
);
const RANGED = ['device', 'frontendPort', 'backendPort', 'client', 'frontend', 'backend'] as const;
const PROTOCOLS = [6n, 17n, 132n];
const MOST_TO_JOIN = 256;

export function describeChain({ backend, family, table, name }: Chain): string {
  return `chain ${name} in ${backend} ${family} ${table}`;
}

export function describeHit({ chain, rule }: Pick<Hit, 'chain' | 'rule'>): string {
  if (!rule) return describeChain(chain);
  const name = `${chain.backend === 'nftables' ? 'the rule with handle' : 'rule'} ${rule.id}`;
  return `${name} of ${describeChain(chain)}${rule.comment ? ` (${JSON.stringify(rule.comment)})` : ''}`;
}

const sizeOf = ({ box }: Hit): number => RANGED.reduce((size, each) => size * box[each].length, 1);
const totalOf = (hits: readonly Hit[]): number => hits.reduce((total, hit) => total + sizeOf(hit), 0);
const isV4 = ({ frontend }: Box): boolean => includes(ADDRESSES.IPv4, frontend[0]![0]);

function grouped<Item>(items: readonly Item[], keyOf: (item: Item) => unknown): Item[][] {
  const groups = new Map<unknown, Item[]>();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return [...groups.values()];
}

/** The same flows in fewer boxes. A joined box keeps the first one's rule. */
function joined(hits: readonly Demanded[]): Demanded[] {
  const joinHits = (a: Demanded, b: Demanded): Demanded | undefined => {
    const box = join(a.box, b.box);
    return box && { ...a, box };
  };
  if (hits.length <= MOST_TO_JOIN) return compact(hits, joinHits);
  const half = hits.length >> 1;
  const halves = [...joined(hits.slice(0, half)), ...joined(hits.slice(half))];
  return halves.length <= MOST_TO_JOIN ? compact(halves, joinHits) : halves;
}

/** One region for each family, which takes in more flows than the rules do. */
function widened(hits: readonly Demanded[]): Demanded[] {
  return grouped(hits, ({ box }) => `${isV4(box)} ${box.device[0]![0] === 0n}`).map((group) => {
    const whole = hull(group.map(({ box }) => box));
    const spans = RANGED.map((each) => [each, [[whole[each][0]![0], whole[each].at(-1)![1]]]]);
    const [first] = group as [Demanded];
    const demand = first.demand === Demand.MASQUERADE ? Demand.MAY_MASQUERADE : first.demand;
    return { ...first, demand, box: { ...whole, ...(Object.fromEntries(spans) as Partial<Box>) } };
  });
}

const halves = (value: bigint): bigint[] => [value >> 64n, BigInt.asUintN(64, value)];
const addresses = ([first, last]: Range): AddressRange => ({ first: halves(first), last: halves(last) });
const numbers = ([first, last]: Range) => ({ first: Number(first), last: Number(last) });
const bitsOf = (ranges: Ranges, values = [0n, 1n]): number =>
  values.reduce((bits, value, bit) => bits | (Number(includes(ranges, value)) << bit), 0);

function regionsOf(hit: Demanded): ExplainedRegion[] {
  const { box, demand } = hit;
  // A flow that is refused has no backend, which a region must take in if it names none.
  const namesBackends = subtract(ADDRESSES[isV4(box) ? 'IPv4' : 'IPv6'].slice(-1), box.backend).length > 0;
  const ranged = { ...box, backend: namesBackends ? box.backend : ANY_ADDRESS };
  const combinations = RANGED.reduce<Range[][]>(
    (sofar, each) => sofar.flatMap((chosen) => ranged[each].map((range) => [...chosen, range])),
    [[]],
  );
  return combinations.map(([device, frontendPort, backendPort, client, frontend, backend]) => ({
    demand,
    protocols: bitsOf(box.protocol, PROTOCOLS),
    frontendIsLocal: bitsOf(box.frontendIsLocal),
    backendIsLocal: bitsOf(box.backendIsLocal),
    masquerades: bitsOf(box.masquerades),
    device: numbers(device!),
    frontendPort: numbers(frontendPort!),
    backendPort: numbers(backendPort!),
    client: addresses(client!),
    frontend: addresses(frontend!),
    backend: addresses(backend!),
    reason: describeHit(hit),
  }));
}

/** Where there are too many, the demand with the most gives way: first its rules' names, then its precision. */
export function planRegions(demands: readonly Demanded[]): Regions {
  const possible = demands.filter(({ box }) => subtract(box.backend, NO_BACKEND).length > 0);
  const lists = grouped(possible, ({ demand }) => demand).map((hits) => ({
    hits: grouped(hits, describeHit).flatMap(joined),
    isJoined: false,
  }));
  const omitted: Hit[] = [];
  while (totalOf(lists.flatMap(({ hits }) => hits)) > ReadingSize.REGIONS) {
    const largest = lists.reduce((a, b) => (totalOf(a.hits) >= totalOf(b.hits) ? a : b));
    const { hits, isJoined } = largest;
    const { demand } = hits[0]!;
    largest.isJoined = true;
    if (!isJoined) largest.hits = joined(hits);
    // These two keep flows from being served, so they must not take in more than the rules do.
    else if (demand === Demand.UNTRANSLATED) largest.hits = hits.slice(0, hits.length >> 1);
    else if (demand === Demand.DIVERTED) omitted.push(...hits.splice(hits.length >> 1));
    else largest.hits = widened(hits);
  }
  return { regions: lists.flatMap(({ hits }) => hits.flatMap(regionsOf)), omitted };
}
