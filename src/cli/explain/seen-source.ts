// The source that a backend sees, as bpf/flow/plan.h and reply_would_stray choose it.
import type { Backend } from '../../model/plan.js';
import { cidrContains, familyOf, parseCidr } from '../../support/address.js';
import { isWatched } from '../state/firewall-ways.js';
import type { Target } from './query.js';
import type { Exit, PodRule, Decision, DataSource } from './data-source.js';

/** Why the backend sees the source that it sees. */
export type SourceRule =
  | 'kept'
  | 'host-backend'
  | 'hairpin'
  | 'node-client'
  | 'masquerade-all'
  | 'not-a-pod'
  | 'cluster-policy'
  | 'transit';

export interface Seen {
  /** Undefined for an address of the node that only its devices tell. */
  readonly address: string | undefined;
  readonly rule: SourceRule;
  /** veer keeps the source, but the packet leaves the pod network, where most CNIs masquerade it. */
  readonly cniMayMasquerade: boolean;
}

export function isInPodRange(rule: PodRule, address: string): boolean {
  return rule.by === 'cidr' && rule.cidrs.some((text) => cidrContains(parseCidr(text)!, address));
}

function whyMasqueraded(ruling: Decision, backend: Backend, dataSource: DataSource): SourceRule | undefined {
  const { frontend, client, sourceClass } = ruling;
  if (frontend?.kind === 'clusterIP') {
    if (dataSource.masqueradeAll) return 'masquerade-all';
    if (sourceClass !== 'pod' && dataSource.podRule(familyOf(client.address)).by !== 'nothing')
      return 'not-a-pod';
  } else if (frontend?.policy === 'Cluster') return 'cluster-policy';
  const strays = client.address === backend.address || (client.arrival === 'uplink' && !backend.local);
  return strays ? 'transit' : undefined;
}

export function sourceSeenBy(
  backend: Backend,
  exit: Exit,
  ruling: Decision,
  target: Target,
  dataSource: DataSource,
): Seen {
  const { client } = ruling;
  const seen = (rule: SourceRule, address: string | undefined) => ({
    address,
    rule,
    cniMayMasquerade: false,
  });
  if (client.arrival === 'node')
    return seen('node-client', exit.to === 'host' ? backend.address : exit.source);
  if (client.arrival === 'pod' && client.address === backend.address) {
    const way = ruling.wayTo?.(backend);
    return seen('hairpin', way && isWatched(way) ? exit.source : target.address);
  }
  // SNAT happens at the device that a packet leaves by, and this one leaves by none.
  if (exit.to === 'host') return seen('host-backend', client.address);
  const rule = whyMasqueraded(ruling, backend, dataSource);
  if (rule) return seen(rule, exit.source);
  const staysInside =
    backend.local || isInPodRange(dataSource.podRule(familyOf(backend.address)), backend.address);
  return { ...seen('kept', client.address), cniMayMasquerade: !staysInside };
}
