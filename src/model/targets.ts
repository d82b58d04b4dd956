// Which of a Service's slices serve which of its ports.

import type { Protocol, SliceRecord } from '../kube/records.js';
import type { Family } from '../support/address.js';
import { compareText } from './claims.js';

export interface PortIdentity {
  readonly name: string;
  readonly protocol: Protocol;
  readonly family: Family;
}

/** A slice, and the number on which its endpoints serve a Service port. */
export interface Target {
  readonly slice: SliceRecord;
  readonly port: number;
}

/** The name of the port that stands for a Service's port ranges. The API allows no such name. */
export const RANGES_PORT_NAME = 'port ranges';
/** The number of that port and of its backends: each flow keeps the port that it called. */
export const SAME_PORT = 0;

export function isPort(port: number): boolean {
  return port >= 1 && port <= 65535;
}

/**
 * Gives the targets of each of `ports` in one family, in the order of `ports`. Each slice is read once,
 * because searching the slices for each port would take time in proportion to ports times slices.
 */
export function targetsOf(
  ports: readonly Omit<PortIdentity, 'family'>[],
  family: Family,
  slices: readonly SliceRecord[],
): (readonly Target[])[] {
  const byPort = new Map<string, Target[]>();
  const lists = ports.map(({ name, protocol }) => {
    const key = `${protocol}/${name}`;
    return byPort.get(key) ?? byPort.set(key, []).get(key)!;
  });
  // Every slice serves the port ranges, whichever ports it has.
  const ofRanges = lists.filter((_, index) => ports[index]!.name === RANGES_PORT_NAME);
  // In name order, so that the order in which slices arrived never decides between two copies of a backend.
  for (const slice of slices.toSorted((a, b) => compareText(a.name, b.name))) {
    if (slice.addressType !== family || slice.endpoints.length === 0) continue;
    for (const targets of ofRanges) targets.push({ slice, port: SAME_PORT });
    for (const { name, protocol, port } of slice.ports) {
      const targets = byPort.get(`${protocol}/${name}`);
      if (targets && isPort(port) && targets.at(-1)?.slice !== slice) targets.push({ slice, port });
    }
  }
  return lists;
}
