// The source address that a backend sees, and why. The data source has already said whether the flow is
// masqueraded.
import { isInPodRange } from '../../model/decision.js';
import type { Backend } from '../../model/plan.js';
import { familyOf } from '../../support/address.js';
import { isWatched } from '../state/firewall-ways.js';
import type { BackendFlow, DataSource, Decision, Exit } from './data-source.js';
import type { Target } from './query.js';

/** Why the backend sees the source that it sees. `veer explain -o json` prints these names. */
export type SourceRule =
  | 'kept'
  | 'host-backend'
  | 'hairpin'
  | 'node-client'
  | 'masquerade-all'
  | 'not-a-pod'
  | 'cluster-policy'
  | 'transit'
  | 'tunnel';

export interface SeenSource {
  /** Undefined for an address of the node that cannot be known without the node's devices. */
  readonly address: string | undefined;
  readonly rule: SourceRule;
  /** veer keeps the source, but the packet leaves the pod network, where most CNIs masquerade it. */
  readonly cniMayMasquerade: boolean;
}

/**
 * Names the cause for a flow that is known to be masqueraded. Where there are several, the first below is
 * given.
 */
function whyMasqueraded(decision: Decision, backend: Backend, dataSource: DataSource): SourceRule {
  const { frontend, client, sourceClass } = decision;
  if (client.arrival === 'node') return 'node-client';
  if (client.arrival === 'pod' && client.address === backend.address) return 'hairpin';
  if (frontend?.kind !== 'clusterIP') return frontend?.policy === 'Cluster' ? 'cluster-policy' : 'transit';
  if (dataSource.masqueradeAll) return 'masquerade-all';
  const detectsPods = dataSource.podRule(familyOf(client.address)).by !== 'nothing';
  return detectsPods && sourceClass !== 'pod' ? 'not-a-pod' : 'transit';
}

/** The address of a masqueraded flow is the one that bpf/flow/path.h and masquerade.h choose. */
export function sourceSeenBy(
  backend: Backend,
  { masquerades, tunnel, way, exit }: BackendFlow & { readonly exit: Exit },
  decision: Decision,
  target: Target,
  dataSource: DataSource,
): SeenSource {
  const { client } = decision;
  const seen = (rule: SourceRule, address: string | undefined) => ({
    address,
    rule,
    cniMayMasquerade: false,
  });
  if (tunnel) return seen('tunnel', client.address);
  const rule = masquerades ? whyMasqueraded(decision, backend, dataSource) : 'kept';
  if (rule === 'node-client') return seen(rule, exit.to === 'host' ? backend.address : exit.source);
  if (rule === 'hairpin') return seen(rule, way && isWatched(way) ? exit.source : target.address);
  // The source is rewritten on the device that a packet leaves by, and a packet to the node itself leaves by
  // none.
  if (exit.to === 'host') return seen('host-backend', client.address);
  if (masquerades) return seen(rule, exit.source);
  const staysInside =
    backend.local || isInPodRange(dataSource.podRule(familyOf(backend.address)), backend.address);
  return { ...seen(rule, client.address), cniMayMasquerade: !staysInside };
}
