// A broad check of ordinary traffic.
import { each } from '../concurrency.js';

/**
 * Gives a check of small and bulk flows, by every path, to a backend on the entry node and one on another,
 * for behaviours that expect everything to keep working.
 */
export async function everydayTraffic(t) {
  const { a1, b1, ext } = t.lab;
  const [near, far, local] = await Promise.all([
    t.served([a1]),
    t.served([b1]),
    t.served([a1], { externalTrafficPolicy: 'Local' }),
  ]);
  const sizes = [{ size: 97 }, { size: 300_000, protocols: ['tcp'] }];
  return () =>
    each(sizes, (options) =>
      Promise.all([
        t.expectEverywhere(near, [a1], { count: 2, ...options }),
        t.expectEverywhere(far, [b1], { count: 2, ...options }),
        t.expect(ext, local.at.loadBalancerIP, [a1], { count: 2, source: ext, ...options }),
      ]),
    );
}
