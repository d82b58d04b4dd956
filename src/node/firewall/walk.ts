// Walks sets of flows through a chain and the chains that it jumps to, and reports the rules that may act on
// them. The walk over-approximates: a flow that may or may not match a rule continues down both branches.
import type { Pace } from '../../support/pacing.js';
import { compact, exclude, hull, join, overlap, type Box } from './boxes.js';
import {
  differingTraits,
  partition,
  distinguishes,
  type Mark,
  type MatchContext,
  type View,
} from './matching.js';
import { Trait, traitsOf, type Action, type Chain, type Hook, type Rule, type Ruleset } from './rules.js';

/** A set of flows at one point of the walk. */
interface Flows {
  readonly box: Box;
  /** If true, every flow in the box gets here unless it was dropped earlier. If false, any of them may or may not. */
  readonly sure: boolean;
  readonly mark: Mark;
}

/**
 * A hit is a rule together with the flows that it acts on. A hit without a rule stands for the chain's
 * policy, or for a chain that is too large to walk.
 */
export interface Hit {
  readonly box: Box;
  /** If true, the rule acts on every flow in the box that was not dropped earlier. If false, it may act on any. */
  readonly sure: boolean;
  readonly chain: Chain;
  readonly rule?: Rule;
  /** The base chain's rule that led the flows to `rule`, or `rule` itself if that is in the base chain. */
  readonly baseRule?: Rule;
  /** The rule acts on the flows' replies, not their requests. */
  readonly isReply?: boolean;
  /** The netfilter hook of the base chain. */
  readonly hook?: Hook['name'];
  /** The base chain is a NAT chain. */
  readonly isNat?: boolean;
}

/** What Walker.search looks for, and what it assumes. */
export interface Search {
  readonly view: View;
  /** The rules to report are those with any of these traits. A policy of drop counts as STOPS. */
  readonly traits: number;
  /** A further filter on the rules that are reported. */
  readonly isWanted?: (rule: Rule) => boolean;
  /** What is known of the mark at the start. */
  readonly mark?: Mark;
  readonly context?: MatchContext;
  /** If present, a flow's hits are ignored until it meets a rule that may treat it differently in this view. */
  readonly otherView?: View;
}

const UNKNOWN_MARK: Mark = { mask: 0, value: 0 };
/** Above this many sets of flows, a walk merges them into their hull. */
const MAX_FLOW_SETS = 24;
/** The same limit for the boxes in SearchState.diverged. */
const MAX_DIVERGED = 6;
/**
 * A longer chain, such as a list of banned addresses, is not walked.
 * It is assumed to do all that its traits allow.
 */
const MAX_RULES = 1000;
/** How many decoded rules a Walker caches. */
const MAX_DECODED = 4000;
const MAX_HITS = 2048;
/** How many times one search may test a set of flows against a rule. */
const MAX_STEPS = 20_000;
/** The kernel's limit for nftables. */
const MAX_JUMP_DEPTH = 16;
const FINAL_ACTIONS: readonly Action['kind'][] = ['accept', 'drop', 'dnat', 'snat'];

/** Ends a search that has exceeded a limit. The caller then reports every flow as a possible hit. */
class TooLarge extends Error {}

function joinFlows(a: Flows, b: Flows): Flows | undefined {
  const isAlike = a.sure === b.sure && a.mark.mask === b.mark.mask && a.mark.value === b.mark.value;
  const box = isAlike ? join(a.box, b.box) : undefined;
  return box && withBox(a, box);
}

function bounded(flows: readonly Flows[]): Flows[] {
  const joined = flows.length > MAX_FLOW_SETS ** 2 ? flows : compact(flows, joinFlows);
  if (joined.length <= MAX_FLOW_SETS) return [...joined];
  return [{ box: hull(joined.map(({ box }) => box)), sure: false, mark: UNKNOWN_MARK }];
}

const withBox = ({ sure, mark }: Flows, box: Box): Flows => ({ box, sure, mark });
const unsure = ({ box, mark }: Flows): Flows => ({ box, sure: false, mark });

/** What remains known of a mark after an action that may set any of `bits`, and may clear any bit. */
const stillClear = ({ mask, value }: Mark, bits: number): Mark => ({ mask: mask & ~value & ~bits, value: 0 });

function marked(flows: Flows, action: Extract<Action, { kind: 'mark' }>, surely: boolean): Flows {
  const { mask, value } = flows.mark;
  if (!action.writes) return { ...flows, mark: stillClear(flows.mark, action.bits) };
  const written = action.writes;
  const known = surely ? mask | written.mask : mask & ~(written.mask & (value ^ written.value));
  return { ...flows, mark: { mask: known, value: ((value & ~written.mask) | written.value) & known } };
}

