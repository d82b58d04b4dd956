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

function describeMismatch(round, service, probe, expected, actual) {
  const { client, frontend, node, family, protocol } = probe;
  const where = frontend === 'nodePort' ? `nodePort on ${node}` : frontend;
  return [
    `round ${round + 1}: ${client} to ${where}, ${protocol} over IPv${family}`,
    `  kube-proxy: ${expected.join(', ')}`,
    `  veer:       ${actual.join(', ')}`,
    `  ${JSON.stringify(service)}`,
  ].join('\n');
}

/** Resolves to `{ mismatches, kinds, flows }`. `kinds` counts the probes that were answered, refused and dropped. */
export async function differ({ controlPlane, flavour, mode, onRound, ...size }) {
  const rounds = generate(size);
  const references = await playUnder({ proxy: 'nftables', flavour }, controlPlane, rounds, { onRound });
  const results = await playUnder({ proxy: 'veer', flavour, mode }, controlPlane, rounds, {
    references,
    onRound,
  });

  const report = { mismatches: [], kinds: {}, flows: { kubeProxy: 0, veer: 0 } };
  for (const [round, { services, probes }] of rounds.entries()) {
    for (const [index, probe] of probes.entries()) {
      const [reference, result] = [references[round][index], results[round][index]];
      const kind = isAnswered(reference.answer[0]) ? 'answered' : reference.answer[0];
      report.kinds[kind] = (report.kinds[kind] ?? 0) + 1;
      report.flows.kubeProxy += reference.flows;
      report.flows.veer += result.flows;
      if (String(expectedOfVeer(reference.answer, probe)) === String(result.answer)) continue;
      report.mismatches.push(
        describeMismatch(round, services[probe.service], probe, reference.answer, result.answer),
      );
    }
  }
  return report;
}
