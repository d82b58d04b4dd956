// The conntrack tool, as tests use it on a node.
import assert from 'node:assert/strict';

/** Deletes the entries that match `filter`, of which there must be one. */
export async function deleteConntrackEntries(node, ...filter) {
  const attempt = () => node.exec(['conntrack', '-D', ...filter], { check: false });
  let result = await attempt();
  if (result.code === 0) return;
  // The tool gives up at an entry that expires under it, and leaves the rest.
  const hasGivenUp = () => result.stderr.includes("such conntrack doesn't exist");
  assert.ok(hasGivenUp(), result.stderr);
  while (hasGivenUp()) result = await attempt();
  assert.match(result.stderr, /flow entries have been deleted/);
}
