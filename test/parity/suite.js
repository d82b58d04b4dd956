import { behaviours as addresses } from './behaviours/addresses.js';
import { behaviours as affinity } from './behaviours/affinity.js';
import { behaviours as devices } from './behaviours/devices.js';
import { behaviours as endpoints } from './behaviours/endpoints.js';
import { behaviours as errors } from './behaviours/errors.js';
import { behaviours as firewall } from './behaviours/firewall.js';
import { behaviours as flows } from './behaviours/flows.js';
import { behaviours as lifetimes } from './behaviours/lifetimes.js';
import { behaviours as netfilter } from './behaviours/netfilter.js';
import { behaviours as packets } from './behaviours/packets.js';
import { behaviours as policies } from './behaviours/policies.js';
import { behaviours as reordering } from './behaviours/reordering.js';
import { behaviours as routing } from './behaviours/routing.js';
import { behaviours as services } from './behaviours/services.js';
import { behaviours as tuples } from './behaviours/tuples.js';
import { behaviours as verdicts } from './behaviours/verdicts.js';
import { Cluster } from '../support/parity/cluster.js';
import { limiter } from '../support/concurrency.js';
import { proxyOptions } from '../support/parity/modes.js';
import { Trial, underVeer } from '../support/parity/trial.js';

/** Enough to fill the waits. One process plays every client and backend, and more would make it fall behind. */
const AT_ONCE = 12;

export const BEHAVIOURS = [
  // These mostly wait, so they start first and the others run meanwhile.
  lifetimes,
  ...[policies, endpoints, services, addresses, affinity, flows],
  ...[tuples, packets, reordering, errors, netfilter, firewall, routing, devices, verdicts],
].flat();

async function dropCounters({ nodes }) {
  const counted = async (node) =>
    ((await node.metrics()).match(/^veer_\w*drop.* [1-9]\d*$/gm) ?? []).map((line) => `${node.name} ${line}`);
  return (await Promise.all(nodes.map(counted))).flat().join('\n');
}

/** Resolves to the deliberate differences that the behaviour met. */
async function attempt(cluster, { run, restart }) {
  const { lab, setting } = cluster;
  const trial = new Trial(cluster);
  try {
    if (restart) {
      await lab.useProxy(setting.proxy, { nodes: [lab.n1], ...proxyOptions(setting, restart(lab)) });
    }
    await run(trial, lab);
    return [...trial.differences];
  } catch (error) {
    if (underVeer(setting)) error.drops = await dropCounters(lab).catch(({ message }) => message);
    throw error;
  } finally {
    await trial.finish();
  }
}

/**
 * Runs the behaviours that `select` takes, under one `{ proxy, flavour, mode }`.
 * `report(name, run)` calls `run` and deals with its result or failure.
 * Resolves to the number of flows that began under a cached verdict.
 */
export async function runSuite(setting, { controlPlane, select, report }) {
  const applies = ({ when }) => when?.({ ...setting, families: controlPlane.families }) ?? true;
  const chosen = BEHAVIOURS.filter(select).filter(applies);
  const cluster = await Cluster.start(setting, controlPlane);
  const run = (behaviour) => report(behaviour.name, () => attempt(cluster, behaviour));
  try {
    const together = chosen.filter(({ alone, restart }) => !alone && !restart);
    const inTurn = limiter(AT_ONCE);
    await Promise.all(together.map((behaviour) => inTurn(() => run(behaviour))));
    for (const behaviour of chosen.filter(({ alone }) => alone)) await run(behaviour);
    for (const behaviour of chosen.filter(({ restart }) => restart)) await run(behaviour);
    return cluster.untrackedFlows();
  } finally {
    await cluster.lab.close();
  }
}
