// Chooses the backends that a probe tries.
import type { EligibleBackend } from '../explain/explain.js';

/**
 * Gives up to half of the places to backends that have been failing. Of the others it takes one of each node before a
 * second of any, in an order that differs from run to run.
 */
export function sampleBackends(backends: readonly EligibleBackend[], count: number): EligibleBackend[] {
  const shuffled = backends
    .map((backend) => ({ backend, order: Math.random() }))
    .sort((a, b) => a.order - b.order)
    .map(({ backend }) => backend);
  const failing = shuffled.filter(({ evidence }) => evidence?.failing).slice(0, Math.floor(count / 2));
  const taken = new Map<string | undefined, number>();
  const ranked = shuffled.map((backend) => {
    const rank = taken.get(backend.node) ?? 0;
    taken.set(backend.node, rank + 1);
    return { backend, rank: failing.includes(backend) ? -1 : rank };
  });
  const sample = ranked
    .sort((a, b) => a.rank - b.rank)
    .slice(0, count)
    .map(({ backend }) => backend);
  return backends.filter((backend) => sample.includes(backend));
}
