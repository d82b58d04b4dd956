// Opens each probe's flows once more, so close together that veer caches netfilter's verdict on them.
import { setTimeout as sleep } from 'node:timers/promises';
import { each, limiter, range } from '../../support/concurrency.js';
import { otherHalf } from '../../support/parity/ports.js';
import { PROTOCOLS } from '../../support/parity/trial.js';

/** Few enough that a probe's second wave comes well within the life of a verdict. */
const AT_ONCE = 4;
/** A wave that has not been answered by then holds up no other. */
const WAVE_MS = 15;
/** In each wave. A backend then gets a flow of both in three cases out of four, or more. */
const FLOWS_PER_BACKEND = 2;

/**
 * `successions` are `{ probe, backends, open }`, where `open(half)` gives the outcome of a flow from that half of the
 * source ports. A first wave from the probe's other half leaves the verdicts, which a rule about source ports must
 * keep from the second. Gives the second waves' `outcomes`, and by protocol how many flows were `cached` on `nodes`.
 */
export async function openInSuccession(cluster, successions, nodes) {
  const inTurn = limiter(AT_ONCE);
  const waves = new Map();
  const cached = {};

  async function launch(succession) {
    const { probe, backends, open } = succession;
    waves.set(succession, []);
    for (const half of [otherHalf(probe.half), probe.half]) {
      const wave = each(range(FLOWS_PER_BACKEND * backends), () => open(half));
      waves.get(succession).push(wave);
      await Promise.race([wave, sleep(WAVE_MS)]);
    }
  }

  for (const protocol of PROTOCOLS) {
    const before = cluster.untrackedFlows(nodes);
    const due = successions.filter(({ probe }) => probe.protocol === protocol);
    await each(due, (succession) => inTurn(() => launch(succession)));
    cached[protocol] = cluster.untrackedFlows(nodes) - before;
  }
  const outcomes = await each(
    successions,
    async (succession) => (await Promise.all(waves.get(succession)))[1],
  );
  return { outcomes, cached };
}
