// Says why each endpoint is or is not in a backend set, by the very rules that fill the sets.

import type { Endpoint, SliceRecord } from '../kube/records.js';
import {
  candidateOf,
  candidatesOf,
  clusterRule,
  follows,
  localRule,
  type Place,
  type Rule,
} from './backends.js';
import { PLAIN_BALANCING, type Balancing } from './balancing.js';
import { targetsOf, type PortIdentity } from './targets.js';
import { weighed } from './weights.js';

export interface Membership {
  readonly member: boolean;
  readonly reason: string;
}

export interface EndpointVerdict {
  /** The name of the slice that lists the endpoint. */
  readonly slice: string;
  readonly endpoint: Endpoint;
  /** Undefined when the slice lacks the port. */
  readonly port: number | undefined;
  readonly cluster: Membership;
  readonly local: Membership;
}

const excluded = (reason: string): Membership => ({ member: false, reason });

function judge(endpoint: Endpoint, rule: Rule, place: Place): Membership {
  if (follows(endpoint, rule, place)) {
    return {
      member: true,
      reason: rule === 'draining' ? 'terminating but serving, and none is ready' : rule,
    };
  }
  if (endpoint.weight === 0) return excluded('its weight is 0');
  if (endpoint.ready) {
    return rule === 'ready, hinted for this node'
      ? excluded(`hinted for node ${endpoint.forNodes.join(', ')}`)
      : excluded(`hinted for zone ${endpoint.forZones.join(', ')}`);
  }
  if (!endpoint.terminating) return excluded('not ready');
  return excluded(endpoint.serving ? 'terminating, and others are ready' : 'terminating and not serving');
}

/** A verdict for every endpoint in the slices of the port's family. A PortPlan will do as `identity`. */
export function explainEndpoints(
  identity: PortIdentity & { readonly balancing?: Balancing },
  records: readonly SliceRecord[],
  place: Place,
): EndpointVerdict[] {
  const slices = weighed(records, identity.balancing ?? PLAIN_BALANCING, () => undefined);
  const [targets = []] = targetsOf([identity], identity.family, slices);
  const portsBySlice = new Map(targets.map(({ slice, port }) => [slice, port]));
  const candidates = candidatesOf(targets, place.nodeName);
  const chosen = new Set(candidates.map(({ endpoint }) => endpoint));
  const forCluster = clusterRule(candidates, place);
  const forLocal = localRule(candidates);

  const memberships = (endpoint: Endpoint, slice: SliceRecord, port: number | undefined) => {
    const neither = (reason: string) => ({ cluster: excluded(reason), local: excluded(reason) });
    if (port === undefined) {
      return neither(`its slice has no ${identity.protocol} port named ${JSON.stringify(identity.name)}`);
    }
    const candidate = candidateOf(endpoint, slice, port, place.nodeName);
    if (!candidate) return neither(`not an ${identity.family} address`);
    if (!chosen.has(endpoint)) return neither('another entry for this address and port counts');
    const elsewhere = endpoint.nodeName === '' ? 'names no node' : `on node ${endpoint.nodeName}`;
    return {
      cluster: judge(endpoint, forCluster, place),
      local: candidate.local ? judge(endpoint, forLocal, place) : excluded(elsewhere),
    };
  };

  return slices
    .filter((slice) => slice.addressType === identity.family)
    .flatMap((slice) => {
      const port = portsBySlice.get(slice);
      return slice.endpoints.map((endpoint) => ({
        slice: slice.name,
        endpoint,
        port,
        ...memberships(endpoint, slice, port),
      }));
    });
}
