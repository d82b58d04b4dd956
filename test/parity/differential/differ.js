// Plays one seed under kube-proxy and under veer, and compares the answers.
import { Cluster } from '../../support/parity/cluster.js';
import { generate, nodeOf } from './generate.js';
import { isAnswered } from './observe.js';
import { play } from './play.js';

/** Rewrites an answer to have veer's hairpin source, which docs/differences.md describes. */
function withVeersHairpin(answer, { client, frontend }) {
  if (frontend === 'nodePort' || nodeOf(client) === client) return answer;
  const hairpin = `${client} saw ${nodeOf(client)}`;
  const outcomes = answer.map((outcome) => (outcome === hairpin ? `${client} saw the frontend` : outcome));
  return [...new Set(outcomes)].sort();
}

const backendsIn = (answer) => answer.filter(isAnswered).map((outcome) => outcome.split(' ')[0]);

const withoutFailureKind = (answer) =>
  [...new Set(answer.map((outcome) => (isAnswered(outcome) ? outcome : 'stopped')))].sort();

/** Whether a flow reached a backend that none reached under kube-proxy. */
const passesMore = (expected, actual) =>
  backendsIn(actual).some((name) => !backendsIn(expected).includes(name));

/** The nodes that a probe's flows may cross. The router sends every frontend but a node port to n1. */
function nodesOnPath({ client, frontend, node }, { endpoints }) {
  const entry = frontend === 'nodePort' ? [client, node] : [client === 'ext' ? 'n1' : client];
  const hosts = [...entry, ...endpoints.map(({ host }) => host)].filter((host) => host !== 'ext');
  return [...new Set(hosts.map(nodeOf))];
}

async function playUnder(setting, controlPlane, rounds, options) {
  const cluster = await Cluster.start(setting, controlPlane);
  try {
    return await play(cluster, rounds, options);
  } finally {
    await cluster.lab.close();
  }
}

/** `details` is what else it takes to repeat the probe or conversation. */
function describeMismatch(round, path, expected, actual, details) {
  const { client, frontend, node, family, protocol } = path;
  const where = frontend === 'nodePort' ? `nodePort on ${node}` : frontend;
  return [
    `round ${round + 1}: ${client} to ${where}, ${protocol} over IPv${family}`,
    `  kube-proxy: ${expected.join(', ')}`,
    `  veer:       ${actual.join(', ')}`,
    `  ${JSON.stringify(details)}`,
  ].join('\n');
}

function describeRules(round, { away }, { listings, errors }) {
  const lines = Object.entries(listings).flatMap(([node, listing]) => [
    ...listing.map((line) => `  ${node}: ${line}`),
    ...errors[node].map(({ problem }) => `  ${node}: doctor: ${problem}`),
  ]);
  return [`the rules of round ${round + 1}${away ? `, with the agents ${away}` : ''}:`, ...lines].join('\n');
}

const noFlows = () => ({ all: 0, tcp: 0, udp: 0 });

const count = (counts, key) => (counts[key] = (counts[key] ?? 0) + 1);

