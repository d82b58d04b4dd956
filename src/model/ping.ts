// Which of a Service's addresses answer echo requests.

import type { ServiceRecord } from '../kube/records.js';
import { FAMILIES } from '../support/address.js';
import { readAnnotation, SWITCH } from './annotations.js';
import type { Backend, Frontend, PingPlan, PlanContext, PortPlan } from './plan.js';
import type { Report } from './problems.js';

const hasReady = (backends: readonly Backend[]) => backends.some(({ endpoint }) => endpoint?.ready);

export function asksForPing(
  { annotations }: ServiceRecord,
  byDefault = false,
  report: Report = () => undefined,
): boolean {
  return readAnnotation(annotations, 'answer-ping', SWITCH, report) ?? byDefault;
}

/** An answer in a node's name would hide that the node is down. */
function mayBeANodes(
  { kind, address }: Frontend,
  { nodeAddresses, nodeAddressesInUse }: PlanContext,
): boolean {
  if (kind === 'clusterIP') return false;
  return (
    nodeAddressesInUse === 'unknown' ||
    [nodeAddresses, nodeAddressesInUse].some((list) => list?.includes(address))
  );
}

/** By address. Undefined for a Service that does not ask for answers. */
export function pingsOf(
  service: ServiceRecord,
  ports: readonly PortPlan[],
  context: PlanContext,
  report: Report,
): ReadonlyMap<string, PingPlan> | undefined {
  if (!asksForPing(service, context.answerPing, report)) return undefined;
  const pings = new Map<string, PingPlan>();
  for (const family of FAMILIES) {
    const own = ports.filter((port) => port.family === family);
    const readiness = own.some(({ cluster }) => hasReady(cluster)) ? 'answers' : 'not_ready';
    const isReadyHere = own.some(({ local }) => hasReady(local));
    for (const port of own) {
      for (const frontend of port.frontends) {
        const { kind, address } = frontend;
        if (kind === 'nodePort' || pings.has(address)) continue;
        const state = mayBeANodes(frontend, context) ? 'node_address' : readiness;
        pings.set(address, { state, frontend, port, isReadyHere });
      }
    }
  }
  return pings;
}