const mayActDifferently = ({ matches, action }: Rule, a: View, b: View): boolean =>
  matches.some((match) => distinguishes(match, a, b)) ||
  (action.kind === 'other' && (action.traits & differingTraits(a, b)) !== 0);

/** One search's state. */
interface SearchState
  extends Required<Omit<Search, 'otherView' | 'isWanted'>>, Pick<Search, 'otherView' | 'isWanted'> {
  /** The flows that some rule so far may have treated differently in `otherView`. */
  diverged: Box[];
  baseRule?: Rule;
  readonly hits: Hit[];
  /** The flows that may have received a final verdict, in the order of the walk. */
  readonly ended: Box[];
  steps: number;
}

function addDiverged(state: SearchState, boxes: readonly Box[]): void {
  const all = [...state.diverged, ...boxes];
  const joined = all.length > MAX_FLOW_SETS ? all : compact(all, join);
  state.diverged = joined.length > MAX_DIVERGED ? [hull(joined)] : joined;
}

/** What a chain may do, together with all the chains that it can reach. */
interface Summary {
  traits: number;
  markBits: number;
  hasOtherSets: boolean;
}

export class Walker {
  readonly #decoded = new Map<Chain, (readonly [traits: number, Rule])[]>();
  #cacheSpace = MAX_DECODED;
  readonly #summaries = new Map<Chain, Summary>();

  constructor(
    readonly ruleset: Ruleset,
    readonly context: MatchContext,
    private readonly pace: Pace,
  ) {}

  /** The traits of the chain's policy and rules, and of all the chains that it can reach. */
  traitsOf(chain: Chain): number {
    return this.#summaryOf(chain).traits;
  }

  /** The mark bits that the chain, or any chain that it can reach, may set. */
  markBitsOf(chain: Chain): number {
    return this.#summaryOf(chain).markBits;
  }

  /** Whether the chain, or any chain that it can reach, tests an ipset that may hold more than addresses. */
  hasOtherSets(chain: Chain): boolean {
    return this.#summaryOf(chain).hasOtherSets;
  }

