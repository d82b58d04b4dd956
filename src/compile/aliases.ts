// Weighted choice by the alias method. Every slot is drawn equally often, and a light backend's slot redirects a
// share of its draws to one heavy backend, its alias. A choice then costs at most two lookups, however many
// backends there are.

import type { Backend } from '../model/plan.js';
import { DEFAULT_WEIGHT } from '../model/weights.js';

export interface Alias {
  readonly slot: number;
  /** The share of draws that go to the alias, out of 2^32. */
  readonly share: number;
}

/** Returns the alias of each slot that has one. Undefined when no backend has a weight. */
export function aliasesOf(backends: readonly Backend[]): (Alias | undefined)[] | undefined {
  if (backends.every(({ weight }) => weight === undefined)) return undefined;
  const weights = backends.map(({ weight = DEFAULT_WEIGHT }) => weight);
  // Scale so that each slot gets as many draws as the total weight, which keeps the arithmetic in integers.
  const draws = weights.reduce((sum, weight) => sum + weight, 0);
  const wanted = weights.map((weight) => weight * weights.length);
  const light = [...wanted.keys()].filter((slot) => wanted[slot]! < draws);
  const heavy = [...wanted.keys()].filter((slot) => wanted[slot]! > draws);

  const aliases = new Array<Alias | undefined>(weights.length);
  for (let giver = light.pop(); giver !== undefined; giver = light.pop()) {
    const taker = heavy.pop()!;
    const given = draws - wanted[giver]!;
    aliases[giver] = { slot: taker, share: Math.floor((given / draws) * 2 ** 32) };
    const remaining = (wanted[taker] = wanted[taker]! - given);
    if (remaining !== draws) (remaining < draws ? light : heavy).push(taker);
  }
  return aliases;
}
