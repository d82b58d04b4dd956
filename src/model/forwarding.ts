// How an outside client's flow reaches a backend on another node, and the annotation that sets it.

import type { Protocol, ServiceRecord } from '../kube/records.js';
import { oneOf, readAnnotation } from './annotations.js';
import type { Report } from './problems.js';

export const FORWARDINGS = ['masquerade', 'tunnel', 'direct'] as const;
export type Forwarding = (typeof FORWARDINGS)[number];

interface Policy {
  readonly kind: string;
  readonly local: boolean;
}

const SYNTAX = oneOf(FORWARDINGS);

export function forwardingOf(
  { annotations }: ServiceRecord,
  fallback: Forwarding | undefined,
  report: Report,
): Forwarding {
  return readAnnotation(annotations, 'forwarding', SYNTAX, report) ?? fallback ?? 'masquerade';
}

/** Under the Local policy an outside client's flow never leaves the node, and it keeps its address anyway. */
function canTunnel({ kind, local }: Policy): boolean {
  return kind !== 'clusterIP' && !local;
}

export function forwardingAt(frontend: Policy, ofPort: Forwarding): Forwarding {
  return canTunnel(frontend) ? ofPort : 'masquerade';
}

/** The requested forwarding if some frontend of the port can use it. */
export function forwardingForPort(
  requested: Forwarding,
  protocol: Protocol,
  frontends: readonly Policy[],
): Forwarding {
  return protocol !== 'SCTP' && frontends.some(canTunnel) ? requested : 'masquerade';
}
