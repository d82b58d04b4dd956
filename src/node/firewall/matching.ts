// Evaluates a rule's matches for a whole box of flows at once, given what the rule's chain sees of their
// packets. The result for each flow is yes, no or maybe.
import { RegionDevice } from '../../layout/layout.generated.js';
import type { Family } from '../../support/address.js';
import { compact, cutOut, exclude, hull, join, narrow, type Box, type Dimension } from './boxes.js';
import { complement, covers, intersect, only, union, type Ranges } from './ranges.js';
import { Trait, type Field, type Match, type State, type Test } from './rules.js';

/** Says which of a flow's addresses and ports appear as a packet's source or destination. */
export interface End {
  /** A dimension of the flow, or else ranges in which the address is known to lie. */
  readonly address: Dimension | Ranges;
  readonly port?: Dimension;
  readonly isLocal: Dimension | boolean;
}

interface Tuple {
  readonly source: End;
  readonly destination: End;
}

/**
 * A view is what one chain sees of a flow's packets: their addresses, conntrack state and devices. It depends
 * on who translates the flow. For example, a raw prerouting chain sees the frontend as the destination under
 * kube-proxy, and the backend under tc.
 */
export interface View extends Tuple {
  readonly family: Family;
  /** The conntrack entry's tuples. Both are absent in a chain that runs before conntrack. */
  readonly original?: Tuple;
  readonly reply?: Tuple;
  /** A state that is left out may or may not hold. */
  readonly states: Readonly<Partial<Record<State, boolean>>>;
  /** An End stands for the device that leads to that end, of which only one thing is known: whether it is lo. */
  readonly inDevice: 'client' | 'none' | 'unknown' | End;
  /** The packet still belongs to the client's socket, which is on this node. */
  readonly isFromSocket?: boolean;
  /** The end whose route gave the packet its output device, if it has one yet. */
  readonly routedTo?: End;
}

export interface NamedDevice {
  readonly name: string;
  readonly ifindex: number;
  /** A pod's veth. These come and go, so the analysis treats them all as one device. */
  readonly isPod: boolean;
}

/** What is known of the things outside the packet that a match may refer to. */
export interface MatchContext {
  readonly devices: readonly NamedDevice[];
  /** An ipset's members, or undefined if they are unknown or must not be relied on. */
  ipset(index: number): Ranges | undefined;
  /** The source ports that clients are assumed to use. If absent, a client may use any. */
  readonly clientPorts?: Ranges;
  /** The only devices by which a packet is assumed to leave. If absent, it may leave by any. */
  readonly outDevices?: readonly NamedDevice[];
}

/** The bits of the packet's mark that are known, and their values. */
export interface Mark {
  readonly mask: number;
  readonly value: number;
}

/** A box split by a match: the flows that surely match, those that may, and those that do not. */
export interface Partition {
  readonly yes: Box[];
  readonly maybe: Box[];
  readonly no: Box[];
}

/** A test's result: true, false, unknown, or the values of one dimension for which it surely and possibly holds. */
type Truth = boolean | undefined | { dimension: Dimension; surely: Ranges; possibly: Ranges };

const YES = only(1);
const MAX_BOXES = 32;
const MAX_PARTS = 256;

const within = (dimension: Dimension, ranges: Ranges): Truth => ({
  dimension,
  surely: ranges,
  possibly: ranges,
});

function endOf(field: Exclude<Field, 'protocol'>, view: View): End | undefined {
  const tuple = field.startsWith('original') ? view.original : field.startsWith('reply') ? view.reply : view;
  return field.startsWith('source') || field.includes('Source') ? tuple?.source : tuple?.destination;
}

function valueOf(field: Field, view: View): Dimension | Ranges | undefined {
  if (field === 'protocol') return 'protocol';
  return field.endsWith('Port') ? endOf(field, view)?.port : endOf(field, view)?.address;
}

function truthOfValue(value: Dimension | Ranges | undefined, ranges: Ranges | undefined): Truth {
  if (value === undefined || ranges === undefined) return undefined;
  if (typeof value === 'string') return within(value, ranges);
  if (intersect(value, ranges).length === 0) return false;
  return covers(ranges, value) || undefined;
}

const truthOfLocality = ({ isLocal }: End): Truth =>
  typeof isLocal === 'string' ? within(isLocal, YES) : isLocal;

