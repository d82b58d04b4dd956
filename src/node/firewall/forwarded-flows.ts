// What the rules demand of the flows of pods and outside clients.
import { Demand } from '../../layout/layout.generated.js';
import { hull, overlap, type Box } from './boxes.js';
import { boxesOf, certainOf, except, kindOf, within } from './hits.js';
import { EFFECTS, type Inquiry } from './analysis.js';
import { DESTINATION_NAT, forwardedStops, type Stop, type Terrain } from './traversal.js';
import { ADDRESSES, includes, only } from './ranges.js';
import { Trait } from './rules.js';
import type { Hit } from './walk.js';

/** An entry of veer's making skips these chains, so what they do before kube-proxy's turn must come first. */
async function readDestinationNat(inquiry: Inquiry, stops: readonly Stop[]): Promise<void> {
  for (const stop of stops) {
    // At kube-proxy's own priority, the order depends on which was loaded last. Another tool's DNAT wins here.
    const { priority } = stop.hook;
    if (priority > DESTINATION_NAT) continue;
    const traits = priority < DESTINATION_NAT ? EFFECTS : Trait.DIVERTS | Trait.STOPS;
    // But Services do where a chain there is too large to follow, or no node port would be served.
    const hits = (await inquiry.search([stop], 'kubeProxy', 'new', traits)).filter(
      ({ rule, sure }) => rule || sure || priority < DESTINATION_NAT,
    );
    const isFinal = (hit: Hit): boolean => hit.sure && ['dnat', 'drop', undefined].includes(kindOf(hit));
    const doubtful = hits.filter((hit) => !isFinal(hit));
    inquiry.demand(Demand.DIVERTED, hits, { isOptional: priority === DESTINATION_NAT });
    if (doubtful.length > 0)
      inquiry.fault('uncertain-nat', except(doubtful, certainOf(hits.filter(isFinal))));
  }
}

/** An entry of veer's making has to do what these chains would have done to conntrack's own. */
async function readSourceNat(inquiry: Inquiry, stops: readonly Stop[]): Promise<void> {
  // veer masquerades the other flows in any case.
  const unmasqueraded = stops.filter(({ flows }) => !includes(flows.masquerades, 1n));
  for (const hit of await inquiry.search(unmasqueraded, 'kubeProxy', 'new', Trait.MASQUERADES)) {
    inquiry.demand(hit.sure ? Demand.MASQUERADE : Demand.MAY_MASQUERADE, [hit]);
    const to = hit.rule?.action.kind === 'snat' ? hit.rule.action.to : undefined;
    if (to === 'unknown' || (to !== undefined && !includes(inquiry.facts.sources, to)))
      inquiry.demand(Demand.OWN_ENTRY, [hit]);
  }
  inquiry.demand(Demand.NO_ENTRY, await inquiry.search(stops, 'kubeProxy', 'new', Trait.STOPS));
}

/** What conntrack's own entry would have had, and one of veer's making cannot. */
async function readEntries(inquiry: Inquiry, requests: readonly Stop[], needConntrack: Box[]): Promise<void> {
  const ownSources = inquiry.demands.filter(
    (hit) => hit.demand === Demand.OWN_ENTRY && kindOf(hit) === 'snat',
  );
  inquiry.fault('snat', within(ownSources, needConntrack));
  const demanded = (wanted: Demand): Hit[] => inquiry.demands.filter(({ demand }) => demand === wanted);
  inquiry.fault(
    'nat-drop',
    within(
      demanded(Demand.NO_ENTRY).filter(({ isNat, sure }) => isNat && !sure),
      needConntrack,
    ),
  );
  const doubtful = within(demanded(Demand.MAY_MASQUERADE), needConntrack);
  inquiry.fault('uncertain-masquerade', except(doubtful, certainOf(demanded(Demand.MASQUERADE))));
  for (const hit of await inquiry.search(requests, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY)) {
    const kind = kindOf(hit);
    if (kind !== 'zone' && kind !== 'helper' && kind !== 'label') continue;
    inquiry.demand(kind === 'zone' ? Demand.NO_ENTRY : Demand.OWN_ENTRY, [hit]);
    // A helper rewrites the addresses in what it reads only if conntrack translates the connection.
    inquiry.fault(kind, kind === 'helper' ? [hit] : within([hit], needConntrack));
  }
}

const isDestinationNat = ({ hook, isEarly }: Stop): boolean => hook.isNat && isEarly;
const isSourceNat = ({ hook, isEarly }: Stop): boolean => hook.isNat && !isEarly;

