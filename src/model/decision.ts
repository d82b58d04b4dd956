// What a node decides for a new flow, for `veer explain -f`, which has no BPF programs to ask. The programs'
// own rules are in bpf/service/frontend.h and backend.h, and test/cluster/explain.test.js checks both against
// real traffic.

import { cidrContains, containing, familyOf, parseCidr, type Cidr } from '../support/address.js';
import type { Backend, BackendSets, Frontend } from './plan.js';
import type { OutsideRanges } from './source-ranges.js';

/** Where a flow's first packet comes from: a process on the node, one of the node's pods, or the network. */
export type Arrival = 'node' | 'pod' | 'uplink';
/**
 * How traffic policies see a client. Another node's pod arrives by an uplink, and may still count as a pod.
 */
export type SourceClass = 'node' | 'pod' | 'outside';
export type Outcome = 'pass' | 'translate' | 'refuse' | 'drop';

/** How pods are told from other clients. `veer explain -o json` prints it. */
export type PodRule =
  | { readonly by: 'cidr'; readonly cidrs: readonly string[] }
  | { readonly by: 'device' }
  | { readonly by: 'nothing' };

/** The two limits on a frontend's clients. */
export type SourceLimit = 'loadBalancerSourceRanges' | 'veer.io/source-ranges';

export interface NewFlow {
  readonly client: { readonly address: string; readonly arrival: Arrival };
  readonly destination: string;
  /**
   * The frontend that the flow is addressed to, and the sets of its port. Undefined for an unmatched flow.
   */
  readonly match:
    | {
        readonly frontend: Frontend;
        readonly sets: Pick<BackendSets, 'cluster' | 'local'>;
        readonly outsideRanges?: OutsideRanges;
      }
    | undefined;
}

export interface NodePolicy {
  /** The rule for the flow's address family. */
  readonly pods: PodRule;
  readonly masqueradeAll: boolean;
  /** False under --service-proxy-name, where an unmatched flow may be for another proxy's Service. */
  readonly rejectsUnmatched: boolean;
  readonly clusterIPs: ReadonlySet<string>;
  readonly serviceCidrs: readonly Cidr[];
}

interface Verdict {
  readonly outcome: Outcome;
  /** Named as in the drop counters. */
  readonly reason:
    'none' | 'source_range' | 'no_backend' | 'no_local_backend' | 'undefined_port' | 'unallocated_address';
  /** Set for the reason source_range. */
  readonly barredBy?: SourceLimit;
}

export interface FlowDecision extends Verdict {
  readonly sourceClass: SourceClass;
  readonly usesLocalSet: boolean;
  /** The backends that the flow may get. Empty unless the outcome is to translate. */
  readonly backends: readonly Backend[];
  /** Whether the flow is masqueraded if it gets this backend. */
  readonly masquerades: (backend: Backend) => boolean;
}

export function isInPodRange(rule: PodRule, address: string): boolean {
  return rule.by === 'cidr' && rule.cidrs.some((text) => cidrContains(parseCidr(text)!, address));
}

function classOf({ address, arrival }: NewFlow['client'], pods: PodRule): SourceClass {
  if (arrival === 'node') return 'node';
  const isPod = pods.by === 'device' ? arrival === 'pod' : isInPodRange(pods, address);
  return isPod ? 'pod' : 'outside';
}

/** Follows kube-proxy's nftables mode, which rejects what goes to a cluster IP range and finds no Service. */
function verdictOnUnmatched(destination: string, node: NodePolicy): Verdict {
  if (node.rejectsUnmatched && node.clusterIPs.has(destination))
    return { outcome: 'refuse', reason: 'undefined_port' };
  if (node.rejectsUnmatched && node.serviceCidrs.some((cidr) => cidrContains(cidr, destination)))
    return { outcome: 'drop', reason: 'unallocated_address' };
  return { outcome: 'pass', reason: 'none' };
}

function verdictOn(
  { client, destination, match }: NewFlow,
  usesLocalSet: boolean,
  node: NodePolicy,
): Verdict {
  if (!match) return verdictOnUnmatched(destination, node);
  const { sourceRanges } = match.frontend;
  if (sourceRanges.length > 0 && !sourceRanges.some((range) => cidrContains(range, client.address)))
    return { outcome: 'drop', reason: 'source_range', barredBy: 'loadBalancerSourceRanges' };
  const isBound = client.arrival === 'uplink' && match.frontend.kind !== 'clusterIP';
  if (isBound && match.outsideRanges?.[familyOf(destination)]?.some(containing(client.address)) === false)
    return { outcome: 'drop', reason: 'source_range', barredBy: 'veer.io/source-ranges' };
  if (match.sets.cluster.length === 0) return { outcome: 'refuse', reason: 'no_backend' };
  if (usesLocalSet && match.sets.local.length === 0) return { outcome: 'drop', reason: 'no_local_backend' };
  return { outcome: 'translate', reason: 'none' };
}

/** Whether kube-proxy would masquerade the flow, whichever backend it gets. */
function policyMasquerades({ kind, local }: Frontend, sourceClass: SourceClass, node: NodePolicy): boolean {
  if (kind !== 'clusterIP') return !local;
  return node.masqueradeAll || (node.pods.by !== 'nothing' && sourceClass !== 'pod');
}

/** Whether the backend's replies would miss this node, or the client, if the client's address were kept. */
function repliesNeedMasquerade({ address, arrival }: NewFlow['client'], backend: Backend): boolean {
  return arrival === 'node' || address === backend.address || (arrival === 'uplink' && !backend.local);
}

export function decideFlow(flow: NewFlow, node: NodePolicy): FlowDecision {
  const { client, match } = flow;
  const sourceClass = classOf(client, node.pods);
  // externalTrafficPolicy Local binds only outside clients. internalTrafficPolicy Local binds all.
  const usesLocalSet =
    match?.frontend.local === true && (match.frontend.kind === 'clusterIP' || sourceClass === 'outside');
  const verdict = verdictOn(flow, usesLocalSet, node);
  const translated = verdict.outcome === 'translate' ? match : undefined;
  return {
    ...verdict,
    sourceClass,
    usesLocalSet,
    backends: translated?.sets[usesLocalSet ? 'local' : 'cluster'] ?? [],
    masquerades: (backend) =>
      translated !== undefined &&
      (policyMasquerades(translated.frontend, sourceClass, node) || repliesNeedMasquerade(client, backend)),
  };
}
