// What the node's rules demand of each Service flow, and where no way of veer's is exact.
import { Demand } from '../../dataplane/layout.generated.js';
import { FAMILIES, type Family } from '../../support/address.js';
import { compact, exclude, hull, join, overlap, type Box } from './boxes.js';
import {
  DESTINATION_NAT,
  forwardedStops,
  nodeStops,
  type Age,
  type Stop,
  type Translator,
} from './journeys.js';
import type { Mark, NamedDevice, Surroundings } from './matching.js';
import { includes, only, type Ranges } from './ranges.js';
import { Trait, type Ruleset } from './rules.js';
import { Walker, type Hit, type Pace } from './walk.js';

export interface Demanded extends Hit {
  readonly demand: Demand;
}

export type FaultKind =
  /** A NAT rule may take the flow, and a node port cannot be served once netfilter has passed it over. */
  | 'uncertain-nat'
  /** The flow needs an entry of veer's making, which lacks what the rule would give it. */
  | 'zone'
  | 'helper'
  | 'label'
  | 'snat'
  /** The node's flow loses its first packet, or all, because the rule may stop it under kube-proxy. */
  | 'node-closed'
  /** The rule sees the node's flow in a way that may stop it, which it would not under kube-proxy. */
  | 'node-lost';

export interface Fault extends Hit {
  readonly kind: FaultKind;
}

export interface Reading {
  readonly demands: readonly Demanded[];
  readonly faults: readonly Fault[];
  /** Some rule may stop a forwarded packet. */
  readonly filters: boolean;
  /** The families in which some flow has to go through conntrack, if only that of a pod with no hook. */
  readonly needConntrack: readonly Family[];
}

export interface NodeFacts {
  readonly devices: readonly NamedDevice[];
  /** The addresses that flows get when they leave by one of the devices. */
  readonly sources: Ranges;
}

const EFFECTS = Trait.STOPS | Trait.DIVERTS | Trait.EXTENDS_ENTRY | Trait.ALTERS;

const MOST_BOXES = 16;
/** The flows whose backend is not an address of the node. */
const ELSEWHERE = { backendIsLocal: only(0) };

const kindOf = ({ rule }: Hit): string | undefined => rule?.action.kind;

/** Their flows in a few boxes, which may take in more. */
function boxesOf(hits: readonly Hit[]): Box[] {
  const boxes = hits.map(({ box }) => box);
  const joined = boxes.length > MOST_BOXES ** 2 ? boxes : compact(boxes, join);
  return joined.length > MOST_BOXES ? [hull(joined)] : joined;
}

/** The flows that these rules surely act on. Some may be left out. */
const certainOf = (hits: readonly Hit[]): Box[] =>
  hits
    .filter(({ sure }) => sure)
    .map(({ box }) => box)
    .slice(0, MOST_BOXES ** 2);

/** The hits, cut down to the flows that any of the others has too. */
function common<Kind extends Hit>(hits: readonly Kind[], others: readonly Partial<Box>[]): Kind[] {
  return hits.flatMap((hit) =>
    others.flatMap((other) => overlap(hit.box, other)).map((box) => ({ ...hit, box })),
  );
}

function except<Kind extends Hit>(hits: readonly Kind[], holes: readonly Box[]): Kind[] {
  return hits.flatMap((hit) => exclude([hit.box], holes).map((box) => ({ ...hit, box })));
}

class Reader implements Reading {
  readonly demands: Demanded[] = [];
  readonly faults: Fault[] = [];
  filters = false;
  readonly needConntrack: Family[] = [];
  readonly #walker: Walker;
  /** For NAT chains, where a flow cannot take a more careful way and the best guess is wanted. */
  readonly #guess: { around: Surroundings; mark: Mark };

  constructor(
    private readonly ruleset: Ruleset,
    private readonly facts: NodeFacts,
    pace: Pace,
  ) {
    // An ipset changes unannounced, so only the NAT chains go by its members.
    this.#walker = new Walker(ruleset, { devices: facts.devices, ipset: () => undefined }, pace);
    const marks = ruleset.baseChains
      .filter(({ hook }) => !hook?.isNat)
      .reduce((bits, chain) => bits | this.#walker.markBitsOf(chain), 0);
    this.#guess = {
      around: { devices: facts.devices, outDevices: facts.devices, ipset: (index) => ruleset.ipset(index) },
      mark: { mask: ~marks, value: 0 },
    };
  }

  async read(family: Family): Promise<void> {
    const terrain = { family, chains: this.ruleset.baseChains, sources: this.facts.sources };
    const needs = [
      await this.#readForwarded(forwardedStops(terrain)),
      await this.#readNode(nodeStops(terrain)),
    ];
    if (needs.includes(true)) this.needConntrack.push(family);
  }

