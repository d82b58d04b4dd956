// The Analyser runs searches over a list of hook points, and collects the requirements and faults that the
// callers derive from the hits. See analyse.ts for an overview.
import type { Requirement } from '../../layout/layout.generated.js';
import { within } from './hits.js';
import type { Age, HookPoint, Translator } from './traversal.js';
import type { NodeContext } from './node-context.js';
import type { Ranges } from './ranges.js';
import { Trait, type Ruleset } from './rules.js';
import type { Pace } from '../../support/pacing.js';
import { Walker, type Hit, type Search } from './walk.js';

/**
 * A requirement is a constraint that a rule puts on how veer handles a flow, such as "go through conntrack"
 * or "take no shortcut"; bpf/layout/firewall.h lists them.
 * This type is a hit whose flows have that requirement.
 */
export interface RequiredFlows extends Hit {
  readonly requirement: Requirement;
  /** The flows are also handled exactly without it, so it is omitted rather than widened if regions run out. */
  readonly isOptional?: boolean;
}

export type FaultKind =
  /** A NAT rule may take the flow, so it is left to netfilter. A node port is refused if the rule does not. */
  | 'uncertain-nat'
  /** A rule before destination NAT tests for NAT, which a conntrack entry made by veer has too early. */
  | 'early-nat'
  /** These four: the flow needs a conntrack entry made by veer, which lacks what the rule would give it. */
  | 'zone'
  | 'helper'
  | 'label'
  | 'snat'
  /** A conntrack entry made by veer would skip a NAT rule that may drop the flow. */
  | 'nat-drop'
  /** The flow needs a conntrack entry made by veer, which has to guess whether the rule would masquerade it. */
  | 'uncertain-masquerade'
  /** The node's flow loses its first packet, or all, because the rule may stop it under kube-proxy. */
  | 'node-closed'
  /** If the node's connection goes through conntrack, it has to send its SYN twice. */
  | 'node-delayed'
  /** The rule may stop the node's flow under veer, although it would not under kube-proxy. */
  | 'node-lost';

/** A fault is a hit whose flows veer cannot handle exactly as kube-proxy would. `veer doctor` reports faults. */
export interface Fault extends Hit {
  readonly kind: FaultKind;
}

/** The traits of a rule that does something to a flow. */
export const EFFECTS = Trait.STOPS | Trait.DIVERTS | Trait.EXTENDS_ENTRY | Trait.ALTERS;

/** Linux's default range. */
const CLIENT_PORTS: Ranges = [[32_768n, 60_999n]];

export class Analyser {
  readonly requirements: RequiredFlows[] = [];
  readonly faults: Fault[] = [];
  readonly walker: Walker;
  /** Assumptions for the searches that have no safe answer, and so need the likeliest one. */
  readonly #guess: Pick<Search, 'context' | 'mark'>;

  constructor(
    ruleset: Ruleset,
    readonly nodeContext: NodeContext,
    pace: Pace,
  ) {
    const { devices } = nodeContext;
    // The kernel does not announce changes to an ipset, so only a guess relies on its members.
    this.walker = new Walker(ruleset, { devices, ipset: () => undefined }, pace);
    const marks = ruleset.baseChains
      .filter(({ hook }) => !hook?.isNat)
      .reduce((bits, chain) => bits | this.walker.markBitsOf(chain), 0);
    this.#guess = {
      context: {
        devices,
        outDevices: devices,
        clientPorts: CLIENT_PORTS,
        ipset: (index) => ruleset.ipset(index),
      },
      mark: { mask: ~marks, value: 0 },
    };
  }

  addRequirement(requirement: Requirement, hits: readonly Hit[], { isOptional = false } = {}): void {
    for (const hit of hits) this.requirements.push({ ...hit, requirement, isOptional });
  }

  addFault(kind: FaultKind, hits: readonly Hit[]): void {
    for (const hit of hits) this.faults.push({ ...hit, kind });
  }

  /**
   * Finds the rules with any of these traits that may act on the hook points' flows. The search uses the
   * assumptions of `#guess` if `guess` is set, and in NAT chains for every trait except STOPS.
   */
  async search(
    points: readonly HookPoint[],
    translator: Translator,
    age: Age,
    traits: number,
    { guess = false } = {},
  ): Promise<Hit[]> {
    const hits: Hit[][] = [];
    for (const { chain, hook, flows, parts, view, isReply, entersSameUnder } of points) {
      if (!(this.walker.traitsOf(chain) & traits)) continue;
      const other = entersSameUnder && (translator === entersSameUnder ? 'kubeProxy' : entersSameUnder);
      const views = { view: view(translator, age), otherView: other && view(other, age) };
      const guessed = guess ? traits : hook.isNat ? traits & ~Trait.STOPS : 0;
      const found = [
        ...(await this.walker.search(chain, [flows], { ...views, traits: traits & ~guessed })),
        ...(await this.walker.search(chain, [flows], { ...views, traits: guessed, ...this.#guess })),
      ];
      // An ingress or egress chain is bound to particular devices, so no flow is sure to meet it.
      const isOnDevices = hook.name === 'ingress' || hook.name === 'egress';
      hits.push(
        (parts ? within(found, parts) : found).map((hit) => ({
          ...hit,
          isReply,
          hook: hook.name,
          isNat: hook.isNat,
          sure: hit.sure && !isOnDevices,
        })),
      );
    }
    return hits.flat();
  }

  /** Finds the rules that may treat the hook points' flows differently under `translator` than under kube-proxy. */
  async compare(
    points: readonly HookPoint[],
    translator: Translator,
    age: Age,
    effects = EFFECTS,
  ): Promise<Hit[]> {
    const hits: Hit[][] = [];
    for (const { chain, flows, view } of points)
      hits.push(
        await this.walker.compare(chain, [flows], [view('kubeProxy', age), view(translator, age)], effects),
      );
    return hits.flat();
  }

  /**
   * Finds the notrack rules that the flows meet. Under kube-proxy, a flow that is tracked in only one
   * direction is translated in only that direction, and fails.
   */
  async untracked(points: readonly HookPoint[]): Promise<Hit[]> {
    const hits = await this.search(points, 'kubeProxy', 'any', Trait.DIVERTS, { guess: true });
    return hits.filter(({ rule }) => rule?.action.kind === 'notrack');
  }
}
