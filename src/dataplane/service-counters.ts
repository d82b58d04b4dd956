// Reads the programs' counters for each Service. The scans yield to the event loop, because the agent runs them too.

import { PROTOCOL_NUMBERS } from '../compile/compile.js';
import { pauseIfDue } from '../support/pacing.js';
import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import type { Family } from '../support/address.js';
import type { Dataplane } from './dataplane.js';
import { frontend, FrontendFlag, member, backendStats, service } from '../layout/layout.generated.js';

export const COUNTERS = [
  'connections',
  'bytesToBackends',
  'bytesFromBackends',
  'unanswered',
  'turnedAway',
  'refused',
  'icmpErrors',
] as const;
export type Counters = Record<(typeof COUNTERS)[number], number>;

/** One port of a Service in one family: an entry of the services map. */
export interface ServicePort extends Counters {
  /** namespace/name */
  readonly service: string;
  readonly port: number;
  readonly protocol: string;
  readonly family: Family;
}

const PROTOCOL_NAMES = new Map(Object.entries(PROTOCOL_NUMBERS).map(([name, number]) => [number, name]));

export function protocolName(protocol: number): string {
  return PROTOCOL_NAMES.get(protocol) ?? String(protocol);
}

export function nameIn(padded: Buffer): string {
  const end = padded.indexOf(0);
  return padded.toString('utf8', 0, end < 0 ? padded.length : end);
}

export function readServicePort(values: Buffer, offset: number): ServicePort {
  const entry = service.read(values, offset);
  return {
    service: nameIn(entry.name),
    port: entry.port,
    protocol: protocolName(entry.protocol),
    family: entry.isV6 ? 'IPv6' : 'IPv4',
    connections: Number(entry.connections),
    bytesToBackends: Number(entry.bytesToBackends),
    bytesFromBackends: Number(entry.bytesFromBackends),
    unanswered: Number(entry.unanswered),
    turnedAway: Number(entry.turnedAway),
    refused: Number(entry.refused),
    icmpErrors: Number(entry.icmpErrors),
  };
}

/** The Buffers are valid only during the call. */
export async function visitEntries(
  map: BpfMap,
  visit: (values: Buffer, offset: number, keys: Buffer, keyOffset: number) => void,
): Promise<void> {
  const { keySize, valueBytes } = map.info();
  for (const { count, keys, values } of scanMap(map)) {
    for (let index = 0; index < count; index++) visit(values, index * valueBytes, keys, index * keySize);
    await pauseIfDue();
  }
}

/** Returns, by id, the ports that have had traffic on this node. Other ports are not decoded. */
export async function readUsedPorts(dataplane: Dataplane): Promise<Map<bigint, ServicePort>> {
  const ports = new Map<bigint, ServicePort>();
  // The node of a backend with direct return counts its replies' bytes, but not its connections.
  const { connections, turnedAway, bytesFromBackends } = service.offsets;
  const counters = [connections, turnedAway, bytesFromBackends];
  await visitEntries(dataplane.map('services'), (values, offset, keys, keyOffset) => {
    if (counters.some((at) => values.readBigUInt64LE(offset + at)))
      ports.set(keys.readBigUInt64LE(keyOffset), readServicePort(values, offset));
  });
  return ports;
}

/** A backend counts once for each port on which it is sidelined. */
export async function countSidelined(dataplane: Dataplane): Promise<number> {
  const untilAt = member.offsets.stats + backendStats.offsets.sidelinedUntil;
  const byService = new Map<bigint, number>();
  await visitEntries(dataplane.map('members'), (values, offset) => {
    if (values.readUInt32LE(offset + untilAt) === 0) return;
    const { serviceId } = member.read(values, offset).key;
    byService.set(serviceId, (byService.get(serviceId) ?? 0) + 1);
  });
  if (byService.size === 0) return 0;

  // A member's `sidelinedUntil` stays set after its Service turns the option off, so check the frontend's flag too.
  let total = 0;
  await visitEntries(dataplane.map('frontends'), (values, offset) => {
    if (!(values.readUInt16LE(offset + frontend.offsets.flags) & FrontendFlag.SIDELINE)) return;
    const serviceId = values.readBigUInt64LE(offset + frontend.offsets.serviceId);
    total += byService.get(serviceId) ?? 0;
    byService.delete(serviceId);
  });
  return total;
}
