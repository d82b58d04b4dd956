// Collects the tests and statements of one kernel rule, in order, and builds Rules from them.
import { intersect } from '../ranges.js';
import { Trait, type Action, type Chain, type Match, type Rule } from '../rules.js';
import { isNever, opaque, UNKNOWN_TRAITS, UNUSUAL_TCP_FLAGS, valueIn } from './matches.js';

/** Sets of IP families, as bits. */
export const FamilyBit = { IPv4: 1, IPv6: 2 } as const;

/** For each table family, the IP families in which a rule turns conntrack on, or a NAT chain the NAT hooks. */
export const FAMILY_BITS: Readonly<Record<Chain['family'], number>> = {
  ip: 1,
  ip6: 2,
  inet: 3,
  bridge: 3,
  netdev: 0,
};

export class RuleBuilder {
  comment: string | undefined;
  /** The families in which the rule holds a reference on conntrack. */
  tracks = 0;
  readonly ipsets: number[] = [];
  readonly #matches: Match[] = [];
  readonly #steps: Pick<Rule, 'matches' | 'action'>[] = [];
  #allowedTraits = ~0;
  #unreportedEffect: number | undefined;

  constructor(readonly family: Chain['family']) {}

  /** The tests so far. */
  get matches(): readonly Match[] {
    return this.#matches;
  }

  needsConntrack(families = FAMILY_BITS[this.family]): void {
    this.tracks |= families;
  }

  test(matches: readonly Match[]): void {
    if (matches.length > 0) this.#reportEffect();
    for (const match of matches) {
      this.#add(match.kind === 'opaque' ? opaque(match.traits & this.#allowedTraits) : match);
      if (match === UNUSUAL_TCP_FLAGS) this.#allowedTraits = ~Trait.PER_PACKET;
    }
  }

  /** Adds a test that also changes what other rules see. The effect is reported even if the rule has no action. */
  testWithEffect(traits: number): void {
    this.test([opaque(traits)]);
    this.#unreportedEffect = traits;
  }

  /** `guards` are tests for this action alone. */
  act(action: Action, guards: readonly Match[] = []): void {
    if (guards.length > 0) this.#reportEffect();
    this.#unreportedEffect = undefined;
    const matches = [...this.#matches, ...guards];
    if (!matches.some(isNever)) this.#steps.push({ matches, action });
  }

  effect(traits: number): void {
    this.act({ kind: 'other', traits: traits & this.#allowedTraits });
  }

  /** Adds the worst case for a statement that is not understood: it may drop any packet. */
  mayDoAnything(): void {
    this.act({ kind: 'drop' }, [opaque(UNKNOWN_TRAITS)]);
  }

  finish(id: number): Rule[] {
    this.#reportEffect();
    const { comment } = this;
    return this.#steps.map(({ matches, action }) =>
      comment === undefined ? { id, matches, action } : { id, comment, matches, action },
    );
  }

  /** nft writes a range as two comparisons, so consecutive tests of one field are merged again. */
  #add(match: Match): void {
    const last = this.#matches.at(-1);
    if (
      match.kind === 'value' &&
      last?.kind === 'value' &&
      match.field === last.field &&
      !match.negated &&
      !last.negated
    ) {
      this.#matches.splice(-1, 1, ...valueIn(match.field, intersect(last.ranges, match.ranges)));
    } else this.#matches.push(match);
  }

  #reportEffect(): void {
    if (this.#unreportedEffect !== undefined) this.effect(this.#unreportedEffect);
  }
}
