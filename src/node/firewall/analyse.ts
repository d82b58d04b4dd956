// What the node's rules demand of each Service flow, and where no way of veer's is exact.
import { FAMILIES, type Family } from '../../support/address.js';
import { analyseCachedVerdicts } from './cached-verdicts.js';
import { analyseForwardedFlows, analyseForwardedNat } from './forwarded-flows.js';
import { Analyser, type RequiredFlows, type Fault } from './analysis.js';
import type { NodeContext } from './node-context.js';
import { nodeHookPoints } from './traversal.js';
import { analyseNodeFlows } from './node-flows.js';
import { Trait, type Ruleset } from './rules.js';
import type { Pace } from '../../support/pacing.js';

export interface Analysis {
  readonly requirements: readonly RequiredFlows[];
  readonly faults: readonly Fault[];
  /** The families in which some rule may stop a pod's or an outside client's packet. */
  readonly filters: readonly Family[];
  /** Whether some rule may label a connection. */
  readonly labels: boolean;
}

/** The first part of a reading, which takes far less time than the rest. */
export interface NatAnalysis {
  /** Those of the NAT chains, with which the whole reading's begin. */
  readonly requirements: readonly RequiredFlows[];
  /** To be called at most once. */
  analyseRest(pace: Pace): Promise<Analysis>;
}

export async function analyseNat(
  ruleset: Ruleset,
  facts: NodeContext,
  firstPace: Pace,
): Promise<NatAnalysis> {
  let pace = firstPace;
  const analyser = new Analyser(ruleset, facts, () => pace());
  const topologies = FAMILIES.map((family) => ({ family, chains: ruleset.baseChains, facts }));
  for (const topology of topologies) await analyseForwardedNat(analyser, topology);
  return {
    requirements: [...analyser.requirements],
    async analyseRest(laterPace) {
      pace = laterPace;
      const filters: Family[] = [];
      for (const topology of topologies) {
        if (await analyseForwardedFlows(analyser, topology)) filters.push(topology.family);
        await analyseCachedVerdicts(analyser, topology);
        await analyseNodeFlows(analyser, nodeHookPoints(topology));
      }
      const labels = ruleset.baseChains.some(
        (chain) => analyser.walker.traitsOf(chain) & Trait.EXTENDS_ENTRY,
      );
      return { requirements: analyser.requirements, faults: analyser.faults, filters, labels };
    },
  };
}

export async function analyse(ruleset: Ruleset, facts: NodeContext): Promise<Analysis> {
  const pace: Pace = () => undefined;
  return (await analyseNat(ruleset, facts, pace)).analyseRest(pace);
}
