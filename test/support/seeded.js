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

/** `runs` seeds from 0. VEER_FUZZ_RUNS and VEER_FUZZ_SEED replace both numbers. */
function* seeds(runs) {
  const first = Number(process.env.VEER_FUZZ_SEED ?? 0);
  const count = Number(process.env.VEER_FUZZ_RUNS ?? runs);
  for (let seed = first; seed < first + count; seed++) yield seed;
}

const failureAt = (seed, cause) =>
  new Error(`failed with VEER_FUZZ_SEED=${seed}: ${cause.message}`, { cause });

export function forSeeds(runs, property) {
  for (const seed of seeds(runs)) {
    try {
      property(seededRandom(seed));
    } catch (cause) {
      throw failureAt(seed, cause);
    }
  }
}

export async function forSeedsAsync(runs, property) {
  for (const seed of seeds(runs)) {
    await property(seededRandom(seed)).catch((cause) => Promise.reject(failureAt(seed, cause)));
  }
}
