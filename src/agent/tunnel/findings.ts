// Works out why flows that should be tunnelled are masqueraded, and says so in words.

import type { CompiledPeers } from '../../compile/peers.js';
import type { PeerStatus, TunnelProblem } from '../../control/status.js';
import { FAMILIES, familyOf, formatHostPort, type Family } from '../../support/address.js';
import { groupBy } from '../../support/group.js';
import { listOf } from '../../support/words.js';
import { quoted } from '../../model/problems.js';
import { NO_NODE, type Demand } from './demand.js';

/** With more silent nodes than this, they share one problem. The cause is then probably the same. */
const MAX_SEPARATE = 3;

/** Why this node cannot use the tunnel. */
export type Failure = Omit<TunnelProblem, 'reason'>;

export const NO_NODE_LIST: Failure = {
  problem: 'the agent cannot list the Nodes',
  fix: 'let its service account list and watch all nodes, and see its log for the error',
};

export const UNEXPLAINED_FALLBACKS: TunnelProblem = {
  reason: 'TunnelFallback',
  problem: 'flows keep being masqueraded although the nodes of their backends answer',
  fix: 'run "veer explain" for an outside client, which shows if this node\'s firewall is the cause; if not, the backend\'s node declines them, because it is draining, its agent is down or behind, or it has another --forwarding',
};

export function unavailable({ problem, fix }: Failure, families: readonly Family[]): TunnelProblem {
  const flows = families.length === 1 ? `${families[0]} flows` : 'flows';
  return {
    reason: 'TunnelUnavailable',
    problem: `${problem}, so ${flows} are masqueraded, not tunnelled`,
    fix,
  };
}

/** Leaves out the families in which no Service asks for the tunnel. */
export function ownProblems(failures: ReadonlyMap<Family, Failure>, demand: Demand): TunnelProblem[] {
  const failed = FAMILIES.filter((family) => demand.families[family] > 0 && failures.has(family));
  return groupBy(failed, (family) => failures.get(family)!.problem).map((families) =>
    unavailable(failures.get(families[0])!, families),
  );
}

export function silenceProblems(silent: readonly PeerStatus[], port: number): TunnelProblem[] {
  const sorted = silent.toSorted(
    (a, b) => a.node.localeCompare(b.node) || familyOf(a.address).localeCompare(familyOf(b.address)),
  );
  const byNode = groupBy(sorted, ({ node }) => node);
  return (byNode.length > MAX_SEPARATE ? [sorted] : byNode).map((peers) => {
    const nodes = [...new Set(peers.map(({ node }) => node))];
    const where = listOf(peers.map(({ address }) => formatHostPort(address, port)));
    const subject = nodes.length > 1 ? `Nodes ${listOf(nodes)} do` : `Node ${nodes[0]} does`;
    const refusal = peers.find(({ sendFailure }) => sendFailure)?.sendFailure;
    return {
      reason: 'TunnelPeerSilent',
      problem: `${subject} not answer on UDP ${where}, so flows to backends there are masqueraded, not tunnelled`,
      fix: refusal
        ? `this node refuses to send there (${refusal}), so check its routes and its firewall's output rules`
        : `open UDP port ${port} between the nodes in both directions, and check that veer runs there, is not an older version, and has the same --tunnel-port and --forwarding`,
    };
  });
}

/** By Service, a message about its endpoints whose node is no peer. */
export function unknownNodes(
  demand: Demand,
  { whyUnreachable }: Pick<CompiledPeers, 'whyUnreachable'>,
  families: readonly Family[],
): Map<string, string> {
  const messages = new Map<string, string>();
  for (const family of families) {
    const causes = new Map<string, string>();
    for (const name of demand.hosts[family].keys()) {
      const why = whyUnreachable(name, family);
      if (name === NO_NODE) causes.set(name, 'endpoints without a nodeName are masqueraded, not tunnelled');
      else if (why)
        causes.set(name, `endpoints on Node ${quoted(name)} are masqueraded, not tunnelled: ${why}`);
    }
    if (causes.size === 0) continue;
    for (const [service, { hosts }] of demand.requests) {
      const name = hosts[family].find((each) => causes.has(each));
      if (name !== undefined && !messages.has(service)) messages.set(service, causes.get(name)!);
    }
  }
  return messages;
}
