// Finds what failed probes have in common: the whole network, a group of nodes, one node, one direction, or only a link.
import { indexBy, unique } from '../../support/group.js';
import { hasFailed, type Pair, type Scope, type Trial } from './report.js';

export interface Pattern<T extends Trial = Trial> {
  readonly scope: Scope;
  readonly nodes: readonly string[];
  /** The failures that it explains, and no earlier pattern does. */
  readonly failures: readonly T[];
}

export interface NetworkPattern extends Pattern<Pair> {
  /** Whether it would also break a probe between two nodes that the sample left out. */
  affects(from: string, to: string): boolean;
}

type Candidate = Omit<NetworkPattern, 'failures'>;

const crosses = ({ from, to }: Trial): boolean => from !== to;

/** The groups of nodes that working probes join, largest first. */
function islandsOf(pairs: readonly Pair[]): string[][] {
  const byNode = indexBy(pairs, ({ from, to }) => [from, to]);
  const unseen = new Set(byNode.keys());
  const islands: string[][] = [];
  for (const start of unseen) {
    const island = new Set([start]);
    for (const node of island) {
      unseen.delete(node);
      for (const pair of byNode.get(node)!) if (!hasFailed(pair)) island.add(pair.from).add(pair.to);
    }
    islands.push([...island].sort());
  }
  return islands.sort((a, b) => b.length - a.length);
}

/** Nodes that have no working probe to or from the largest group. */
function* cutOff(pairs: readonly Pair[]): Generator<Candidate> {
  const [largest, ...others] = islandsOf(pairs);
  if (largest?.length === 1) {
    yield { scope: 'everywhere', nodes: [], affects: (from, to) => from !== to };
    return;
  }
  const alone = new Set(others.flatMap((island) => (island.length === 1 ? island : [])));
  yield {
    scope: 'node',
    nodes: [...alone].sort(),
    affects: (from, to) => from !== to && (alone.has(from) || alone.has(to)),
  };
  for (const nodes of others.filter((island) => island.length > 1)) {
    const inside = new Set(nodes);
    yield { scope: 'partition', nodes, affects: (from, to) => inside.has(from) !== inside.has(to) };
  }
}

/** Nodes whose probes in one direction all fail. One failure would only show a bad link. */
function oneWay(pairs: readonly Pair[], end: 'from' | 'to'): Candidate {
  const bad = [...indexBy(pairs, (pair) => [pair[end]])].filter(
    ([, own]) => own.length > 1 && own.every(hasFailed),
  );
  const nodes = new Set(bad.map(([node]) => node));
  return {
    scope: `${end}_node`,
    nodes: [...nodes].sort(),
    affects: (from, to) => from !== to && nodes.has({ from, to }[end]),
  };
}

function exactly(scope: Scope, failures: readonly Pair[]): Candidate {
  const keys = new Set(failures.map(({ from, to }) => `${from} ${to}`));
  const nodes = unique(failures.flatMap(({ from, to }) => [from, to])).sort();
  return { scope, nodes, affects: (from, to) => keys.has(`${from} ${to}`) };
}

/** Each pattern takes its probes away, so that a bad node does not make its peers look bad. */
function patternsAmong(pairs: readonly Pair[]): NetworkPattern[] {
  const patterns: NetworkPattern[] = [];
  let rest = pairs.filter(crosses);
  const failuresOf = (candidate: Candidate): Pair[] =>
    rest.filter((pair) => hasFailed(pair) && candidate.affects(pair.from, pair.to));
  const take = (candidate: Candidate): void => {
    const failures = failuresOf(candidate);
    if (failures.length > 0) patterns.push({ ...candidate, failures });
    rest = rest.filter(({ from, to }) => !candidate.affects(from, to));
  };
  for (const candidate of cutOff(rest)) take(candidate);
  const explained = (end: 'from' | 'to'): number => failuresOf(oneWay(rest, end)).length;
  for (const end of (['to', 'from'] as const).toSorted((a, b) => explained(b) - explained(a)))
    take(oneWay(rest, end));
  take(exactly('links', rest.filter(hasFailed)));

  const blamed = new Set(patterns.flatMap(({ scope, nodes }) => (scope.endsWith('node') ? nodes : [])));
  rest = pairs.filter((pair) => !crosses(pair) && hasFailed(pair) && !blamed.has(pair.from));
  take(exactly('within_node', rest));
  return patterns;
}

/** Takes the pairs of one family. Lost large packets are a fault of their own, among the pairs that connect at all. */
export function networkPatterns(pairs: readonly Pair[]): NetworkPattern[] {
  const isTooLarge = ({ cause }: Pair): boolean => cause === 'large_packets';
  const bySize = pairs.filter((pair) => !hasFailed(pair) || isTooLarge(pair));
  const byConnection = pairs.map((pair): Pair => (isTooLarge(pair) ? { ...pair, cause: 'none' } : pair));
  return [...patternsAmong(byConnection), ...patternsAmong(bySize)];
}

/** Takes the queries of one family, and leaves out those that the faults between nodes explain. */
export function dnsPatterns(queries: readonly Trial[], network: readonly NetworkPattern[]): Pattern[] {
  const isExplained = ({ from, to, cause }: Trial): boolean =>
    to !== undefined &&
    // These answers have crossed the network.
    !['not_listening', 'target_port', 'dns_error'].includes(cause) &&
    network.some(
      (pattern) =>
        pattern.affects(from, to) &&
        (pattern.failures[0]!.cause !== 'large_packets' || cause === 'large_packets'),
    );
  const telling = queries.filter((query) => !(hasFailed(query) && isExplained(query)));
  const failures = telling.filter(hasFailed);
  if (failures.length === 0) return [];
  const byServer = indexBy(telling, ({ address }) => [address]);
  const isDead = ({ address }: Trial): boolean => byServer.get(address)!.every(hasFailed);
  if (queries.every(hasFailed)) return [{ scope: 'dns', nodes: [], failures }];
  const toDead = failures.filter(isDead);
  const others = failures.filter((query) => !isDead(query));
  const patterns: Pattern[] = [
    { scope: 'dns_server', nodes: unique(toDead.flatMap(({ to }) => to ?? [])).sort(), failures: toDead },
    { scope: 'dns_from_node', nodes: unique(others.map(({ from }) => from)).sort(), failures: others },
  ];
  return patterns.filter((pattern) => pattern.failures.length > 0);
}
