// Puts the patterns of a check into words, with the causes that a few of their probes show.
import { mtuFix, overlayOf } from '../../cli/probe/causes.js';
import type { Diagnosis, Probe } from '../../cli/probe/report.js';
import { FAMILIES, familyOf, type Family } from '../../support/address.js';
import { unique } from '../../support/group.js';
import { listOf } from '../../support/words.js';
import { dnsPatterns, networkPatterns, type Pattern } from './patterns.js';
import type { CheckFinding, Pair, Scope, Trial } from './report.js';

const MOST_CAUSES = 3;
/** Each second probe waits for its silence, and they run one at a time. */
const MOST_SECOND_PROBES = 6;

/** Probes again, with a listener on the backend's node. Resolves to undefined if that cannot be done. */
export type ProbeAgain = (trial: Trial) => Promise<Diagnosis | undefined>;

const isReverseOf = (a: Trial, b: Trial): boolean =>
  a !== b && a.from === b.to && a.to === b.from && a.family === b.family;

/** The patterns of each family. One that both families show counts once. */
function patternsOf(pairs: readonly Pair[], queries: readonly Trial[]): Pattern[] {
  const merged = new Map<string, Pattern>();
  for (const family of FAMILIES) {
    const isOfFamily = (trial: Trial): boolean => trial.family === family;
    const network = networkPatterns(pairs.filter(isOfFamily));
    for (const { scope, nodes, failures } of [
      ...network,
      ...dnsPatterns(queries.filter(isOfFamily), network),
    ]) {
      const key = JSON.stringify([scope, nodes, unique(failures.map(({ cause }) => cause)).sort()]);
      merged.set(key, { scope, nodes, failures: [...(merged.get(key)?.failures ?? []), ...failures] });
    }
  }
  return [...merged.values()];
}

/** One failure for each cause, the most telling first. A silence comes with its reverse, which shows the direction. */
function examplesOf({ failures }: Pattern): Trial[] {
  const rank = ({ cause }: Trial): number =>
    cause === 'overlay_address' ? 0 : cause === 'left_unanswered' ? 2 : 1;
  const sorted = failures.toSorted((a, b) => rank(a) - rank(b));
  const examples = unique(sorted.map(({ cause }) => cause))
    .slice(0, MOST_CAUSES)
    .map((cause) => sorted.find((each) => each.cause === cause)!);
  const [first] = examples as [Trial];
  const reverse = first.cause === 'left_unanswered' && failures.find((each) => isReverseOf(each, first));
  return reverse ? [first, reverse] : examples;
}

function linksOf(failures: readonly Trial[]): string {
  const keys = new Set(failures.map(({ from, to }) => `${from} ${to}`));
  const links = [...keys].flatMap((key) => {
    const [from, to] = key.split(' ') as [string, string];
    if (!keys.has(`${to} ${from}`)) return `from ${from} to ${to}`;
    return from < to ? `between ${from} and ${to}` : [];
  });
  return listOf(links);
}

function whereOf({ scope, nodes, failures }: Pattern): string {
  const named = listOf(nodes);
  const places: Partial<Record<Scope, string>> = {
    everywhere: 'between all nodes',
    partition: `between the group of ${named} and the other nodes`,
    node: `to and from ${named}`,
    from_node: `from ${named} to other nodes`,
    to_node: `from other nodes to ${named}`,
    within_node: `from a pod to itself on ${named}`,
  };
  return places[scope] ?? linksOf(failures);
}

const largestIn = (failures: readonly Trial[]): number =>
  failures.reduce((least, { size }) => Math.min(least, size?.largest ?? least), Infinity);

function headlineOf(pattern: Pattern, over: string): string {
  const { scope, nodes, failures } = pattern;
  if (scope === 'dns') return `Cluster DNS is down${over}: no server answers any node.`;
  if (scope === 'dns_from_node') return `Queries to cluster DNS${over} fail from ${listOf(nodes)}.`;
  if (scope === 'dns_server') {
    const servers = unique(failures.map(({ address, to }) => (to ? `${address} on ${to}` : address)));
    return `Cluster DNS fails at ${listOf(servers)}.`;
  }
  if (failures[0]!.cause !== 'large_packets') return `Connections${over} fail ${whereOf(pattern)}.`;
  return `Large packets${over} are lost ${whereOf(pattern)}. The largest that always passes has ${largestIn(failures)} bytes.`;
}

