// Runs behaviours in one lab, under one proxy.
import { Cluster } from '../support/parity/cluster.js';
import { limiter } from '../support/concurrency.js';
import { proxyOptions } from '../support/parity/modes.js';
import { Trial, underVeer } from '../support/parity/trial.js';
import { applicable } from './selection.js';

/** Enough behaviours to overlap their waits. One process plays every client and backend, and could not keep up with more. */
const AT_ONCE = 12;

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
 * Runs those of the `behaviours` that apply to one `{ proxy, flavour, mode }`, and fails if none does.
 * `report(name, run)` calls `run` and deals with its result or failure.
 * Resolves to the number of flows that began under a cached verdict.
 */
export async function runSuite(setting, { controlPlane, behaviours, report }) {
  const chosen = applicable(behaviours, { ...setting, families: controlPlane.families });
  if (chosen.length === 0) throw new Error(`no selected behaviour applies to ${JSON.stringify(setting)}`);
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
