// Reads and writes the firewall analysis, in the `readings` map, and its lease, in the `firewall_lease` map.
import { addon } from '../native/addon.js';
import { slotKey } from './counters.js';
import type { Dataplane } from './dataplane.js';
import { mapSeconds } from './flow-scan.js';
import {
  firewallLease,
  analysis,
  region,
  RegionDevice,
  regionReason,
  type FirewallLease,
  type Region,
} from '../layout/layout.generated.js';
import { FIRST_SLOT } from './pins.js';

type Maps = Pick<Dataplane, 'map'>;

export interface StoredAnalysis {
  /** AnalysisFlag bits. */
  readonly flags: number;
  readonly regions: readonly (Region & { readonly reason: string })[];
}

const readLease = (maps: Maps): FirewallLease =>
  firewallLease.read(maps.map('firewall_lease').lookup(FIRST_SLOT)!, 0);

function writeLease(maps: Maps, changes: Partial<FirewallLease>): void {
  maps.map('firewall_lease').update(FIRST_SLOT, firewallLease.encode({ ...readLease(maps), ...changes }));
}

const inForce = (maps: Maps): Buffer => maps.map('readings').lookup(slotKey(readLease(maps).generation & 1))!;

/** Lets the programs trust the current analysis for this long from now. */
export function renewLease(maps: Maps, milliseconds: number): void {
  writeLease(maps, { expires: addon().monotonicNs() + BigInt(milliseconds) * 1_000_000n });
}

/** Sets the expiry to 0 and not to now, because the programs read a clock that lags by up to a tick. */
export function endLease(maps: Maps): void {
  writeLease(maps, { expires: 0n });
}

export function leaseHolds(maps: Maps, forMilliseconds = 0): boolean {
  return readLease(maps).expires > addon().monotonicNs() + BigInt(forMilliseconds) * 1_000_000n;
}

/** Puts an analysis in force. An identical analysis is not written, because each write has open flows checked again. */
export function writeAnalysis(maps: Maps, { flags, regions }: StoredAnalysis): void {
  const requirementsOf = (isNodes: boolean): number =>
    regions
      .filter(({ device }) => (device.first === RegionDevice.NODE) === isNodes)
      .reduce((bits, { requirement }) => bits | (1 << requirement), 0);
  const stored = inForce(maps);
  const wanted = analysis.encode({
    flags,
    second: stored.readUInt32LE(analysis.offsets.second),
    count: regions.length,
    forwardedRequirements: requirementsOf(false),
    nodeRequirements: requirementsOf(true),
  });
  for (const [index, each] of regions.entries()) {
    region.encode(each).copy(wanted, analysis.offsets.regions + index * region.size);
    wanted.write(each.reason, analysis.offsets.reasons + index * regionReason.size, regionReason.size);
  }
  if (wanted.equals(stored)) return;
  // Record the next second, because the current second may end before the programs see the new analysis.
  wanted.writeUInt32LE(mapSeconds() + 1, analysis.offsets.second);
  const generation = (readLease(maps).generation + 1) >>> 0;
  maps.map('readings').update(slotKey(generation & 1), wanted);
  writeLease(maps, { generation });
}

export function readAnalysis(maps: Maps): StoredAnalysis {
  const stored = inForce(maps);
  const reasonAt = (offset: number): string =>
    stored.toString('utf8', offset, offset + regionReason.size).split('\0', 1)[0]!;
  return {
    flags: stored.readUInt32LE(analysis.offsets.flags),
    regions: Array.from({ length: stored.readUInt32LE(analysis.offsets.count) }, (_, index) => ({
      ...region.read(stored, analysis.offsets.regions + index * region.size),
      reason: reasonAt(analysis.offsets.reasons + index * regionReason.size),
    })),
  };
}