/** What the examples add to the headline. */
function inferenceOf({ scope, failures }: Pattern, examples: readonly Trial[]): string | undefined {
  const [first, second] = examples as [Trial, Trial?];
  if (first.cause === 'overlay_address') {
    const own = failures.filter(({ cause }) => cause === 'overlay_address');
    const addresses = unique(own.flatMap(({ tunnel }) => tunnel?.destination ?? []));
    const senders = unique(own.map(({ from }) => from));
    return (
      `The overlay sends other nodes' traffic to ${listOf(addresses)}, which is the sender's own address on ${listOf(senders)}.` +
      ' It runs on a NAT adapter, which has the same address on every node.'
    );
  }
  if (
    second?.cause === 'reply_lost' &&
    isReverseOf(first, second) &&
    !['reply_lost', 'left_unanswered'].includes(first.cause)
  )
    return `Packets pass from ${second.from} to ${second.to}, but not from ${first.from} to ${first.to}.`;
  // A drop behind the tunnel, as by a NetworkPolicy, is just as silent at first.
  const stopsTunnel = ({ cause, tunnel, drop }: Trial): boolean =>
    tunnel !== undefined && (cause === 'never_arrived' || drop?.hook !== undefined);
  if (scope === 'everywhere' && examples.every(stopsTunnel))
    return `Something blocks ${overlayOf(first.tunnel!)}.`;
}

/** Whether the backend's node may know more. Even a refusal may come from its firewall. */
const mayLieFar = ({ from, to, on, cause }: Trial): boolean =>
  to !== from && on !== from && cause !== 'large_packets' && cause !== 'dns_error';

function evidenceOf({ from, to, address, message }: Trial, { scope }: Pattern): string {
  return `From ${from} to ${scope.startsWith('dns') ? address : to}: ${message}`;
}

/** `families` are those that were probed. A finding names its family only if the other one is free of it. */
export async function findingsOf(
  { pairs, dns, families }: { pairs: readonly Pair[]; dns: readonly Trial[]; families: readonly Family[] },
  probeAgain: ProbeAgain,
): Promise<CheckFinding[]> {
  const findings: CheckFinding[] = [];
  let secondProbes = 0;
  for (const pattern of patternsOf(pairs, dns)) {
    const examples: Trial[] = [];
    for (const trial of examplesOf(pattern)) {
      const again =
        mayLieFar(trial) && secondProbes++ < MOST_SECOND_PROBES ? await probeAgain(trial) : undefined;
      const passing = {
        message: `${trial.message} A second probe was answered, so the loss comes and goes.`,
      };
      examples.push({ ...trial, ...(again?.cause === 'none' ? passing : again) });
    }
    // A lost reply is the other direction's fault, seen from the wrong end.
    examples.sort((a, b) => Number(a.cause === 'reply_lost') - Number(b.cause === 'reply_lost'));
    const { scope, nodes, failures } = pattern;
    const own = unique(failures.map(({ family }) => family));
    const probed = scope.startsWith('dns') ? unique(dns.map(({ family }) => family)) : families;
    const headline = headlineOf(pattern, own.length < probed.length ? ` over ${own[0]}` : '');
    const inference = inferenceOf(pattern, examples);
    findings.push({
      scope,
      nodes,
      families: own,
      problem: inference ? `${headline} ${inference}` : headline,
      cause: examples[0]!.cause,
      evidence: examples.map((example) => evidenceOf(example, pattern)),
      fix: examples[0]!.cause === 'large_packets' ? mtuFix(largestIn(failures)) : examples[0]!.fix,
    });
  }
  return findings;
}

/** Takes each node's probe of DNS that veer itself turned away, as it does when no server is ready. */
export function unservedDnsFindings(
  unserved: ReadonlyMap<string, Probe>,
  dns: readonly Trial[],
): CheckFinding[] {
  const nodes = [...unserved.keys()].sort();
  const probe = unserved.get(nodes[0] ?? '');
  if (!probe) return [];
  const isDown = dns.length === 0;
  return [
    {
      scope: isDown ? 'dns' : 'dns_from_node',
      nodes: isDown ? [] : nodes,
      families: unique([...unserved.values()].map(({ destination }) => familyOf(destination.address))),
      problem: isDown
        ? 'Cluster DNS is down: no query reaches a server.'
        : `Queries to cluster DNS fail from ${listOf(nodes)}.`,
      evidence: [`From ${nodes[0]}: ${probe.summary}`],
      fix:
        probe.explanation?.reason === 'no_backend'
          ? 'see "kubectl -n kube-system get pods -l k8s-app=kube-dns"'
          : probe.fix || 'run "kubectl veer doctor"',
    },
  ];
}
