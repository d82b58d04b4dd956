// Reads what the programs have seen of each backend's handshakes.

import * as layout from '../layout/layout.generated.js';
import { BackendFlag } from '../layout/layout.generated.js';
import { judge, type Evidence } from '../model/evidence.js';
import type { AddressPort } from '../support/address.js';
import type { Dataplane } from './dataplane.js';
import { mapSeconds } from './flow-scan.js';
import { readServicePort, visitEntries, type ServicePort } from './service-counters.js';

/** A backend of one Service port that this node has called. */
export interface CalledBackend extends AddressPort {
  readonly servicePort: ServicePort;
  readonly onNode: boolean;
  readonly evidence: Evidence;
}

function judgeMember({ flags }: layout.Member, values: Buffer, offset: number, now: number): Evidence {
  const takesFlows = (flags & (BackendFlag.IN_CLUSTER_SET | BackendFlag.IN_LOCAL_SET)) !== 0;
  return judge(layout.evidence.read(values, offset), takesFlows, now);
}

/** Undefined if this node has not called the member, or has forgotten it. */
export function evidenceOf(dataplane: Dataplane, member: layout.Member): Evidence | undefined {
  if (member.evidenceId === 0) return undefined;
  const key = layout.evidenceKey.encode({ ...member.key, id: member.evidenceId });
  const value = dataplane.map('evidence').lookup(key);
  return value && judgeMember(member, value, 0, mapSeconds());
}

/** The table keeps the entries of removed members until it needs their room. Those are left out. */
export async function readCalledBackends(dataplane: Dataplane): Promise<CalledBackend[]> {
  const backends: CalledBackend[] = [];
  const ports = new Map<bigint, ServicePort>();
  // One reading of the clock, so that the backends' ages can be compared.
  const now = mapSeconds();
  await visitEntries(dataplane.map('evidence'), (values, offset, keys, keyOffset) => {
    const { serviceId, address, port, id } = layout.evidenceKey.read(keys, keyOffset);
    const stored = dataplane.map('members').lookup(layout.memberKey.encode({ serviceId, address, port }));
    const member = stored && layout.member.read(stored, 0);
    if (member?.evidenceId !== id) return;
    if (!ports.has(serviceId)) {
      const at = keyOffset + layout.evidenceKey.offsets.serviceId;
      const service = dataplane.map('services').lookup(keys.subarray(at, at + 8));
      if (!service) return;
      ports.set(serviceId, readServicePort(service, 0));
    }
    backends.push({
      servicePort: ports.get(serviceId)!,
      address,
      port,
      onNode: (member.flags & BackendFlag.ON_NODE) !== 0,
      evidence: judgeMember(member, values, offset, now),
    });
  });
  return backends;
}
