import { distance } from 'fastest-levenshtein';

/** The known name that `typed` most likely stands for, or undefined when none is close. */
export function nearestName(typed: string, known: Iterable<string>): string | undefined {
  const wanted = typed.slice(0, 200).toLowerCase();
  let best: string | undefined;
  let bestDistance = Math.max(2, wanted.length * 0.4) + 0.5;
  for (const name of known) {
    const candidate = name.toLowerCase();
    // A name typed without its prefix or ending ranks like one with two typos.
    const isPart = wanted.length >= 4 && candidate.includes(wanted);
    const edits = distance(wanted, candidate);
    const score = isPart ? Math.min(edits, 2 + edits / 100) : edits;
    if (score < bestDistance) [best, bestDistance] = [name, score];
  }
  return best;
}
