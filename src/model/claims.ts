// Which Service wins when several claim the same frontend.

import type { Claim } from './plan.js';

/** Compares by code unit, because nodes may have different locales and must all agree on the order. */
export function compareText(a: string, b: string): number {
  if (a === b) return 0;
  return a < b ? -1 : 1;
}

/**
 * Orders the claims on one frontend, winner first: a cluster IP, then the oldest Service, then by name.
 * The order depends only on what the API server says, so every node picks the same winner.
 */
export function compareClaims(a: Claim, b: Claim): number {
  return (
    Number(b.kind === 'clusterIP') - Number(a.kind === 'clusterIP') ||
    a.service.createdAt - b.service.createdAt ||
    compareText(a.service.namespace, b.service.namespace) ||
    compareText(a.service.name, b.service.name)
  );
}
