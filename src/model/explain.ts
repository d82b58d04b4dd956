// Says why each endpoint is or is not in a backend set, using the same rules that fill the sets.

import type { Endpoint, SliceRecord } from '../kube/records.js';
import {
  candidateOf,
  candidatesOf,
  clusterRule,
  meetsRule,
  localRule,
  type Locality,
  type Rule,
} from './backends.js';
import { PLAIN_BALANCING, type Balancing } from './balancing.js';
import { targetsOf, type PortIdentity } from './targets.js';
import { withWeights } from './weights.js';

interface Eligibility {
  readonly eligible: boolean;
  readonly reason: string;
}

export interface EndpointEligibility {
  /** The name of the slice that lists the endpoint. */
  readonly slice: string;
  readonly endpoint: Endpoint;
  /** Undefined when the slice lacks the port. */
  readonly port: number | undefined;
  readonly cluster: Eligibility;
  readonly local: Eligibility;
}

const excluded = (reason: string): Eligibility => ({ eligible: false, reason });

function eligibilityOf(endpoint: Endpoint, rule: Rule, locality: Locality): Eligibility {
  if (meetsRule(endpoint, rule, locality)) {
    return {
      eligible: true,
      reason: rule === 'terminating' ? 'terminating but serving, and none is ready' : rule,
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

/** Explains every endpoint in the slices of the port's family. `identity` may be a PortPlan. */
export function explainEndpoints(
  identity: PortIdentity & { readonly balancing?: Balancing },
  records: readonly SliceRecord[],
  locality: Locality,
): EndpointEligibility[] {
  const slices = withWeights(records, identity.balancing ?? PLAIN_BALANCING, () => undefined);
  const [targets = []] = targetsOf([identity], identity.family, slices);
  const portsBySlice = new Map(targets.map(({ slice, port }) => [slice, port]));
  const candidates = candidatesOf(targets, locality.nodeName);
  const chosen = new Set(candidates.map(({ endpoint }) => endpoint));
  const forCluster = clusterRule(candidates, locality);
  const forLocal = localRule(candidates);

  const eligibilities = (endpoint: Endpoint, slice: SliceRecord, port: number | undefined) => {
    const neither = (reason: string) => ({ cluster: excluded(reason), local: excluded(reason) });
    if (port === undefined) {
      return neither(
        `its slice has no ${identity.protocol} port named ${JSON.stringify(identity.name)}, as when the pod lacks a named targetPort`,
      );
    }
    const candidate = candidateOf(endpoint, slice, port, locality.nodeName);
    if (!candidate) return neither(`not an ${identity.family} address`);
    if (!chosen.has(endpoint)) return neither('another entry for this address and port counts');
    const elsewhere = endpoint.nodeName === '' ? 'names no node' : `on node ${endpoint.nodeName}`;
    return {
      cluster: eligibilityOf(endpoint, forCluster, locality),
      local: candidate.local ? eligibilityOf(endpoint, forLocal, locality) : excluded(elsewhere),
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
        ...eligibilities(endpoint, slice, port),
      }));
    });
}
