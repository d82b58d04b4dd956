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
  // In name order, so that the order in which slices arrived never decides between two copies of a backend.
  for (const slice of slices.toSorted((a, b) => compareText(a.name, b.name))) {
    if (slice.addressType !== family || slice.endpoints.length === 0) continue;
    for (const { name, protocol, port } of slice.ports) {
      const targets = byPort.get(`${protocol}/${name}`);
      if (targets && isPort(port) && targets.at(-1)?.slice !== slice) targets.push({ slice, port });
    }
  }
  return lists;
}
