// Plays generated rounds under one proxy and writes down what each probe meets.
import { objects } from '../../lab/index.js';
import { PATIENCE } from '../cluster.js';
import { combinations, each } from '../concurrency.js';
import { frontendsOf } from '../targets.js';
import { Conversations } from './conversations.js';

const SKIP_LABEL = 'service.kubernetes.io/service-proxy-name';
/** By the number of backends seen, the flows after which the odds of one more are below one in ten million. */
const FLOWS_TO_BE_SURE = [1, 24, 40, 57];
/** Flows that a probe opens at least, when the answer of the other proxy is known. */
const FLOWS_TO_CONFIRM = 6;
/** With nothing to go by, silence has to last this long. */
const SILENCE = 3000;

const portsOf = ({ protocols, port }) => protocols.map((protocol) => ({ protocol, port, targetPort: 8080 }));

function slicesOf(lab, wanted) {
  return combinations(lab.families, [0, 1]).map(([family, number]) => {
    const endpoints = wanted.endpoints
      .filter(({ slice }) => slice === number)
      .map(({ host, ...state }) => {
        const { ip, node = lab[host] } = lab[host];
        return { ...state, slice: undefined, address: ip[family], nodeName: node.name };
      });
    const ports = objects.slicePorts(portsOf(wanted));
    return objects.endpointSlice(wanted.name, {
      name: `${wanted.name}-${family}-${number}`,
      family,
      ports,
      endpoints,
    });
  });
}

/** Takes the Service in one place from `present`, as this function returned it, to `wanted`. */
async function apply(lab, present, wanted) {
  if (present?.wanted === wanted) return present;
  let service = present?.service;
  if (present?.wanted.name !== wanted.name) {
    if (present)
      await Promise.all([
        service.delete(),
        each(slicesOf(lab, present.wanted), (slice) => lab.api.delete(slice)),
      ]);
    service = await lab.service(wanted.name, {
      type: wanted.type,
      ports: portsOf(wanted),
      externalIPs: true,
    });
  }
  const balanced = wanted.type === 'LoadBalancer';
  await service.patch({
    metadata: { labels: { [SKIP_LABEL]: wanted.skipped ? 'other' : null } },
    spec: {
      internalTrafficPolicy: wanted.internal,
      externalTrafficPolicy: wanted.external,
      loadBalancerSourceRanges: balanced ? wanted.ranges : null,
    },
  });
  if (balanced) {
    await service.setIngress(
      Object.values(service.loadBalancerIP).map((ip) => ({ ip, ipMode: wanted.ipMode })),
    );
  }
  await each(slicesOf(lab, wanted), (slice) => lab.api.put(slice));
  return { service, wanted };
}

/** The name of whoever has the address that a backend saw. */
async function ownerOf(cluster, { client, family }, source, frontend) {
  if (source === cluster.lab[client].ip[family]) return client;
  const nodes = await cluster.nodesWith(source);
  if (nodes.length > 0) return nodes.includes(client) ? client : nodes.join(' or ');
  return source === frontend ? 'the frontend' : source;
}

/** Opens one flow, and gives its outcome: "b1 saw c1", "refused" and so on. */
async function openFlow(cluster, service, probe, options) {
  const { client, family, protocol } = probe;
  const { ip, port } = frontendsOf(service, cluster.lab[probe.node])[probe.frontend];
  const result = await cluster.probe(cluster.lab[client], ip[family], port, {
    protocol,
    reset: true,
    ...options,
  });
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

async function observe(cluster, present, probes, references) {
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

/**
 * Gives each round's `{ probes, conversations }`: `{ answer, flows }` for each probe, and each conversation's outcome.
 * `references` is that of an earlier play.
 */
export async function play(cluster, rounds, { references, onRound }) {
  const conversations = await Conversations.start(cluster);
  const observations = [];
  let present = [];
  for (const [number, round] of rounds.entries()) {
    // The changes and the probes fill the silence that the conversations need.
    const finish = await conversations.begin(round);
    present = await each(round.services, (wanted, place) => apply(cluster.lab, present[place], wanted));
    await cluster.settled();
    const probes = await observe(cluster, present, round.probes, references?.[number].probes);
    observations.push({ probes, conversations: await finish() });
    onRound?.(cluster.setting.proxy, number + 1, rounds.length);
  }
  return observations;
}
