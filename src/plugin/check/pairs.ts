// Chooses which nodes probe which. Every node has the same number of peers, however large the cluster is.

const DISTANCES = 5;
/** Up to this many nodes, every pair is probed. */
export const FULL_MESH = 2 * DISTANCES + 1;

/**
 * The nodes that each node probes, itself among them. The nodes stand in a ring, and each takes those at five distances to
 * both sides. So every link is tried in both directions, and a bad node fails with ten peers where a bad link fails with
 * one. The distances grow up to half the ring, because names that sort together often share a rack or a zone.
 */
export function peersOf(nodes: readonly string[]): Map<string, string[]> {
  const count = nodes.length;
  const distances = Array.from({ length: DISTANCES }, (_, step) =>
    Math.max(step + 1, Math.round(Math.floor((count - 1) / 2) ** (step / (DISTANCES - 1)))),
  );
  const offsets = new Set([
    0,
    ...distances.flatMap((each) => [each % count, (count - (each % count)) % count]),
  ]);
  return new Map(
    nodes.map((node, index) => [node, [...offsets].map((offset) => nodes[(index + offset) % count]!)]),
  );
}
