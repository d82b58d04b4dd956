// Plays one seed under kube-proxy and under veer, and compares the answers.
import { Cluster } from '../cluster.js';
import { generate } from './generate.js';
import { isAnswered, play } from './play.js';

const NODE_OF = { a1: 'n1', b1: 'n2' };

/** kube-proxy's answer, with the deliberate differences of docs/differences.md applied. */
function expectedOfVeer(answer, { client, frontend }) {
  if (frontend === 'nodePort') return answer;
  const hairpin = `${client} saw ${NODE_OF[client]}`;
  return answer.map((outcome) => (outcome === hairpin ? `${client} saw the frontend` : outcome)).sort();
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

const count = (counts, key) => (counts[key] = (counts[key] ?? 0) + 1);

/**
 * Resolves to `{ mismatches, kinds, outcomes, flows }`. `kinds` counts the probes that were answered, refused and
 * dropped, and `outcomes` the conversations by kind and outcome. With `proxy: 'nftables'`, kube-proxy plays in veer's
 * place too, which shows what differs by chance.
 */
export async function differ({ controlPlane, proxy = 'veer', flavour, mode, onRound, ...size }) {
  const rounds = generate(size);
  const references = await playUnder({ proxy: 'nftables', flavour }, controlPlane, rounds, { onRound });
  const results = await playUnder({ proxy, flavour, mode }, controlPlane, rounds, { references, onRound });

  const report = { mismatches: [], kinds: {}, outcomes: {}, flows: { kubeProxy: 0, veer: 0 } };
  for (const [round, { services, probes, conversations, renumberings }] of rounds.entries()) {
    for (const [index, probe] of probes.entries()) {
      const [reference, result] = [references, results].map((play) => play[round].probes[index]);
      count(report.kinds, isAnswered(reference.answer[0]) ? 'answered' : reference.answer[0]);
      report.flows.kubeProxy += reference.flows;
      report.flows.veer += result.flows;
      const expected = proxy === 'veer' ? expectedOfVeer(reference.answer, probe) : reference.answer;
      if (String(expected) === String(result.answer)) continue;
      report.mismatches.push(
        describeMismatch(round, probe, reference.answer, result.answer, services[probe.service]),
      );
    }
    for (const [index, conversation] of conversations.entries()) {
      const [reference, result] = [references, results].map((play) => play[round].conversations[index]);
      count(report.outcomes, `${conversation.kind}: ${reference}`);
      if (reference === result) continue;
      const details = { ...conversation, renumberings };
      report.mismatches.push(describeMismatch(round, conversation, [reference], [result], details));
    }
  }
  return report;
}
