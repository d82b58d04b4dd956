// What the node's rules demand of each Service flow, and where no way of veer's is exact.
import { FAMILIES, type Family } from '../../support/address.js';
import { readCachedVerdicts } from './cached-verdicts.js';
import { readForwardedFlows, readForwardedNat } from './forwarded-flows.js';
import { Inquiry, type Demanded, type Fault } from './analysis.js';
import type { NodeFacts } from './node-context.js';
import { nodeStops } from './traversal.js';
import { readNodeFlows } from './node-flows.js';
import { Trait, type Ruleset } from './rules.js';
import type { Pace } from './walk.js';

export interface Reading {
  readonly demands: readonly Demanded[];
  readonly faults: readonly Fault[];
  /** The families in which some rule may stop a pod's or an outside client's packet. */
  readonly filters: readonly Family[];
  /** Whether some rule may label a connection. */
  readonly labels: boolean;
}

/** The first part of a reading, which takes far less time than the rest. */
export interface NatReading {
  /** Those of the NAT chains, with which the whole reading's begin. */
  readonly demands: readonly Demanded[];
  /** To be called at most once. */
  readRest(pace: Pace): Promise<Reading>;
}

export async function readNat(ruleset: Ruleset, facts: NodeFacts, firstPace: Pace): Promise<NatReading> {
  let pace = firstPace;
  const inquiry = new Inquiry(ruleset, facts, () => pace());
  const terrains = FAMILIES.map((family) => ({ family, chains: ruleset.baseChains, facts }));
  for (const terrain of terrains) await readForwardedNat(inquiry, terrain);
  return {
    demands: [...inquiry.demands],
    async readRest(laterPace) {
      pace = laterPace;
      const filters: Family[] = [];
      for (const terrain of terrains) {
        if (await readForwardedFlows(inquiry, terrain)) filters.push(terrain.family);
        await readCachedVerdicts(inquiry, terrain);
        await readNodeFlows(inquiry, nodeStops(terrain));
      }
      const labels = ruleset.baseChains.some((chain) => inquiry.walker.traitsOf(chain) & Trait.EXTENDS_ENTRY);
      return { demands: inquiry.demands, faults: inquiry.faults, filters, labels };
    },
  };
}

export async function readDemands(ruleset: Ruleset, facts: NodeFacts): Promise<Reading> {
  const pace: Pace = () => undefined;
  return (await readNat(ruleset, facts, pace)).readRest(pace);
}
