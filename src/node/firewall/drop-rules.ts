// Finds the rules that can have dropped one packet at one hook.
import { familyOf } from '../../support/address.js';
import { isNamed } from './matching.js';
import { includes, numberOf } from './ranges.js';
import { describeChain, describeHit } from './regions.js';
import {
  Trait,
  type Chain,
  type Hook,
  type Match,
  type Rule,
  type Ruleset,
  type State,
  type Test,
} from './rules.js';

/** The kernel refuses deeper jumps. */
const MAX_DEPTH = 16;
const DECIDING = Trait.ENDS | Trait.JUMPS | Trait.STOPS;

interface Device {
  readonly name: string;
  readonly ifindex: number;
}

export interface DroppedPacket {
  readonly hook: Hook['name'];
  readonly protocol: number;
  readonly source: string;
  readonly sourcePort: number;
  readonly destination: string;
  readonly destinationPort: number;
  /** A bridge port comes with its bridge, since some hooks see the one and some the other. */
  readonly devices: Readonly<Record<'in' | 'out', readonly Device[]>>;
  /** The mark when the packet was dropped. */
  readonly mark: number;
  /** A state that is left out may or may not hold. */
  readonly states: Readonly<Partial<Record<State, boolean>>>;
  readonly isLocal: (address: string) => boolean;
}

/** Undefined is "maybe". */
type Truth = boolean | undefined;

const all = (truths: readonly Truth[]): Truth =>
  !truths.includes(false) && (truths.includes(undefined) ? undefined : true);
const any = (truths: readonly Truth[]): Truth =>
  truths.includes(true) || (truths.includes(undefined) && undefined);

/** `changing` are the bits that the mark may not have had yet at this rule. */
function truthOf(test: Test, packet: DroppedPacket, changing: number): Truth {
  switch (test.kind) {
    case 'family':
      return test.family === familyOf(packet.source);
    case 'value': {
      const { field, ranges } = test;
      if (field === 'source' || field === 'destination') return includes(ranges, numberOf(packet[field]));
      const isInPacket = field === 'protocol' || field === 'sourcePort' || field === 'destinationPort';
      return isInPacket ? includes(ranges, BigInt(packet[field])) : undefined;
    }
    case 'local':
      return packet.isLocal(packet[test.field]);
    case 'device':
      return packet.devices[test.side].some((device) => isNamed(test.devices, device));
    case 'state':
      return any(test.states.map((state) => packet.states[state]));
    case 'mark':
      if ((test.value ^ packet.mark) & test.mask & ~changing) return false;
      return test.mask & changing ? undefined : true;
    case 'any':
      return any(test.alternatives.map((matches) => holds(matches, packet, changing)));
    default:
      return undefined;
  }
}

function holds(matches: readonly Match[], packet: DroppedPacket, changing: number): Truth {
  return all(
    matches.map((match) => {
      const truth = truthOf(match, packet, changing);
      return match.negated && truth !== undefined ? !truth : truth;
    }),
  );
}

/** iptables-nft shows no handles, so a rule in one of its tables also gets the number that it shows. */
function describeRule(chain: Chain, rule: Rule): string {
  const isOfIptables =
    chain.backend === 'nftables' &&
    /^ip6? (raw|mangle|nat|filter|security)$/.test(`${chain.family} ${chain.table}`);
  return `${describeHit({ chain, rule })}${isOfIptables ? `, which is rule ${chain.positionOf(rule.id)} in iptables` : ''}`;
}

/** The ways in which a packet may leave a chain, other than by a drop. */
interface Exits {
  accepts: boolean;
  returns: boolean;
}

class Search {
  /** Each rule that may drop the packet, and whether its own conditions surely hold. */
  readonly found = new Map<string, boolean>();
  readonly #exits = new Map<Chain, Exits>();
  /** The bits of the mark that the chains entered so far may set. */
  #changing = 0;

  constructor(
    private readonly ruleset: Ruleset,
    private readonly packet: DroppedPacket,
  ) {}

  enterBase(chain: Chain): void {
    this.#changing |= this.#markBitsFrom(chain, new Set());
    if (this.#enter(chain, 0).returns && chain.hook?.policy === 'drop')
      this.found.set(`the drop policy of ${describeChain(chain)}`, true);
  }

  #markBitsFrom(chain: Chain | undefined, seen: Set<Chain>): number {
    if (!chain || seen.has(chain)) return 0;
    seen.add(chain);
    return [...chain.targets].reduce(
      (bits, name) => bits | this.#markBitsFrom(this.ruleset.find(chain, name), seen),
      chain.markBits,
    );
  }

  #enter(chain: Chain | undefined, depth: number): Exits {
    if (!chain || depth > MAX_DEPTH) return { accepts: true, returns: true };
    const exits = this.#exits.get(chain) ?? this.#walk(chain, depth);
    this.#exits.set(chain, exits);
    return exits;
  }

  #walk(chain: Chain, depth: number): Exits {
    const exits = { accepts: false, returns: false };
    for (const rule of chain.rules(DECIDING)) {
      const { action, matches } = rule;
      const stops = action.kind === 'drop' || action.kind === 'queue';
      // Nothing changes the mark after the rule that drops the packet.
      const truth = holds(matches, this.packet, stops ? 0 : this.#changing);
      if (truth === false) continue;
      let goesOn = false;
      if (stops) {
        const queues = action.kind === 'queue' ? ', or the program that it queues packets for' : '';
        this.found.set(describeRule(chain, rule) + queues, truth === true);
      } else if ('chain' in action) {
        const inner = this.#enter(this.ruleset.find(chain, action.chain), depth + 1);
        exits.accepts ||= inner.accepts;
        exits.returns ||= inner.returns && action.kind === 'goto';
        goesOn = inner.returns && action.kind === 'jump';
      } else {
        exits[action.kind === 'accept' ? 'accepts' : 'returns'] = true;
      }
      if (truth && !goesOn) return exits;
    }
    return { ...exits, returns: true };
  }
}

/** The likeliest come first: those with no condition that veer cannot read. */
export function rulesThatDrop(ruleset: Ruleset, packet: DroppedPacket): string[] {
  const search = new Search(ruleset, packet);
  const otherFamily = familyOf(packet.source) === 'IPv4' ? 'ip6' : 'ip';
  const chains = ruleset.baseChains.filter(
    ({ hook, family }) => hook?.name === packet.hook && family !== otherFamily,
  );
  for (const chain of chains.sort((a, b) => a.hook!.priority - b.hook!.priority)) search.enterBase(chain);
  return [...search.found].sort(([, a], [, b]) => Number(b) - Number(a)).map(([rule]) => rule);
}
