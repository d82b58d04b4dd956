import type { Claim } from './plan.js';

/** By code unit, because a locale could differ between nodes. */
export function compareText(a: string, b: string): number {
  if (a === b) return 0;
  return a < b ? -1 : 1;
}

/**
 * Orders the claims on one frontend, winner first: a cluster IP, then the oldest Service, then by name.
 * It reads only what the API server says, so every node picks the same winner.
 */
export function compareClaims(a: Claim, b: Claim): number {
  return (
    Number(b.kind === 'clusterIP') - Number(a.kind === 'clusterIP') ||
    a.service.createdAt - b.service.createdAt ||
    compareText(a.service.namespace, b.service.namespace) ||
    compareText(a.service.name, b.service.name)
  );
}
