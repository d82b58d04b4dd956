// Builds Maglev tables (Eisenbud and others, NSDI 2016). Each backend has its own permutation of the positions,
// which depends only on its address and port. The backends take turns to fill their next free position.

import { hash } from 'node:crypto';
import { Maglev, maglevRow } from '../layout/layout.generated.js';
import type { Backend } from '../model/plan.js';
import { DEFAULT_WEIGHT } from '../model/weights.js';
import { rowOf, type Row } from './rows.js';

const FREE = 0xffff;

export const MAGLEV_ROWS = Math.ceil(Maglev.POSITIONS / Maglev.ROW_POSITIONS);

/**
 * Returns the backends' slots in the order of their turns. The heaviest backend has a turn in every round, and
 * the others in proportion to their weights. The order repeats, so it is computed once: with very unequal
 * weights, most backends skip most rounds.
 */
function turnsOf(backends: readonly Backend[]): number[] {
  const weights = backends.map(({ weight = DEFAULT_WEIGHT }) => weight);
  const heaviest = Math.max(...weights);
  const turns: number[] = [];
  for (let round = 1; round <= heaviest && turns.length < Maglev.POSITIONS; round++) {
    weights.forEach((weight, slot) => {
      if ((round * weight) % heaviest < weight) turns.push(slot);
    });
  }
  return turns;
}

/** The slot of the backend at each position. */
export function maglevTable(backends: readonly Backend[]): Uint16Array {
  const permutations = backends.map(({ address, port }) => {
    const digest = hash('sha256', `${address} ${port}`, 'buffer');
    const step = (digest.readUInt32LE(4) % (Maglev.POSITIONS - 1)) + 1;
    return { next: digest.readUInt32LE(0) % Maglev.POSITIONS, step };
  });
  const turns = turnsOf(backends);
  const table = new Uint16Array(Maglev.POSITIONS).fill(FREE);
  for (let turn = 0; turn < table.length; turn++) {
    const slot = turns[turn % turns.length]!;
    const permutation = permutations[slot]!;
    while (table[permutation.next] !== FREE)
      permutation.next = (permutation.next + permutation.step) % table.length;
    table[permutation.next] = slot;
  }
  return table;
}

export function maglevRows(setId: bigint, backends: readonly Backend[]): Row[] {
  const table = maglevTable(backends);
  return Array.from({ length: MAGLEV_ROWS }, (_, row) => {
    const slots = [...table.subarray(row * Maglev.ROW_POSITIONS, (row + 1) * Maglev.ROW_POSITIONS)];
    return rowOf(maglevRow, { key: { setId, slot: Maglev.FIRST_SLOT + row }, slots });
  });
}
