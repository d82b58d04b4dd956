// Puts questions to the chains on a flow's way, and keeps the conclusions.
import type { Requirement } from '../../layout/layout.generated.js';
import { within } from './hits.js';
import type { Age, HookPoint, Translator } from './traversal.js';
import type { NodeContext } from './node-context.js';
import type { Ranges } from './ranges.js';
import { Trait, type Ruleset } from './rules.js';
import type { Pace } from '../../support/pacing.js';
import { Walker, type Hit, type Search } from './walk.js';

export interface RequiredFlows extends Hit {
  readonly requirement: Requirement;
  /** Another way is as exact, so it is left out rather than widened where there is no room. */
  readonly isOptional?: boolean;
}

export type FaultKind =
  /** A NAT rule may take the flow, and a node port cannot be served once netfilter has passed it over. */
  | 'uncertain-nat'
  /** The rule asks, before translation, for what an entry of veer's making has too early. */
  | 'early-nat'
  /** The flow needs an entry of veer's making, which lacks what the rule would give it. */
  | 'zone'
  | 'helper'
  | 'label'
  | 'snat'
  /** Such an entry would skip the rule, which may drop the flow. */
  | 'nat-drop'
  /** It needs such an entry, and whether the rule would masquerade it has to be guessed. */
  | 'uncertain-masquerade'
  /** The node's flow loses its first packet, or all, because the rule may stop it under kube-proxy. */
  | 'node-closed'
  /** Where it goes through conntrack, the node's connection has to send its SYN twice. */
  | 'node-delayed'
  /** The rule sees the node's flow in a way that may stop it, which it would not under kube-proxy. */
  | 'node-lost';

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
  /** For the questions that have no more careful answer, so that the best guess is wanted. */
  readonly #guess: Pick<Search, 'around' | 'mark'>;

  constructor(
    ruleset: Ruleset,
    readonly facts: NodeContext,
    pace: Pace,
  ) {
    const { devices } = facts;
    // An ipset changes unannounced, so only a guess goes by its members.
    this.walker = new Walker(ruleset, { devices, ipset: () => undefined }, pace);
    const marks = ruleset.baseChains
      .filter(({ hook }) => !hook?.isNat)
      .reduce((bits, chain) => bits | this.walker.markBitsOf(chain), 0);
    this.#guess = {
      around: {
        devices,
        outDevices: devices,
        clientPorts: CLIENT_PORTS,
        ipset: (index) => ruleset.ipset(index),
      },
      mark: { mask: ~marks, value: 0 },
    };
  }

  requirement(requirement: Requirement, hits: readonly Hit[], { isOptional = false } = {}): void {
    for (const hit of hits) this.requirements.push({ ...hit, requirement, isOptional });
  }

  fault(kind: FaultKind, hits: readonly Hit[]): void {
    for (const hit of hits) this.faults.push({ ...hit, kind });
  }

  /** The rules with those traits that may act on the stops' flows. What NAT chains do is a guess, but for drops. */
  async search(
    stops: readonly HookPoint[],
    translator: Translator,
    age: Age,
    traits: number,
    { guess = false } = {},
  ): Promise<Hit[]> {
    const hits: Hit[][] = [];
    for (const { chain, hook, flows, parts, view, isReply, entersAlike } of stops) {
      if (!(this.walker.traitsOf(chain) & traits)) continue;
      const other = entersAlike && (translator === entersAlike ? 'kubeProxy' : entersAlike);
      const views = { view: view(translator, age), unlike: other && view(other, age) };
      const guessed = guess ? traits : hook.isNat ? traits & ~Trait.STOPS : 0;
      const found = [
        ...(await this.walker.search(chain, [flows], { ...views, traits: traits & ~guessed })),
        ...(await this.walker.search(chain, [flows], { ...views, traits: guessed, ...this.#guess })),
      ];
      // Such a chain is bound to some devices, so no flow is sure to meet it.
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

  /** The rules that may treat the stops' flows otherwise than under kube-proxy. */
  async compare(
    stops: readonly HookPoint[],
    translator: Translator,
    age: Age,
    effects = EFFECTS,
  ): Promise<Hit[]> {
    const hits: Hit[][] = [];
    for (const { chain, flows, view } of stops)
      hits.push(
        await this.walker.compare(chain, [flows], [view('kubeProxy', age), view(translator, age)], effects),
      );
    return hits.flat();
  }

  /** Under kube-proxy, a flow that is tracked in only one direction is translated in only one, and fails. */
  async untracked(stops: readonly HookPoint[]): Promise<Hit[]> {
    const hits = await this.search(stops, 'kubeProxy', 'any', Trait.DIVERTS, { guess: true });
    return hits.filter(({ rule }) => rule?.action.kind === 'notrack');
  }
}
