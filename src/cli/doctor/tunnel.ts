// Whether the flows of Services that ask for the tunnel can take it.
import { warning, type Finding } from './finding.js';
import type { NodeFacts } from './node-facts.js';

/** These are warnings, because the Services go on by masquerade. */
export function checkTunnel(facts: NodeFacts): Finding[] {
  return (facts.requireAgent().tunnel?.problems ?? []).map(({ problem, fix }) => warning(problem, fix));
}
