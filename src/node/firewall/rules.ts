// One model of the node's netfilter rules, whether nftables, iptables-nft or legacy iptables holds them. It
// keeps only what can affect a Service flow. Whatever a decoder does not understand becomes an opaque match
// or action with every trait that it might have, so that the analysis errs on the safe side.
import { VerdictLimit } from '../../layout/layout.generated.js';
import type { Family } from '../../support/address.js';
import { covers, intersect, type Ranges } from './ranges.js';

/** Only connections from these client ports share a cached verdict. */
export const CACHED_PORTS: Ranges = [[BigInt(VerdictLimit.FIRST_PORT), 65_535n]];

/** A packet's fields, and those of its conntrack entry's two tuples. */
export type Field =
  | 'protocol'
  | 'source'
  | 'sourcePort'
  | 'destination'
  | 'destinationPort'
  | 'originalSource'
  | 'originalSourcePort'
  | 'originalDestination'
  | 'originalDestinationPort'
  | 'replySource'
  | 'replySourcePort'
  | 'replyDestination'
  | 'replyDestinationPort';

/** Conntrack's states, its two NAT status bits, and the reply direction. */
export type State = 'new' | 'established' | 'related' | 'invalid' | 'untracked' | 'dnat' | 'snat' | 'reply';

/** One condition that a rule checks. */
export type Test =
  | { readonly kind: 'family'; readonly family: Family }
  | { readonly kind: 'value'; readonly field: Field; readonly ranges: Ranges }
  /** A test against an ipset of one dimension; see Ruleset.isAddressSet. Tests against other ipsets are opaque. */
  | { readonly kind: 'ipset'; readonly field: 'source' | 'destination'; readonly index: number }
  /** The address is one of the node's own. */
  | { readonly kind: 'local'; readonly field: 'source' | 'destination' }
  /** Any of these devices. A number is an ifindex, and a name that ends in * is a prefix. */
  | { readonly kind: 'device'; readonly side: 'in' | 'out'; readonly devices: readonly (string | number)[] }
  /** The socket that sent the packet belongs to user 0. */
  | { readonly kind: 'root' }
  /** Any of these states. */
  | { readonly kind: 'state'; readonly states: readonly State[] }
  | { readonly kind: 'mark'; readonly mask: number; readonly value: number }
  /** Holds if every match of any one list does, as for a set of concatenations. With no lists it never holds. */
  | { readonly kind: 'any'; readonly alternatives: readonly (readonly Match[])[] }
  /** A test whose result is unknown. `traits` are the READS_, SPLITS_ and PER_ traits that it may have. */
  | { readonly kind: 'opaque'; readonly traits: number };

export type Match = Test & { readonly negated?: boolean };

/** What a rule does to a packet that matches. */
export type Action =
  /** `drop` stands for reject too. `queue` hands the packet to a program, which may drop it. */
  | { readonly kind: 'accept' | 'drop' | 'return' | 'queue' | 'notrack' }
  | { readonly kind: 'jump' | 'goto'; readonly chain: string }
  /** Also stands for REDIRECT and TPROXY. */
  | { readonly kind: 'dnat' }
  /** A masquerade if `to` is absent. Otherwise `to` is the first address of the range, or 'unknown' for a map. */
  | { readonly kind: 'snat'; readonly to?: bigint | 'unknown' }
  /** `bits` are the bits of the packet mark that the action may set. */
  | {
      readonly kind: 'mark';
      readonly bits: number;
      /** The bits are copied from the conntrack mark. */
      readonly restores?: boolean;
      /** Present if the action gives some bits a constant value and leaves the rest alone. */
      readonly writes?: { readonly mask: number; readonly value: number };
    }
  /** Gives a new conntrack entry something that an entry made by veer lacks. */
  | { readonly kind: 'zone' | 'helper' | 'label' }
  /** Any other effect, after which the packet goes on: a log, a connection mark, a set's update, a changed header. */
  | { readonly kind: 'other'; readonly traits: number };

