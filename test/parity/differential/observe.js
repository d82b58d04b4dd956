// Finds each probe's answer: the distinct outcomes of enough flows to have seen them all.
import { probeFirstPacket } from '../../support/firewall/first-packet.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { each, range } from '../../support/concurrency.js';
import { frontendsOf } from '../../support/parity/targets.js';
import { isUsable, nodeOf } from './generate.js';
import { openInSuccession } from './successions.js';

/** By the number of backends seen, the flows after which the odds of one more are below one in ten million. */
const FLOWS_TO_BE_SURE = [1, 24, 40, 57];
/** Flows that a probe opens at least, when the answer of the other proxy is known. */
const FLOWS_TO_CONFIRM = 6;
/** How long a flow must stay silent when the other proxy's answer is not known. */
const SILENCE = 3000;

/** The name of whoever has the address that a backend saw. */
async function ownerOf(cluster, { client, family }, source, frontend) {
  if (source === cluster.lab[client].ip[family]) return client;
  const nodes = await cluster.nodesWith(source);
  if (nodes.length > 0) return nodes.includes(client) ? client : nodes.join(' or ');
  return source === frontend ? 'the frontend' : source;
}

/** Opens one flow, and gives its outcome: "b1 saw c1", "refused" and so on. */
async function openFlow(
  cluster,
  service,
  probe,
  { firstPacket = false, half = probe.half, ...options } = {},
) {
  const { client, family, protocol } = probe;
  const { ip, port } = frontendsOf(service, cluster.lab[probe.node])[probe.frontend];
  const host = cluster.lab[client];
  // The socket hooks pass over a bound socket, so a node's TCP chooses its own port, which no rule names.
  const isBound = protocol === 'udp' || !cluster.lab.nodes.includes(host);
  const sourcePort = isBound ? cluster.cacheablePort(host, half) : undefined;
  const flow = [host, ip[family], port, { protocol, reset: true, sourcePort, ...options }];
  const result = await (firstPacket ? probeFirstPacket(cluster, ...flow) : cluster.probe(...flow));
  if (!result.backend) return result;
  const peer = result.peer === ip[family] && result.peerPort === port ? '' : ` from ${result.peer}`;
  return `${result.backend} saw ${await ownerOf(cluster, probe, result.source, ip[family])}${peer}`;
}

export const isAnswered = (outcome) => outcome.includes(' saw ');

/** Opens more flows until it knows the answer: their sorted distinct outcomes. */
async function sample(cluster, { service, wanted }, probe, first, reference) {
  const seen = new Set([first]);
  let flows = 1;
  const isEnough = () =>
    ![...seen].every(isAnswered) ||
    seen.size >= wanted.endpoints.length ||
    flows >= (reference?.length === seen.size ? FLOWS_TO_CONFIRM : FLOWS_TO_BE_SURE[seen.size]);
  for (; !isEnough(); flows++) seen.add(await openFlow(cluster, service, probe));
  return { answer: [...seen].sort(), flows };
}

/** Gives `{ answer, flows }` for each probe. `references` is what an earlier play gave. */
export async function observe(cluster, present, probes, references) {
  // The first flows have the lab to themselves, so that silence means a drop.
  const firsts = await each(probes, (probe, index) => {
    const expected = references?.[index].answer[0];
    const timeout = !expected ? SILENCE : expected === 'dropped' ? cluster.silence : PATIENCE;
    return openFlow(cluster, present[probe.service].service, probe, { slow: true, timeout });
  });
  return each(probes, (probe, index) =>
    sample(cluster, present[probe.service], probe, firsts[index], references?.[index].answer),
  );
}

/** The outcome of one flow of each probe. */
export const observeOnce = (cluster, present, probes) =>
  each(probes, (probe) => openFlow(cluster, present[probe.service].service, probe, { firstPacket: true }));

/** At most how many backends a probe's flows can get. `unruled` is the outcome of one of them without rules. */
function mostBackends({ endpoints, internal }, { frontend }, unruled) {
  if (!isAnswered(unruled)) return 1;
  const usable = endpoints.filter(isUsable);
  const local = ['n1', 'n2'].map((node) => usable.filter(({ host }) => nodeOf(host) === node).length);
  const anywhere = usable.filter(({ ready }) => ready).length || usable.length;
  return Math.max(1, ...local, frontend === 'clusterIP' && internal === 'Local' ? 0 : anywhere);
}

/**
 * Rules may stop the flows to one backend and pass those to another, so a failure does not end the search.
 * kube-proxy's random masquerade port is now and then one that a rule names, so under kube-proxy an outcome must come twice.
 */
async function sampleUnderRules(cluster, { service, wanted }, probe, unruled, reference) {
  const backends = mostBackends(wanted, probe, unruled);
  const least = cluster.setting.proxy === 'veer' ? 1 : 2;
  const outcomes = [];
  const open = () => openFlow(cluster, service, probe, { firstPacket: true });
  const openUpTo = async (flows) => outcomes.push(...(await each(range(flows - outcomes.length), open)));
  const isSure = (outcome) => outcomes.filter((other) => other === outcome).length >= least;
  const seen = () => [...new Set(outcomes)].sort();

  await openUpTo(backends === 1 ? 2 : FLOWS_TO_CONFIRM * (backends - 1));
  const isWhole = seen().length === backends || String(seen()) === String(reference);
  if (!isWhole || !seen().every(isSure)) await openUpTo(FLOWS_TO_BE_SURE[Math.max(1, backends - 1)]);
  const { ip, port } = frontendsOf(service, cluster.lab[probe.node])[probe.frontend];
  return { answer: seen().filter(isSure), flows: outcomes.length, to: `${ip[probe.family]} port ${port}` };
}

/** Like `observe`, for a round with rules. Each result has `to` too, the frontend as the rules name it. */
export const observeUnderRules = (cluster, present, probes, unruled, references) =>
  each(probes, (probe, index) =>
    sampleUnderRules(cluster, present[probe.service], probe, unruled[index], references?.[index].answer),
  );

/**
 * Adds to each probe's result what its flows meet in quick succession, if they have a backend when no rule is loaded.
 * Gives `{ probes, cached }`. Flows under rules come with `unruled`, and `nodes` are those whose cached flows count.
 */
export async function observeCached(cluster, present, probes, results, { unruled, nodes } = {}) {
  const successions = probes.flatMap((probe, index) => {
    const { service, wanted } = present[probe.service];
    const outcome = unruled?.[index] ?? results[index].answer[0];
    const open = (half) => openFlow(cluster, service, probe, { half, firstPacket: Boolean(unruled) });
    return isAnswered(outcome) ? { index, probe, backends: mostBackends(wanted, probe, outcome), open } : [];
  });
  const { outcomes, cached } = await openInSuccession(cluster, successions, nodes);
  const merged = [...results];
  for (const [at, { index }] of successions.entries()) {
    const { answer, flows } = results[index];
    const all = [...new Set([...answer, ...outcomes[at]])].sort();
    merged[index] = { ...results[index], answer: all, flows: flows + 2 * outcomes[at].length };
  }
  return { probes: merged, cached };
}
