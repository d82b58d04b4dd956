// Whether a Service's address answers a client's ping, and why not. The plugin uses this too, so nothing here may
// load the addon.
import type { PingState } from '../../model/plan.js';

export interface PingAnswer {
  readonly answered: boolean;
  readonly reason:
    'none' | Exclude<PingState, 'answers'> | 'source_range' | 'no_local_backend' | 'not_in_force';
}

/** `reason` is the drop reason that an echo request meets, or undefined if no Service answers at the address. */
export function pingAnswerOf(state: PingState, reason: string | undefined): PingAnswer {
  if (reason === 'none') return { answered: true, reason };
  if (reason === 'source_range' || reason === 'no_local_backend') return { answered: false, reason };
  return { answered: false, reason: state === 'answers' ? 'not_in_force' : state };
}

const WHY_NOT: Readonly<Record<Exclude<PingAnswer['reason'], 'none'>, string>> = {
  off: 'that takes --answer-ping, or the annotation veer.io/answer-ping',
  not_ready: 'the Service has no ready endpoint',
  node_address: "it is a node's address, which is left to that node, or the agent could not list the Nodes",
  source_range: 'this client is outside the source ranges',
  no_local_backend: 'the policy is Local, and this node has no ready endpoint',
  not_in_force: 'the node is draining, or the Service is changing',
};

export function describePing(address: string, { reason }: PingAnswer): string {
  return reason === 'none'
    ? `veer answers a ping to ${address}, if the node's firewall lets it pass.`
    : `veer answers no ping to ${address}: ${WHY_NOT[reason]}.`;
}