/**
 * An action that is taken if all of the matches hold. One kernel rule can become several Rules, as with a
 * verdict map or two statements. A kernel rule that only counts becomes none.
 */
export interface Rule {
  /** The handle in nftables, or the position from 1 in legacy iptables. */
  readonly id: number;
  readonly comment?: string;
  readonly matches: readonly Match[];
  readonly action: Action;
}

/**
 * A trait is one bit that summarises what a rule reads or does. Each chain stores the union of its rules'
 * traits, so a search can skip most chains and rules without decoding them.
 */
export const Trait = {
  /** The packet's source address or port. */
  READS_SOURCE: 1,
  READS_DESTINATION: 2,
  /** A conntrack tuple or NAT status bit. */
  READS_NAT: 4,
  READS_DEVICE: 8,
  /** The rule may treat two packets in one direction of an open connection differently, or must see each packet. */
  PER_PACKET: 16,
  /** The rule leaves its chain by accept, return or goto. */
  ENDS: 32,
  JUMPS: 64,
  /** The rule drops or queues the packet. */
  STOPS: 128,
  /** The rule changes the destination, or turns tracking off. */
  DIVERTS: 256,
  MASQUERADES: 512,
  /** The rule gives the conntrack entry a zone, a helper or a label. */
  EXTENDS_ENTRY: 1024,
  /** The rule sets a mark, or has an action of the kind `other`. */
  ALTERS: 2048,
  /**
   * The rule may treat two connections of one client, backend and port differently, or two packets of their
   * handshakes, or it must act on each connection. PER_PACKET implies this, even where this bit is not set.
   */
  PER_CONNECTION: 4096,
  /** The rule may treat two source ports within CACHED_PORTS differently. */
  SPLITS_SOURCE_PORTS: 8192,
  SPLITS_DESTINATION_PORTS: 16_384,
  /** The rule has a test of the kind `ipset`. */
  READS_IPSET: 32_768,
} as const;

export const READS_ANYTHING =
  Trait.READS_SOURCE | Trait.READS_DESTINATION | Trait.READS_NAT | Trait.READS_DEVICE;

function traitOfField(field: Field): number {
  if (field === 'protocol') return 0;
  if (field.startsWith('source')) return Trait.READS_SOURCE;
  return field.startsWith('destination') ? Trait.READS_DESTINATION : Trait.READS_NAT;
}

/** The fields that may hold the client's port. A conntrack tuple shows that port to requests and replies alike. */
const PORT_TRAITS: Readonly<Partial<Record<Field, number>>> = {
  sourcePort: Trait.SPLITS_SOURCE_PORTS,
  destinationPort: Trait.SPLITS_DESTINATION_PORTS,
  originalSourcePort: Trait.PER_CONNECTION,
  replyDestinationPort: Trait.PER_CONNECTION,
};

/** The traits of a test of `field` against `ranges`, or against unknown values if `ranges` is absent. */
export function traitsOfValue(field: Field, ranges?: Ranges): number {
  const splits = PORT_TRAITS[field];
  if (!splits) return traitOfField(field);
  const isSettled = ranges && (covers(ranges, CACHED_PORTS) || intersect(ranges, CACHED_PORTS).length === 0);
  return traitOfField(field) | (isSettled ? 0 : splits);
}

function traitsOfMatch(match: Match): number {
  switch (match.kind) {
    case 'value':
      return traitsOfValue(match.field, match.ranges);
    case 'ipset':
      return traitOfField(match.field) | Trait.READS_IPSET;
    case 'local':
      return traitOfField(match.field);
    case 'device':
      return Trait.READS_DEVICE;
    case 'state':
      return match.states.includes('dnat') || match.states.includes('snat') ? Trait.READS_NAT : 0;
    case 'any':
      return match.alternatives.flat().reduce((traits, each) => traits | traitsOfMatch(each), 0);
    case 'opaque':
      return match.traits;
    default:
      return 0;
  }
}

