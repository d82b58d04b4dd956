// The entry point of the firewall analysis. It finds what the node's netfilter rules require of each Service
// flow so that they decide as they would under kube-proxy, and where veer cannot achieve that.
//
// The code in read/ turns the kernel's rules into a Ruleset (rules.ts). traversal.ts lists the hook points
// that a flow meets, and the view that each has of it under kube-proxy and under veer. walk.ts follows sets
// of flows (boxes.ts) through a chain, tests each rule with matching.ts, and returns hits: rules with the
// flows that they act on. forwarded-flows.ts, node-flows.ts and cached-verdicts.ts run such searches through
// an Analyser, and turn the hits into requirements and faults. regions.ts then packs the requirements into
// regions for the BPF programs, and `veer doctor` reports the faults.
// None of this depends on which Services exist.
import { FAMILIES, type Family } from '../../support/address.js';
import { analyseCachedVerdicts } from './cached-verdicts.js';
import { analyseForwardedFlows, analyseForwardedNat } from './forwarded-flows.js';
import { Analyser, type RequiredFlows, type Fault } from './analyser.js';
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

/** The first part of an analysis. It covers the NAT chains, and takes far less time than the rest. */
export interface NatAnalysis {
  /** The NAT chains' requirements. The full analysis lists these first. */
  readonly requirements: readonly RequiredFlows[];
  /** Completes the analysis. Call it at most once. */
  analyseRest(pace: Pace): Promise<Analysis>;
}

export async function analyseNat(
  ruleset: Ruleset,
  nodeContext: NodeContext,
  firstPace: Pace,
): Promise<NatAnalysis> {
  let pace = firstPace;
  const analyser = new Analyser(ruleset, nodeContext, () => pace());
  const topologies = FAMILIES.map((family) => ({ family, chains: ruleset.baseChains, nodeContext }));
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

export async function analyse(ruleset: Ruleset, nodeContext: NodeContext): Promise<Analysis> {
  const pace: Pace = () => undefined;
  return (await analyseNat(ruleset, nodeContext, pace)).analyseRest(pace);
}