/** What destination NAT chains do to a flow that tc has translated. kube-proxy's DNAT ends them before that. */
async function skippedByKubeProxy(inquiry: Inquiry, stops: readonly Stop[]): Promise<Hit[]> {
  const hits = await inquiry.search(stops.filter(isDestinationNat), 'tc', 'new', EFFECTS);
  const restores = ({ rule }: Hit): boolean => rule?.action.kind === 'mark' && rule.action.restores === true;
  if (!hits.some(restores)) return hits;
  // A first packet and its connection have no mark until some rule gives them one.
  const early = stops.filter(({ isEarly, isReply }) => isEarly && !isReply);
  const marking = (await inquiry.search(early, 'tc', 'new', Trait.ALTERS)).filter((hit) => !restores(hit));
  return hits.flatMap((hit) => (restores(hit) ? within([hit], boxesOf(marking)) : hit));
}

/** The chains behind source NAT see these flows, and their replies, with an address of the node. */
function stopsBehindCni(inquiry: Inquiry, terrain: Terrain): Stop[] {
  const boxes = inquiry.demands
    .filter(({ demand }) => demand === Demand.MASQUERADE || demand === Demand.MAY_MASQUERADE)
    .flatMap(({ box }) => overlap(box, { frontend: ADDRESSES[terrain.family], backendIsLocal: only(0) }));
  return boxes.length > 0 ? forwardedStops(terrain, hull(boxes)).filter(({ hook }) => !hook.isNat) : [];
}

/** The demands that no way satisfies by itself, because an entry of veer's making skips the NAT chains. */
export async function readForwardedNat(inquiry: Inquiry, terrain: Terrain): Promise<void> {
  const stops = forwardedStops(terrain);
  await readDestinationNat(inquiry, stops.filter(isDestinationNat));
  await readSourceNat(inquiry, stops.filter(isSourceNat));
}

/** The rest, after readForwardedNat. Resolves to whether some rule may stop such a flow. */
export async function readForwardedFlows(inquiry: Inquiry, terrain: Terrain): Promise<boolean> {
  const stops = forwardedStops(terrain);
  const filters = stops.filter(({ hook }) => !hook.isNat);
  const requests = filters.filter(({ isReply }) => !isReply);

  const needConntrack = [
    ...(await inquiry.compare([...filters, ...stopsBehindCni(inquiry, terrain)], 'tc', 'any')),
    ...(await inquiry.untracked(filters)),
    ...(await inquiry.compare(stops.filter(isSourceNat), 'tc', 'new', EFFECTS | Trait.MASQUERADES)),
    ...(await skippedByKubeProxy(inquiry, stops)),
  ];
  inquiry.demand(Demand.CONNTRACK, needConntrack);
  inquiry.demand(Demand.EVERY_PACKET, await inquiry.search(filters, 'tc', 'open', Trait.PER_PACKET));

  const early = requests.filter(({ isEarly }) => isEarly);
  const taken = await inquiry.search(early, 'kubeProxy', 'new', Trait.STOPS | Trait.DIVERTS);
  inquiry.demand(
    Demand.UNTRANSLATED,
    taken.filter((hit) => hit.sure && ['drop', 'notrack', undefined].includes(kindOf(hit))),
    { isOptional: true },
  );
  // veer's entry has its NAT from the start, which could get a first packet past a rule that would drop it.
  const misled = await inquiry.compare(early, 'conntrack', 'new');
  inquiry.fault('early-nat', except(misled, certainOf(taken)));
  inquiry.demand(Demand.DIVERTED, within(misled, boxesOf(taken.filter(({ sure }) => !sure))));
  inquiry.demand(Demand.NO_ENTRY, within(misled, boxesOf(taken.filter(({ sure }) => sure))));
  // It could also get another mark, and with that past any later rule.
  const marking = early.filter(({ chain }) => inquiry.walker.traitsOf(chain) & Trait.ALTERS);
  const mismarked = misled.length > 0 ? await inquiry.compare(marking, 'conntrack', 'new') : [];
  if (mismarked.length > 0) {
    const stopped = await inquiry.search(filters, 'kubeProxy', 'any', Trait.STOPS);
    inquiry.demand(Demand.NO_ENTRY, within(mismarked, boxesOf(stopped)));
  }
  await readEntries(inquiry, requests, boxesOf(needConntrack));
  return stops.some(
    ({ chain, hook }) => hook.name !== 'output' && inquiry.walker.traitsOf(chain) & Trait.STOPS,
  );
}
