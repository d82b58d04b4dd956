// Plays generated rounds under one proxy and records the outcome of each probe.
import assert from 'node:assert/strict';
import { objects } from '../../lab/index.js';
import { combinations, each } from '../../support/concurrency.js';
import { cachesVerdicts } from '../../support/parity/modes.js';
import { Conversations } from './conversations.js';
import { Firewalls } from './firewalls.js';
import { observe, observeCached, observeOnce, observeUnderRules } from './observe.js';

const SKIP_LABEL = 'service.kubernetes.io/service-proxy-name';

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

/** Changes one Service from `present`, an earlier result of this function, to `wanted`. */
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

/**
 * Gives each round's `{ probes, conversations, translated }`: `{ answer, flows }` for each probe, each conversation's
 * outcome, and the number of flows that conntrack translated. A round with rules has `listings` and `errors` too, and
 * `unruled`, the outcome of one flow of each probe before the rules came in the first play.
 * `cached` counts the flows that began under a cached verdict, in a round with rules only on the nodes that have some:
 * `all`, and of those in quick succession `tcp` and `udp`.
 * `references` is the result of an earlier play.
 */
export async function play(cluster, rounds, { references, onRound }) {
  const conversations = rounds.some(({ rules }) => !rules) && (await Conversations.start(cluster));
  const firewalls = await Firewalls.start(cluster);
  let present = [];

  async function changeServices({ services }) {
    present = await each(services, (wanted, index) => apply(cluster.lab, present[index], wanted));
    await cluster.settled();
  }

  /** With the agents away there is no lease, so a succession would be like any other flows. */
  const alsoCached = (round, probes, options) =>
    cachesVerdicts(cluster.setting) && !round.rules?.away
      ? observeCached(cluster, present, round.probes, probes, options)
      : { probes };

  /** Silence does not prove a drop, so veer or a router must have counted a packet for each silent probe. */
  async function countingDrops(sample) {
    const before = await firewalls.countDrops();
    const results = await sample();
    if (before === undefined) return results;
    const counted = (await firewalls.countDrops()) - before;
    const silent = results.filter(({ answer }) => answer.includes('dropped')).length;
    assert.ok(counted >= silent, `${silent} probes were silent, but only ${counted} drops were counted`);
    return results;
  }

  async function withConversations(round, reference) {
    await firewalls.read();
    const before = cluster.untrackedFlows();
    // The changes and the probes fill the silence that the conversations need.
    const finish = await conversations.begin(round);
    await changeServices(round);
    const sampled = await countingDrops(() => observe(cluster, present, round.probes, reference?.probes));
    const { probes, cached } = await alsoCached(round, sampled);
    const outcomes = await finish();
    return { probes, conversations: outcomes, cached: { ...cached, all: cluster.untrackedFlows() - before } };
  }

  async function withRules(round, reference) {
    await changeServices(round);
    const unruled = reference?.unruled ?? (await observeOnce(cluster, present, round.probes));
    const services = present.map(({ service }) => service);
    const nodes = cluster.lab.nodes.filter(({ name }) => round.rules.rulesets[name].length > 0);
    async function probe() {
      const before = cluster.untrackedFlows(nodes);
      const sampled = await observeUnderRules(cluster, present, round.probes, unruled, reference?.probes);
      const { probes, cached } = await alsoCached(round, sampled, { unruled, nodes });
      return { probes, cached: { ...cached, all: cluster.untrackedFlows(nodes) - before } };
    }
    return { ...(await firewalls.under(round.rules, services, probe)), unruled, conversations: [] };
  }

  const observations = [];
  for (const [number, round] of rounds.entries()) {
    const observed = await (round.rules ? withRules : withConversations)(round, references?.[number]);
    // The lab waits for no proxy that has exited, and its old state would show only as differences.
    for (const { name, proxy } of cluster.lab.nodes)
      assert.ok(proxy.running, `the proxy of ${name} exited in round ${number + 1}:\n${proxy.logs}`);
    observations.push({ ...observed, translated: await firewalls.countTranslated() });
    onRound?.(cluster.setting.proxy, number + 1, rounds.length);
  }
  return observations;
}
