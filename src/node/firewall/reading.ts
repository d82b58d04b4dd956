// What the node's rules demand of each Service flow, and where no way of veer's is exact.
import { FAMILIES, type Family } from '../../support/address.js';
import { readForwardedFlows, readForwardedNat } from './forwarded-flows.js';
import { Inquiry, type Demanded, type Fault } from './inquiry.js';
import type { NodeFacts } from './node-facts.js';
import { nodeStops } from './journeys.js';
import { readNodeFlows } from './node-flows.js';
import type { Ruleset } from './rules.js';
import type { Pace } from './walk.js';

export interface Reading {
  readonly demands: readonly Demanded[];
  readonly faults: readonly Fault[];
  /** The families in which some rule may stop a pod's or an outside client's packet. */
  readonly filters: readonly Family[];
}

export interface ReadingOptions {
  readonly pace?: Pace;
  /** Gets the demands of the NAT chains as soon as they are known, which is well before the rest. */
  readonly onNat?: (demands: readonly Demanded[]) => void;
}

export async function readDemands(
  ruleset: Ruleset,
  facts: NodeFacts,
  { pace = () => undefined, onNat }: ReadingOptions = {},
): Promise<Reading> {
  const inquiry = new Inquiry(ruleset, facts, pace);
  const terrains = FAMILIES.map((family) => ({ family, chains: ruleset.baseChains, facts }));
  for (const terrain of terrains) await readForwardedNat(inquiry, terrain);
  onNat?.([...inquiry.demands]);
  const filters: Family[] = [];
  for (const terrain of terrains) {
    if (await readForwardedFlows(inquiry, terrain)) filters.push(terrain.family);
    await readNodeFlows(inquiry, nodeStops(terrain));
  }
  return { demands: inquiry.demands, faults: inquiry.faults, filters };
}