function compareProbes(report, proxy, round, { services, probes, rules }, [references, results]) {
  let differs = false;
  for (const [index, probe] of probes.entries()) {
    const [reference, result] = [references.probes[index], results.probes[index]];
    count(report.kinds, reference.answer.some(isAnswered) ? 'answered' : reference.answer[0]);
    report.flows.kubeProxy += reference.flows;
    report.flows.veer += result.flows;
    if (rules) report.rules.probes++;
    if (rules && !reference.answer.includes(references.unruled[index])) report.rules.changed++;
    const expected = proxy === 'veer' ? withVeersHairpin(reference.answer, probe) : reference.answer;
    // A rule that needs a hairpin in conntrack gives it kube-proxy's source.
    const actual = proxy === 'veer' && rules ? withVeersHairpin(result.answer, probe) : result.answer;
    if (String(expected) === String(actual)) continue;

    // A flow that is stopped in any case may meet a rule before or after the proxy's own refusal.
    if (rules && String(withoutFailureKind(expected)) === String(withoutFailureKind(actual))) {
      report.rules.stoppedOtherwise++;
      continue;
    }

    differs = true;
    const service = services[probe.service];
    const leaks = rules && passesMore(expected, actual);
    const bearsOn = (node, { problem }) => node === probe.client || !problem.includes("the node's own flows");
    const isReported =
      rules &&
      !leaks &&
      nodesOnPath(probe, service).some((node) => results.errors[node].some((error) => bearsOn(node, error)));
    const details = { to: result.to, sourcePorts: probe.half, ...service };
    const text = describeMismatch(round, probe, reference.answer, result.answer, details);
    if (leaks) report.rules.leaks++;
    if (isReported && /^n\d$/.test(probe.client)) report.rules.reportedOfNodes++;
    if (isReported) report.reported.push(text);
    else report.mismatches.push(leaks ? `LEAK in ${text}` : text);
  }
  if (differs && rules) report.listings.push(describeRules(round, rules, results));
}

function compareConversations(report, round, { conversations, renumberings }, plays) {
  for (const [index, conversation] of conversations.entries()) {
    const [reference, result] = plays.map((play) => play.conversations[index]);
    count(report.outcomes, `${conversation.kind}: ${reference}`);
    if (reference === result) continue;
    const details = { ...conversation, renumberings };
    report.mismatches.push(describeMismatch(round, conversation, [reference], [result], details));
  }
}

function countRules({ rules: counts, translated, cached }, { rules }, results) {
  const kind = rules ? (rules.away ? 'away' : 'withRules') : 'withoutRules';
  translated[kind] += results.translated;
  for (const [which, flows] of Object.entries(results.cached)) cached[kind][which] += flows;
  if (!rules) return;
  counts.rulesets += Object.values(rules.rulesets).filter((ruleset) => ruleset.length > 0).length;
  counts.withErrors += Object.values(results.errors).filter((errors) => errors.length > 0).length;
}

/**
 * With `proxy: 'nftables'`, kube-proxy plays in veer's place too, which shows what differs by chance. Resolves to:
 *
 * - `mismatches`: the differences that fail the test, as text.
 * - `reported`: differences on a path where `veer doctor` reported an error. None of them passes what kube-proxy blocks.
 * - `listings`: the rules of each round that has a difference.
 * - `kinds`: how many probes were answered, refused and dropped. `outcomes`: the conversations by kind and outcome.
 * - `rules`: the `probes` under rules, how many of them the rules `changed`, and the `leaks` among the mismatches;
 *   `stoppedOtherwise`, those that one proxy refuses and the other drops;
 *   `reportedOfNodes`, the reported differences whose client is a node; the `rulesets`, and those `withErrors`.
 * - `flows`: how many each play opened. `translated`: how many of the second play's went through conntrack.
 * - `cached`: how many of them began under a cached verdict, as `play` counts them.
 */
export async function differ({ controlPlane, proxy = 'veer', flavour, mode, onRound, ...size }) {
  const rounds = generate(size);
  const references = await playUnder({ proxy: 'nftables', flavour }, controlPlane, rounds, { onRound });
  const results = await playUnder({ proxy, flavour, mode }, controlPlane, rounds, { references, onRound });

  const report = {
    mismatches: [],
    reported: [],
    listings: [],
    kinds: {},
    outcomes: {},
    rules: {
      probes: 0,
      changed: 0,
      leaks: 0,
      stoppedOtherwise: 0,
      reportedOfNodes: 0,
      rulesets: 0,
      withErrors: 0,
    },
    flows: { kubeProxy: 0, veer: 0 },
    translated: { withRules: 0, away: 0, withoutRules: 0 },
    cached: { withRules: noFlows(), away: noFlows(), withoutRules: noFlows() },
  };
  for (const [number, round] of rounds.entries()) {
    const plays = [references[number], results[number]];
    compareProbes(report, proxy, number, round, plays);
    compareConversations(report, number, round, plays);
    countRules(report, round, results[number]);
  }
  return report;
}
