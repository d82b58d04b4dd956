// Weights by the alias method: every slot is drawn equally often, and a light one hands a share of its turns to one
// heavy one. A weighted choice then costs at most two lookups, however many backends there are.

import type { Backend } from '../model/plan.js';
import { DEFAULT_WEIGHT } from '../model/weights.js';

export interface Alias {
  readonly slot: number;
  /** Out of 2^32. */
  readonly share: number;
}

/** By slot, for those that hand turns on. Undefined when no backend has a weight. */
export function aliasesOf(backends: readonly Backend[]): (Alias | undefined)[] | undefined {
  if (backends.every(({ weight }) => weight === undefined)) return undefined;
  const weights = backends.map(({ weight = DEFAULT_WEIGHT }) => weight);
  // Scaled so that one slot's turns are the total weight, which keeps every step whole.
  const turns = weights.reduce((sum, weight) => sum + weight, 0);
  const wanted = weights.map((weight) => weight * weights.length);
  const light = [...wanted.keys()].filter((slot) => wanted[slot]! < turns);
  const heavy = [...wanted.keys()].filter((slot) => wanted[slot]! > turns);

  const aliases = new Array<Alias | undefined>(weights.length);
  for (let giver = light.pop(); giver !== undefined; giver = light.pop()) {
    const taker = heavy.pop()!;
    const given = turns - wanted[giver]!;
    aliases[giver] = { slot: taker, share: Math.floor((given / turns) * 2 ** 32) };
    const rest = (wanted[taker] = wanted[taker]! - given);
    if (rest !== turns) (rest < turns ? light : heavy).push(taker);
  }
  return aliases;
}