  #demand(demand: Demand, hits: readonly Hit[]): void {
    for (const hit of hits) this.demands.push({ ...hit, demand });
  }

  #fault(kind: FaultKind, hits: readonly Hit[]): void {
    for (const hit of hits) this.faults.push({ ...hit, kind });
  }

  async #search(stops: readonly Stop[], translator: Translator, age: Age, traits: number): Promise<Hit[]> {
    const hits: Hit[][] = [];
    for (const { chain, hook, flows, view, isReply } of stops) {
      const search = { view: view(translator, age), traits, ...(hook.isNat && this.#guess) };
      const found = await this.#walker.search(chain, [flows], search);
      // Such a chain is bound to some devices, so no flow is sure to meet it.
      const isOnDevices = hook.name === 'ingress' || hook.name === 'egress';
      hits.push(found.map((hit) => ({ ...hit, isReply, sure: hit.sure && !isOnDevices })));
    }
    return hits.flat();
  }

  async #compare(stops: readonly Stop[], translator: Translator, age: Age, effects: number): Promise<Hit[]> {
    const hits: Hit[][] = [];
    for (const { chain, flows, view } of stops)
      hits.push(
        await this.#walker.compare(chain, [flows], [view('kubeProxy', age), view(translator, age)], effects),
      );
    return hits.flat();
  }

  /** Resolves to whether any of these flows needs conntrack. */
  async #readForwarded(stops: readonly Stop[]): Promise<boolean> {
    const filters = stops.filter(({ hook }) => !hook.isNat);
    const destinationNat = stops.filter(({ hook, isEarly }) => hook.isNat && isEarly);
    const sourceNat = stops.filter(({ hook, isEarly }) => hook.isNat && !isEarly);
    const mayStop = stops.some(
      ({ chain, hook }) =>
        !['input', 'output'].includes(hook.name) && this.#walker.traitsOf(chain) & Trait.STOPS,
    );

    // kube-proxy's DNAT ends the NAT chains, so they never see a backend.
    const needConntrack = [
      ...(await this.#compare(filters, 'tc', 'any', EFFECTS)),
      ...(await this.#compare(sourceNat, 'tc', 'new', EFFECTS | Trait.MASQUERADES)),
      ...(await this.#search(destinationNat, 'tc', 'new', EFFECTS)),
    ];
    this.#demand(Demand.CONNTRACK, needConntrack);
    this.filters ||= mayStop;
    this.#demand(Demand.EVERY_PACKET, await this.#search(filters, 'tc', 'open', Trait.PER_PACKET));

    const early = filters.filter(({ isEarly, isReply }) => isEarly && !isReply);
    const stopped = await this.#search(early, 'kubeProxy', 'new', Trait.STOPS | Trait.DIVERTS);
    this.#demand(
      Demand.UNTRANSLATED,
      stopped.filter((hit) => hit.sure && ['drop', 'notrack', undefined].includes(kindOf(hit))),
    );
    await this.#readDestinationNat(destinationNat);
    await this.#readEntries(filters, sourceNat, boxesOf(needConntrack));
    return mayStop || needConntrack.length > 0;
  }

  /** An entry of veer's making skips these chains, so what they do before kube-proxy's turn must come first. */
  async #readDestinationNat(stops: readonly Stop[]): Promise<void> {
    for (const stop of stops) {
      // At kube-proxy's own priority, the order depends on which was loaded last. Another tool's DNAT wins here.
      const { priority } = stop.hook;
      if (priority > DESTINATION_NAT) continue;
      const traits = priority < DESTINATION_NAT ? EFFECTS : Trait.DIVERTS | Trait.STOPS;
      const hits = (await this.#search([stop], 'kubeProxy', 'new', traits)).filter(({ rule }) => rule);
      const isFinal = (hit: Hit): boolean => hit.sure && ['dnat', 'drop'].includes(kindOf(hit)!);
      this.#demand(Demand.DIVERTED, hits);
      this.#fault(
        'uncertain-nat',
        except(
          hits.filter((hit) => !isFinal(hit)),
          certainOf(hits.filter(isFinal)),
        ),
      );
    }
  }

  /** What conntrack's own entry would have had. */
  async #readEntries(
    filters: readonly Stop[],
    sourceNat: readonly Stop[],
    needConntrack: Box[],
  ): Promise<void> {
    const requests = filters.filter(({ isReply }) => !isReply);
    for (const hit of await this.#search(requests, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY)) {
      const kind = kindOf(hit);
      if (kind !== 'zone' && kind !== 'helper' && kind !== 'label') continue;
      this.#demand(kind === 'zone' ? Demand.ZONE : Demand.OWN_ENTRY, [hit]);
      // A helper rewrites the addresses in what it reads only if conntrack translates the connection.
      this.#fault(kind, kind === 'helper' ? [hit] : common([hit], needConntrack));
    }

    // veer masquerades the other flows in any case.
    const unmasqueraded = sourceNat.filter(({ flows }) => flows.masquerades.every(([, last]) => last === 0n));
    for (const hit of await this.#search(unmasqueraded, 'kubeProxy', 'new', Trait.MASQUERADES)) {
      this.#demand(hit.sure ? Demand.MASQUERADE : Demand.MAY_MASQUERADE, [hit]);
      const to = hit.rule?.action.kind === 'snat' ? hit.rule.action.to : undefined;
      if (to === undefined || (to !== 'unknown' && includes(this.facts.sources, to))) continue;
      this.#demand(Demand.OWN_ENTRY, [hit]);
      this.#fault('snat', common([hit], needConntrack));
    }
  }

  /**
   * Netfilter sees the node's packets before any tc hook, so only those after a flow's first can have veer's entry.
   * Without one, the rules see the frontend throughout under tc, and the backend throughout under a socket hook.
   */
  async #readNode(stops: readonly Stop[]): Promise<boolean> {
    const filters = stops.filter(({ hook }) => !hook.isNat);
    const isFirst = ({ isEarly, isReply, hook }: Stop): boolean =>
      isEarly && !isReply && hook.name === 'output';
    const first = filters.filter(isFirst);
    const destinationNat = stops.filter((stop) => stop.hook.isNat && isFirst(stop));
    const untracked = await this.#search(first, 'kubeProxy', 'new', Trait.DIVERTS);
    this.#demand(Demand.UNTRANSLATED, untracked);
    this.#demand(Demand.NO_SOCKET, [
      ...untracked,
      ...(await this.#compare(first, 'socket', 'any', EFFECTS)),
      ...(await this.#search(destinationNat, 'kubeProxy', 'new', EFFECTS)),
      ...(await this.#search(destinationNat, 'socket', 'new', EFFECTS)),
    ]);

    // Under tc, a later DNAT takes the flow that kube-proxy would have served.
    const later = destinationNat.filter(({ hook }) => hook.priority > DESTINATION_NAT);
    this.#fault('node-lost', await this.#search(later, 'tc', 'new', Trait.DIVERTS | Trait.STOPS));

    // Any effect counts as a difference, since a mark can lead to a drop in a later chain.
    const rest = filters.filter((stop) => !isFirst(stop));
    const underSocket = await this.#compare(rest, 'socket', 'any', EFFECTS);
    const tcRequests = await this.#compare(
      filters.filter(({ isReply }) => !isReply),
      'tc',
      'any',
      EFFECTS,
    );
    const underTc = [
      ...tcRequests,
      ...(await this.#compare(
        filters.filter(({ isReply }) => isReply),
        'tc',
        'any',
        EFFECTS,
      )),
    ];
    if (underSocket.length + underTc.length === 0) return false;
    const stoppedUnder = (translator: Translator, age: Age): Promise<Hit[]> =>
      this.#search(filters, translator, age, Trait.STOPS);
    const [stopped, stoppedOpen] = [
      await stoppedUnder('kubeProxy', 'new'),
      await stoppedUnder('kubeProxy', 'open'),
    ];
    const risky = [...stopped, ...stoppedOpen, ...(await stoppedUnder('socket', 'any'))];
    this.#demand(Demand.NO_SOCKET, common(underSocket, boxesOf(risky)));

    const closed = common(
      [...stopped, ...stoppedOpen].filter(({ isReply }) => !isReply),
      boxesOf(tcRequests),
    );
    const closedOpen = common(stoppedOpen, boxesOf(underTc));
    const lost = common(await stoppedUnder('tc', 'any'), boxesOf(underTc));
    const needConntrack = common(common(underTc, boxesOf([...closed, ...closedOpen, ...lost])), [ELSEWHERE]);
    this.#demand(Demand.CONNTRACK, needConntrack);
    this.#demand(
      Demand.ZONE,
      (await this.#search(first, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY)).filter(
        (hit) => kindOf(hit) === 'zone',
      ),
    );
    this.#demand(Demand.CLOSED, closed);
    // A list of banned sources that veer cannot read is taken not to ban the node itself.
    const mayBan = ({ isReply, sure }: Hit): boolean => isReply === true && !sure;
    const kept = closedOpen.filter((hit) => !mayBan(hit));
    this.#demand(Demand.CLOSED_OPEN, [...kept, ...common(closedOpen.filter(mayBan), [ELSEWHERE])]);

    // What conntrack's way does not mend: a flow's first packet, and flows that cannot take it.
    const certain = certainOf([...stopped, ...stoppedOpen]);
    this.#fault('node-closed', except([...closed, ...except(kept, boxesOf(needConntrack))], certain));
    const lostAtFirst = common(
      (await stoppedUnder('tc', 'new')).filter(({ isReply }) => !isReply),
      boxesOf(tcRequests),
    );
    const lostAtHome = except(
      lost.filter((hit) => !mayBan(hit)),
      boxesOf(needConntrack),
    );
    this.#fault('node-lost', except([...lostAtFirst, ...lostAtHome], certain));
    return needConntrack.length > 0;
  }
}

export async function readDemands(
  ruleset: Ruleset,
  facts: NodeFacts,
  pace: Pace = () => undefined,
): Promise<Reading> {
  const reader = new Reader(ruleset, facts, pace);
  for (const family of FAMILIES) await reader.read(family);
  return reader;
}