type Device = Pick<NamedDevice, 'name' | 'ifindex'>;

function names(pattern: string | number, { name, ifindex }: Device): boolean {
  if (typeof pattern === 'number') return pattern === ifindex;
  return pattern.endsWith('*') ? name.startsWith(pattern.slice(0, -1)) : name === pattern;
}

type Patterns = readonly (string | number)[];

export const isNamed = (patterns: Patterns, device: Device): boolean =>
  patterns.some((pattern) => names(pattern, device));

function truthOfInDevice(patterns: Patterns, devices: readonly NamedDevice[]): Truth {
  const [pods, others] = [devices.filter(({ isPod }) => isPod), devices.filter(({ isPod }) => !isPod)];
  const keyOf = ({ name, ifindex }: NamedDevice): number => (name === 'lo' ? RegionDevice.NODE : ifindex);
  const named = others.filter((device) => isNamed(patterns, device)).flatMap((device) => only(keyOf(device)));
  // A pattern that fits no other device may be meant for a pod that does not exist yet.
  const mayNamePod = patterns.some(
    (pattern) => pods.some((pod) => names(pattern, pod)) || !others.some((device) => names(pattern, device)),
  );
  const prefixes = patterns.filter((pattern) => String(pattern).endsWith('*'));
  const namesEveryPod = pods.length > 0 && pods.every((pod) => isNamed(prefixes, pod));
  const withPods = (holds: boolean): Ranges => union([...named, ...(holds ? only(RegionDevice.POD) : [])]);
  return { dimension: 'device', surely: withPods(namesEveryPod), possibly: withPods(mayNamePod) };
}

const truthOfDeviceTo = (patterns: Patterns, end: End): Truth =>
  patterns.every((pattern) => pattern === 'lo' || pattern === 1) ? truthOfLocality(end) : undefined;

function truthOfOutDevice(patterns: Patterns, { routedTo }: View, { outDevices }: MatchContext): Truth {
  if (!routedTo) return false;
  const truth = truthOfDeviceTo(patterns, routedTo);
  if (truth !== undefined || !outDevices) return truth;
  return outDevices.some((device) => isNamed(patterns, device)) && undefined;
}

function truthOf(test: Exclude<Test, { kind: 'any' }>, view: View, mark: Mark, context: MatchContext): Truth {
  switch (test.kind) {
    case 'family':
      return test.family === view.family;
    case 'value': {
      const { field, ranges } = test;
      // The client's port is the only port that is not a dimension, so fall back on the assumed range.
      const value =
        valueOf(field, view) ?? (field !== 'protocol' && endOf(field, view) && context.clientPorts);
      return truthOfValue(value || undefined, ranges);
    }
    case 'ipset':
      return truthOfValue(valueOf(test.field, view), context.ipset(test.index));
    case 'local':
      return truthOfLocality(view[test.field]);
    case 'device':
      if (test.side === 'out') return truthOfOutDevice(test.devices, view, context);
      if (view.inDevice === 'client') return truthOfInDevice(test.devices, context.devices);
      if (typeof view.inDevice === 'object') return truthOfDeviceTo(test.devices, view.inDevice);
      return view.inDevice === 'unknown' && undefined;
    case 'state': {
      const truths = test.states.map((state) => view.states[state]);
      return truths.includes(true) || (truths.includes(undefined) && undefined);
    }
    case 'mark':
      if ((test.value ^ mark.value) & test.mask & mark.mask) return false;
      return (test.mask & ~mark.mask) === 0 || undefined;
    case 'root':
      return view.isFromSocket ? within('byRoot', YES) : undefined;
    case 'opaque':
      return undefined;
  }
}

function partitionByAny(
  box: Box,
  alternatives: readonly (readonly Match[])[],
  ...rest: [View, Mark, MatchContext]
): Partition {
  const parts = alternatives.map((matches) => partition(box, matches, ...rest));
  const [yes, maybe] = [parts.flatMap((part) => part.yes), parts.flatMap((part) => part.maybe)];
  const all = yes.length + maybe.length > MAX_BOXES ** 2 ? undefined : compact([...yes, ...maybe], join);
  const no = all && all.length <= MAX_BOXES ? cutOut([box], all) : undefined;
  if (!no?.isExact) {
    const whole = hull([...yes, ...maybe]);
    return { yes: [], maybe: [whole], no: exclude([box], [whole]) };
  }
  const surely = compact(yes, join);
  return { yes: surely, maybe: exclude(compact(maybe, join), surely), no: no.rest };
}

