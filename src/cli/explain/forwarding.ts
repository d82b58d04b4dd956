// Describes how each backend is reached when the frontend asks for a tunnel.
import { groupBy } from '../../support/group.js';
import { listOf } from '../../support/words.js';
import type { FallbackName } from './data-source.js';
import type { EligibleBackend, Explanation } from './explain.js';

export const FALLBACKS: Readonly<Record<FallbackName, (node: string) => string>> = {
  inside_client: () => 'the tunnel is only for clients outside the cluster',
  unknown_node: () => 'the endpoint names no Node with an address of this family that this node knows',
  silent_node: (node) => `${node} does not answer on the tunnel's port. Run "veer doctor"`,
  declined: (node) => `${node} declines the flow`,
  firewall: () => "this node's firewall needs a conntrack entry to judge it, and veer cannot make one",
};

const asksForTunnel = ({ frontend }: Explanation) => frontend && frontend.forwarding !== 'masquerade';

export const FORWARDING_COLUMNS = {
  FORWARDING: ({ tunnel, local, fallback }: EligibleBackend, it: Explanation): string | undefined =>
    asksForTunnel(it) ? (tunnel?.forwarding ?? (local && !fallback ? 'local' : 'masquerade')) : undefined,
};

function fateOf({ tunnel, fallback, node }: EligibleBackend): string {
  if (fallback) return `masqueraded, because ${FALLBACKS[fallback](node ?? "the backend's node")}.`;
  if (!tunnel) return 'delivered on this node, with no tunnel.';
  const replies = tunnel.forwarding === 'direct' ? 'straight to the client' : 'back through this node';
  return `carried in UDP to the backend's node, and replies go ${replies}.`;
}

export function forwarding(it: Explanation): string[] {
  if (!asksForTunnel(it)) return [];
  const byFate = groupBy(it.backends, fateOf);
  const lines = byFate.map((backends) =>
    byFate.length > 1
      ? `To ${listOf(backends.map(({ address }) => address))}, the flow is ${fateOf(backends[0])}`
      : `The flow is ${fateOf(backends[0])}`,
  );
  const modes = new Set(it.backends.flatMap(({ tunnel }) => tunnel?.forwarding ?? []));
  if (modes.has('direct'))
    lines.push('A node that has tunnel in place of direct returns the replies through this one.');
  if (modes.size > 0)
    lines.push(
      'A node that is draining, is behind or has no tunnel for the Service declines the flow, which is then masqueraded. Only "veer probe" shows that.',
    );
  return lines;
}
