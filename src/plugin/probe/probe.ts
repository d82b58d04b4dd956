// `kubectl veer probe`: a node's probe, with what the backends' nodes and the API server can add.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Explanation } from '../../cli/explain/explain.js';
import type { Choice } from '../../cli/probe/choice.js';
import type { Probe } from '../../cli/probe/report.js';
import { sampleBackends } from '../../cli/probe/sample.js';
import { messageOf } from '../../support/errors.js';
import type { Agents } from '../agents.js';
import { probeWithListeners, type ProbeQuery } from './listeners.js';
import { withPorts } from './ports.js';

/** A silent backend takes 4 s, and the whole command must stay under 10 s with a listener that never starts. */
const LISTENER_PATIENCE_MS = 3000;
const NOTES_TIMEOUT_MS = 1500;

async function probeEligible(agents: Agents, query: ProbeQuery, { sample, backend }: Choice): Promise<Probe> {
  const eligible = async () =>
    (await agents.json<Explanation>(query.node, ['explain', `--from=${query.from}`, query.destination]))
      .backends;
  const backends = await eligible();
  // The node refuses an address that is no backend's.
  const named = backend?.map((address) => ({
    address,
    node: backends.find((each) => each.address === address)?.node,
  }));
  const chosen = named ?? sampleBackends(backends, sample);
  return probeWithListeners(agents, query, chosen, LISTENER_PATIENCE_MS).catch(async (error: unknown) => {
    // A rollout may have replaced the whole sample meanwhile.
    const now = named || chosen.length === 0 ? backends : await eligible();
    if (now === backends || chosen.some(({ address }) => now.some((each) => each.address === address)))
      throw error;
    return probeWithListeners(agents, query, sampleBackends(now, sample), LISTENER_PATIENCE_MS);
  });
}

export async function probe(agents: Agents, query: ProbeQuery, choice: Choice): Promise<Probe> {
  const result = await probeEligible(agents, query, choice);
  return Promise.race([
    withPorts(agents.api, result),
    sleep(NOTES_TIMEOUT_MS).then(() => Promise.reject(new Error('the API server is slow'))),
  ]).catch((error: unknown) => ({
    ...result,
    notes: [`Could not look up the pods' ports: ${messageOf(error)}.`, ...result.notes],
  }));
}
