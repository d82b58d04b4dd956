// Property tests that fail the same way every time.

/** A small generator of pseudo-random values (xorshift). */
export function seededRandom(seed) {
  let state = Math.imul(seed + 1, 0x9e3779b1) || 1;
  /** From 0 to `bound` - 1. */
  function int(bound) {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return Math.floor(((state >>> 0) / 2 ** 32) * bound);
  }
  return {
    int,
    pick: (choices) => choices[int(choices.length)],
    list: (maxLength, make) => Array.from({ length: int(maxLength + 1) }, make),
  };
}

/** Runs `property` for `runs` seeds from 0. VEER_FUZZ_RUNS and VEER_FUZZ_SEED replace both numbers. */
export function forSeeds(runs, property) {
  const first = Number(process.env.VEER_FUZZ_SEED ?? 0);
  const count = Number(process.env.VEER_FUZZ_RUNS ?? runs);
  for (let seed = first; seed < first + count; seed++) {
    try {
      property(seededRandom(seed));
    } catch (cause) {
      throw new Error(`failed with VEER_FUZZ_SEED=${seed}: ${cause.message}`, { cause });
    }
  }
}
