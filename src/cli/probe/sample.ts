// Chooses the backends that a probe tries.
import type { EligibleBackend } from '../explain/explain.js';

/**
 * Takes the backends that have been failing, and then one of each node before a second of any, in an order that differs
 * from run to run.
 */
export function sampleBackends(backends: readonly EligibleBackend[], count: number): EligibleBackend[] {
  const shuffled = backends
    .map((backend) => ({ backend, order: Math.random() }))
    .sort((a, b) => a.order - b.order);
  const taken = new Map<string | undefined, number>();
  const ranked = shuffled.map(({ backend }) => {
    const rank = taken.get(backend.node) ?? 0;
    taken.set(backend.node, rank + 1);
    return { backend, rank: backend.evidence?.failing ? rank - backends.length : rank };
  });
  const sample = new Set(
    ranked
      .sort((a, b) => a.rank - b.rank)
      .slice(0, count)
      .map(({ backend }) => backend),
  );
  return backends.filter((backend) => sample.has(backend));
}