  #summaryOf(chain: Chain): Summary {
    let summary = this.#summaries.get(chain);
    if (summary) return summary;
    summary = {
      traits: chain.traits | (chain.hook?.policy === 'drop' ? Trait.STOPS : 0),
      markBits: chain.markBits,
      hasOtherSets: chain.ipsets.some((index) => !this.ruleset.isAddressSet(index)),
    };
    this.#summaries.set(chain, summary);
    for (const name of chain.targets) {
      const target = this.ruleset.find(chain, name);
      if (!target) continue;
      const { traits, markBits, hasOtherSets } = this.#summaryOf(target);
      summary.hasOtherSets ||= hasOtherSets;
      summary.traits |= traits;
      summary.markBits |= markBits;
    }
    return summary;
  }

  /** Finds the rules with any of the search's traits that may act on any of the flows. */
  async search(chain: Chain, boxes: readonly Box[], search: Search): Promise<Hit[]> {
    if (!(this.traitsOf(chain) & search.traits)) return [];
    const state = this.#start(search);
    const flows = boxes.map((box) => ({ box, sure: true, mark: state.mark }));
    try {
      const left = await this.#follow(chain, flows, state, 0);
      if (chain.hook?.policy === 'drop' && search.traits & Trait.STOPS)
        state.hits.push(...left.map(({ box, sure }) => ({ box, sure, chain })));
    } catch (error) {
      if (!(error instanceof TooLarge)) throw error;
      state.hits.push(...boxes.map((box) => ({ box, sure: false, chain })));
    }
    return state.hits;
  }

  /**
   * Finds the rules of a base chain that may treat the flows differently in two views. Only differences that
   * lead to a rule with one of the `effects` traits, or change a flow's course, count. Up to the first rule
   * that distinguishes the views, a flow takes the same course in both.
   */
  async compare(chain: Chain, boxes: readonly Box[], views: [View, View], effects: number): Promise<Hit[]> {
    const traits = this.traitsOf(chain);
    if (!(traits & effects) || !(traits & differingTraits(...views))) return [];
    const state = this.#start({ view: views[0], traits: effects });
    try {
      await this.#compare(chain, boxes, views, state, 0);
      return state.hits;
    } catch (error) {
      if (!(error instanceof TooLarge)) throw error;
      return boxes.map((box) => ({ box, sure: false, chain }));
    }
  }

  #start(search: Search): SearchState {
    return {
      mark: UNKNOWN_MARK,
      context: this.context,
      ...search,
      hits: [],
      ended: [],
      diverged: [],
      steps: 0,
    };
  }

  /** Caches decoded rules: many searches visit the same few chains, and decoding is much of a visit's cost. */
  #rulesOf(chain: Chain, traits: number): Iterable<Rule> {
    let rules = this.#decoded.get(chain);
    if (!rules) {
      const count = chain.count(~0);
      if (count > Math.min(MAX_RULES, this.#cacheSpace)) return chain.rules(traits);
      this.#cacheSpace -= count;
      this.#decoded.set(
        chain,
        (rules = Array.from(chain.rules(~0), (rule) => [traitsOf(rule), rule] as const)),
      );
    }
    return rules.filter(([own]) => own & traits).map(([, rule]) => rule);
  }

  #step(state: SearchState, count: number, depth: number): Promise<void> | undefined {
    state.steps += count;
    if (state.steps > MAX_STEPS || state.hits.length > MAX_HITS || depth > MAX_JUMP_DEPTH)
      throw new TooLarge();
    return this.pace();
  }

  /** Returns the flows that come back from the chain. */
  async #follow(chain: Chain, entering: Flows[], state: SearchState, depth: number): Promise<Flows[]> {
    const { view, context, traits, hits } = state;
    const returned: Flows[] = [];
    let flows = entering;
    // Rules that drop are skipped unless the search asks for them.
    // That can only let more flows reach later rules.
    const wanted = traits | Trait.ENDS | Trait.JUMPS | Trait.ALTERS | Trait.DIVERTS | Trait.MASQUERADES;
    if (chain.count(wanted) > MAX_RULES) {
      const all = this.traitsOf(chain);
      addDiverged(
        state,
        flows.map(({ box }) => box),
      );
      if (all & traits) hits.push(...flows.map(({ box }) => ({ box, sure: false, chain })));
      state.ended.push(...flows.map(({ box }) => box));
      return flows.map((each) => ({
        ...each,
        sure: false,
        mark: all & Trait.ALTERS ? UNKNOWN_MARK : each.mark,
      }));
    }
    for (const rule of this.#rulesOf(chain, wanted)) {
      if (flows.length === 0) break;
      const pause = this.#step(state, flows.length, depth);
      if (pause) await pause;
      if (depth === 0) state.baseRule = rule;
      const { otherView, baseRule } = state;
      for (const each of otherView && mayActDifferently(rule, view, otherView) ? [view, otherView] : []) {
        const parts = flows.map(({ box }) => partition(box, rule.matches, each, UNKNOWN_MARK, context));
        addDiverged(
          state,
          parts.flatMap(({ yes, maybe }) => [...yes, ...maybe]),
        );
      }
      const [yes, maybe, no]: [Flows[], Flows[], Flows[]] = [[], [], []];
      for (const each of flows) {
        const parts = partition(each.box, rule.matches, view, each.mark, context);
        for (const box of parts.yes) yes.push(withBox(each, box));
        for (const box of parts.maybe) maybe.push(withBox(each, box));
        for (const box of parts.no) no.push(withBox(each, box));
      }
      const hit = [...yes, ...maybe.map(unsure)];
      if (hit.length === 0) continue;
      const { action } = rule;
      const isReported = traitsOf(rule) & traits && (state.isWanted?.(rule) ?? true);
      for (const { box: whole, sure } of isReported ? hit : []) {
        const boxes = otherView ? state.diverged.flatMap((diverged) => overlap(whole, diverged)) : [whole];
        hits.push(...boxes.map((box) => ({ box, sure, chain, rule, baseRule })));
      }

      if (action.kind === 'jump') {
        const target = this.ruleset.find(chain, action.chain);
        const after = target && (await this.#jump(target, yes, maybe, state, depth));
        if (after) flows = bounded([...no, ...after]);
      } else if (action.kind === 'mark') {
        const [surely, perhaps] = [true, false].map((is) => (each: Flows) => marked(each, action, is));
        flows = bounded([...no, ...yes.map(surely!), ...maybe.map(perhaps!)]);
      } else if (action.kind === 'drop') {
        // The flows that may have been dropped keep `sure`, which is a statement about the survivors only.
        if (yes.length > 0) flows = bounded([...no, ...maybe]);
      } else if (action.kind === 'queue') {
        state.ended.push(...hit.map(({ box }) => box));
        flows = bounded([...no, ...hit.map(unsure)]);
      } else if (action.kind === 'goto' || action.kind === 'return' || FINAL_ACTIONS.includes(action.kind)) {
        const target = action.kind === 'goto' ? this.ruleset.find(chain, action.chain) : undefined;
        if (target) returned.push(...(await this.#follow(target, bounded(hit), state, depth + 1)));
        else if (FINAL_ACTIONS.includes(action.kind)) state.ended.push(...hit.map(({ box }) => box));
        else returned.push(...hit);
        flows = bounded([...no, ...maybe.map(unsure)]);
      }
    }
    return bounded([...returned, ...flows]);
  }

  /** Returns the flows that continue after a jump, or undefined if the target has changed nothing for them. */
  async #jump(
    target: Chain,
    yes: Flows[],
    maybe: Flows[],
    state: SearchState,
    depth: number,
  ): Promise<Flows[] | undefined> {
    const firstEnded = state.ended.length;
    const back = yes.length > 0 ? await this.#follow(target, bounded(yes), state, depth + 1) : [];
    if (maybe.length > 0) await this.#follow(target, bounded(maybe.map(unsure)), state, depth + 1);
    const ended = state.ended.slice(firstEnded);
    const alters = this.traitsOf(target) & Trait.ALTERS;
    if (ended.length === 0 && !alters) return undefined;
    // A flow that only may have jumped can always continue.
    // It keeps `sure` if the target has no verdict for it.
    const doubtful = ended.length > 0 ? hull(ended) : undefined;
    const passing = maybe.flatMap((each) => {
      const mark = alters ? stillClear(each.mark, this.markBitsOf(target)) : each.mark;
      if (!doubtful) return [{ ...each, mark }];
      return [
        ...exclude([each.box], [doubtful]).map((box) => ({ ...each, box, mark })),
        ...overlap(each.box, doubtful).map((box) => ({ box, sure: false, mark })),
      ];
    });
    return [...back, ...passing];
  }

  async #compare(
    chain: Chain,
    entering: readonly Box[],
    views: [View, View],
    state: SearchState,
    depth: number,
  ): Promise<void> {
    const differing = differingTraits(...views);
    const cut = (boxes: readonly Box[], matches: Rule['matches'], view: View) =>
      boxes.map((box) => partition(box, matches, view, UNKNOWN_MARK, this.context));
    const surely = (...args: Parameters<typeof cut>): Box[] => cut(...args).flatMap(({ yes }) => yes);
    const possibly = (...args: Parameters<typeof cut>): Box[] =>
      cut(...args).flatMap(({ yes, maybe }) => [...yes, ...maybe]);

    let boxes = entering;
    // Rules that leave the chain only narrow what reaches later rules,
    // so they are skipped if there are too many.
    const wanted = [Trait.ENDS, 0]
      .map((ends) => differing | Trait.JUMPS | ends)
      .find((traits) => chain.count(traits) <= MAX_RULES);
    if (wanted === undefined) {
      state.hits.push(...boxes.map((box) => ({ box, sure: false, chain })));
      return;
    }
    for (const rule of this.#rulesOf(chain, wanted)) {
      if (boxes.length === 0) break;
      const pause = this.#step(state, boxes.length, depth);
      if (pause) await pause;
      const { action } = rule;
      const distinguishing = rule.matches.filter((match) => distinguishes(match, ...views));
      const neutral = rule.matches.filter((match) => !distinguishing.includes(match));
      const reaching = possibly(boxes, neutral, views[0]);
      if (reaching.length === 0) continue;
      const target = 'chain' in action ? this.ruleset.find(chain, action.chain) : undefined;

      const alike = surely(surely(reaching, distinguishing, views[0]), distinguishing, views[1]);
      const actsDifferently = action.kind === 'other' && action.traits & differing;
      for (const view of distinguishing.length > 0 || actsDifferently ? views : []) {
        const diverged = exclude(possibly(reaching, distinguishing, view), actsDifferently ? [] : alike);
        const affected =
          action.kind === 'jump' ? await this.#affectedIn(target, diverged, view, state, depth) : diverged;
        if (traitsOf(rule) & (state.traits | Trait.ENDS | Trait.JUMPS))
          state.hits.push(...affected.map((box) => ({ box, sure: false, chain, rule })));
      }
      if (target && this.traitsOf(target) & differing) {
        const both = possibly(possibly(reaching, distinguishing, views[0]), distinguishing, views[1]);
        await this.#compare(target, compact(both, join), views, state, depth + 1);
      }
      if (action.kind === 'goto' || action.kind === 'return' || FINAL_ACTIONS.includes(action.kind)) {
        const rest = compact(exclude(boxes, surely(alike, neutral, views[0])), join);
        if (rest.length <= MAX_FLOW_SETS) boxes = rest;
      }
    }
  }

  /** The flows to which the target chain may give a verdict, or on which it may have an effect. */
  async #affectedIn(
    target: Chain | undefined,
    boxes: Box[],
    view: View,
    outer: SearchState,
    depth: number,
  ): Promise<Box[]> {
    if (!target || boxes.length === 0) return [];
    const state = { ...this.#start({ view, traits: outer.traits }), steps: outer.steps };
    const flows = boxes.map((box) => ({ box, sure: false, mark: UNKNOWN_MARK }));
    await this.#follow(target, bounded(flows), state, depth + 1);
    outer.steps = state.steps;
    return [...state.hits.map(({ box }) => box), ...state.ended];
  }
}