const ACTION_TRAITS: Readonly<Record<Action['kind'], number>> = {
  accept: Trait.ENDS,
  return: Trait.ENDS,
  goto: Trait.ENDS | Trait.JUMPS,
  jump: Trait.JUMPS,
  drop: Trait.STOPS,
  queue: Trait.STOPS | Trait.PER_PACKET,
  notrack: Trait.DIVERTS | Trait.PER_CONNECTION,
  dnat: Trait.DIVERTS,
  snat: Trait.MASQUERADES,
  zone: Trait.EXTENDS_ENTRY | Trait.PER_CONNECTION,
  helper: Trait.EXTENDS_ENTRY | Trait.PER_CONNECTION,
  label: Trait.EXTENDS_ENTRY,
  mark: Trait.ALTERS,
  other: Trait.ALTERS | Trait.PER_CONNECTION,
};

export function traitsOf({ matches, action }: Rule): number {
  const own = ACTION_TRAITS[action.kind] | (action.kind === 'other' ? action.traits : 0);
  return matches.reduce((traits, match) => traits | traitsOfMatch(match), own);
}

/** Where a base chain is attached to netfilter. This is not one of veer's BPF hooks. */
export interface Hook {
  /**
   * `ingress` stands for all that comes before IP's prerouting: netdev and inet ingress, and a bridge's prerouting
   * and input. `egress` stands for all that follows its postrouting.
   */
  readonly name: 'ingress' | 'prerouting' | 'input' | 'forward' | 'output' | 'postrouting' | 'egress';
  readonly priority: number;
  readonly isNat: boolean;
  readonly policy: 'accept' | 'drop';
}

/** Chains are immutable: a chain that changes is replaced by a new object. */
export interface Chain {
  readonly backend: 'nftables' | 'iptables-legacy';
  /** As nft spells it. */
  readonly family: 'ip' | 'ip6' | 'inet' | 'netdev' | 'bridge';
  readonly table: string;
  readonly name: string;
  /** Only a base chain has a hook. */
  readonly hook?: Hook;
  /** The union of its rules' traits. */
  readonly traits: number;
  /** The packet mark's bits that its rules may set. */
  readonly markBits: number;
  /** The chains that its rules jump or go to. */
  readonly targets: ReadonlySet<string>;
  /** The indexes in its tests of the kind `ipset`. */
  readonly ipsets: readonly number[];
  /** How many of the kernel's rules have any of these traits. */
  count(traits: number): number;
  /** The position of a rule in the chain, from 1, as iptables numbers them. */
  positionOf(id: number): number;
  /** The rules that have any of these traits, in order. They are decoded on demand, to save memory. */
  rules(traits: number): Iterable<Rule>;
}

/** The rules at one moment. kube-proxy's own chains and dormant tables are left out. */
export interface Ruleset {
  readonly baseChains: readonly Chain[];
  /** Finds a chain in the same table as `beside`. Returns undefined for a chain of kube-proxy's. */
  find(beside: Chain, name: string): Chain | undefined;
  /** The members of an ipset that a NAT table uses, unless it is too large or of another type. */
  ipset(index: number): Ranges | undefined;
  /** Whether an ipset that a rule uses is known to hold IP addresses, and not ports, MAC addresses or other sets. */
  isAddressSet(index: number): boolean;
  /** The families in which some rule keeps conntrack on, and some chain keeps the NAT hooks on. */
  readonly translates: readonly Family[];
  /** Whether veer's own table exists. That table is not among the chains, and does not count in `translates`. */
  readonly hasOwnTable: boolean;
  /** The tables that hold kube-proxy's rules, each as "BACKEND FAMILY TABLE". */
  readonly kubeProxyTables: readonly string[];
  /** An error message for each netfilter backend whose rules could not be read, and so are missing here. */
  readonly failures: readonly string[];
}

/** The name of the one table that veer may add, in the family inet. */
export const OWN_TABLE = 'veer';