function partitionByTruth(box: Box, truth: Truth): Partition {
  if (typeof truth === 'object') {
    const { dimension, surely, possibly } = truth;
    const [reached] = narrow(box, dimension, possibly);
    if (!reached) return { yes: [], maybe: [], no: [box] };
    const no = reached === box ? [] : narrow(box, dimension, complement(possibly));
    if (surely === possibly) return { yes: [reached], maybe: [], no };
    return {
      yes: narrow(reached, dimension, surely),
      maybe: narrow(reached, dimension, complement(surely)),
      no,
    };
  }
  return {
    yes: truth ? [box] : [],
    maybe: truth === undefined ? [box] : [],
    no: truth === false ? [box] : [],
  };
}

function partitionByOne(box: Box, match: Match, view: View, mark: Mark, context: MatchContext): Partition {
  const part =
    match.kind === 'any'
      ? partitionByAny(box, match.alternatives, view, mark, context)
      : partitionByTruth(box, truthOf(match, view, mark, context));
  return match.negated ? { yes: part.no, maybe: part.maybe, no: part.yes } : part;
}

/** Splits a box by whether all of the matches hold. */
export function partition(
  box: Box,
  matches: readonly Match[],
  view: View,
  mark: Mark,
  context: MatchContext,
): Partition {
  let [yes, maybe]: [Box[], Box[]] = [[box], []];
  const no: Box[] = [];
  for (const match of matches) {
    const [stillYes, stillMaybe]: [Box[], Box[]] = [[], []];
    for (const each of yes) {
      const part = partitionByOne(each, match, view, mark, context);
      stillYes.push(...part.yes);
      stillMaybe.push(...part.maybe);
      no.push(...part.no);
    }
    for (const each of maybe) {
      const part = partitionByOne(each, match, view, mark, context);
      stillMaybe.push(...part.yes, ...part.maybe);
      no.push(...part.no);
    }
    [yes, maybe] = [stillYes, stillMaybe];
    if (yes.length + maybe.length === 0) return { yes, maybe, no: [box] };
    // Each set of concatenations in a rule multiplies the number of parts.
    if (yes.length + maybe.length > MAX_PARTS) return { yes: [], maybe: [box], no: [] };
  }
  return { yes, maybe, no };
}

/** The READS_ traits for which two views show a rule different things. */
export function differingTraits(a: View, b: View): number {
  const isSameTuple = (x: Tuple | undefined, y: Tuple | undefined): boolean =>
    x?.source === y?.source && x?.destination === y?.destination;
  const hasSameNat =
    isSameTuple(a.original, b.original) &&
    isSameTuple(a.reply, b.reply) &&
    a.states.dnat === b.states.dnat &&
    a.states.snat === b.states.snat;
  return (
    (a.source === b.source ? 0 : Trait.READS_SOURCE) |
    (a.destination === b.destination ? 0 : Trait.READS_DESTINATION) |
    (hasSameNat ? 0 : Trait.READS_NAT) |
    (a.routedTo === b.routedTo && a.inDevice === b.inDevice ? 0 : Trait.READS_DEVICE)
  );
}

/** Whether the match looks at something that the two views show differently. */
export function distinguishes(match: Match, a: View, b: View): boolean {
  switch (match.kind) {
    case 'value':
    case 'ipset':
      return valueOf(match.field, a) !== valueOf(match.field, b);
    case 'local':
      return a[match.field].isLocal !== b[match.field].isLocal;
    case 'device':
      return match.side === 'out' ? a.routedTo !== b.routedTo : a.inDevice !== b.inDevice;
    case 'state':
      return match.states.some((state) => a.states[state] !== b.states[state]);
    case 'mark':
      // An earlier chain may mark only first packets.
      return a.states.new !== b.states.new;
    case 'any':
      return match.alternatives.some((matches) => matches.some((each) => distinguishes(each, a, b)));
    case 'opaque':
      return (match.traits & differingTraits(a, b)) !== 0;
    default:
      return false;
  }
}
