// What the rules demand of the flows of pods and outside clients.
import { Requirement } from '../../layout/layout.generated.js';
import { hull, overlap, type Box } from './boxes.js';
import { boxesOf, certainOf, except, kindOf, within } from './hits.js';
import { EFFECTS, type Analyser } from './analysis.js';
import { DESTINATION_NAT, forwardedHookPoints, type HookPoint, type Topology } from './traversal.js';
import { ADDRESSES, includes, only } from './ranges.js';
import { Trait } from './rules.js';
import type { Hit } from './walk.js';

/** An entry of veer's making skips these chains, so what they do before kube-proxy's turn must come first. */
async function readDestinationNat(analyser: Analyser, stops: readonly HookPoint[]): Promise<void> {
  for (const stop of stops) {
    // At kube-proxy's own priority, the order depends on which was loaded last. Another tool's DNAT wins here.
    const { priority } = stop.hook;
    if (priority > DESTINATION_NAT) continue;
    const traits = priority < DESTINATION_NAT ? EFFECTS : Trait.DIVERTS | Trait.STOPS;
    // But Services do where a chain there is too large to follow, or no node port would be served.
    const hits = (await analyser.search([stop], 'kubeProxy', 'new', traits)).filter(
      ({ rule, sure }) => rule || sure || priority < DESTINATION_NAT,
    );
    const isFinal = (hit: Hit): boolean => hit.sure && ['dnat', 'drop', undefined].includes(kindOf(hit));
    const doubtful = hits.filter((hit) => !isFinal(hit));
    analyser.requirement(Requirement.DIVERTED, hits, { isOptional: priority === DESTINATION_NAT });
    if (doubtful.length > 0)
      analyser.fault('uncertain-nat', except(doubtful, certainOf(hits.filter(isFinal))));
  }
}

/** An entry of veer's making has to do what these chains would have done to conntrack's own. */
async function readSourceNat(analyser: Analyser, stops: readonly HookPoint[]): Promise<void> {
  // veer masquerades the other flows in any case.
  const unmasqueraded = stops.filter(({ flows }) => !includes(flows.masquerades, 1n));
  for (const hit of await analyser.search(unmasqueraded, 'kubeProxy', 'new', Trait.MASQUERADES)) {
    analyser.requirement(hit.sure ? Requirement.MASQUERADE : Requirement.MAY_MASQUERADE, [hit]);
    const to = hit.rule?.action.kind === 'snat' ? hit.rule.action.to : undefined;
    if (to === 'unknown' || (to !== undefined && !includes(analyser.facts.sources, to)))
      analyser.requirement(Requirement.OWN_ENTRY, [hit]);
  }
  analyser.requirement(Requirement.NO_ENTRY, await analyser.search(stops, 'kubeProxy', 'new', Trait.STOPS));
}

/** What conntrack's own entry would have had, and one of veer's making cannot. */
async function readEntries(
  analyser: Analyser,
  requests: readonly HookPoint[],
  needConntrack: Box[],
): Promise<void> {
  const ownSources = analyser.requirements.filter(
    (hit) => hit.requirement === Requirement.OWN_ENTRY && kindOf(hit) === 'snat',
  );
  analyser.fault('snat', within(ownSources, needConntrack));
  const required = (wanted: Requirement): Hit[] =>
    analyser.requirements.filter(({ requirement }) => requirement === wanted);
  analyser.fault(
    'nat-drop',
    within(
      required(Requirement.NO_ENTRY).filter(({ isNat, sure }) => isNat && !sure),
      needConntrack,
    ),
  );
  const doubtful = within(required(Requirement.MAY_MASQUERADE), needConntrack);
  analyser.fault('uncertain-masquerade', except(doubtful, certainOf(required(Requirement.MASQUERADE))));
  for (const hit of await analyser.search(requests, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY)) {
    const kind = kindOf(hit);
    if (kind !== 'zone' && kind !== 'helper' && kind !== 'label') continue;
    analyser.requirement(kind === 'zone' ? Requirement.NO_ENTRY : Requirement.OWN_ENTRY, [hit]);
    // A helper rewrites the addresses in what it reads only if conntrack translates the connection.
    analyser.fault(kind, kind === 'helper' ? [hit] : within([hit], needConntrack));
  }
}

const isDestinationNat = ({ hook, isEarly }: HookPoint): boolean => hook.isNat && isEarly;
const isSourceNat = ({ hook, isEarly }: HookPoint): boolean => hook.isNat && !isEarly;

/** What destination NAT chains do to a flow that tc has translated. kube-proxy's DNAT ends them before that. */
async function skippedByKubeProxy(analyser: Analyser, stops: readonly HookPoint[]): Promise<Hit[]> {
  const hits = await analyser.search(stops.filter(isDestinationNat), 'tc', 'new', EFFECTS);
  const restores = ({ rule }: Hit): boolean => rule?.action.kind === 'mark' && rule.action.restores === true;
  if (!hits.some(restores)) return hits;
  // A first packet and its connection have no mark until some rule gives them one.
  const early = stops.filter(({ isEarly, isReply }) => isEarly && !isReply);
  const marking = (await analyser.search(early, 'tc', 'new', Trait.ALTERS)).filter((hit) => !restores(hit));
  return hits.flatMap((hit) => (restores(hit) ? within([hit], boxesOf(marking)) : hit));
}

/** The chains behind source NAT see these flows, and their replies, with an address of the node. */
function stopsBehindCni(analyser: Analyser, topology: Topology): HookPoint[] {
  const boxes = analyser.requirements
    .filter(
      ({ requirement }) =>
        requirement === Requirement.MASQUERADE || requirement === Requirement.MAY_MASQUERADE,
    )
    .flatMap(({ box }) => overlap(box, { frontend: ADDRESSES[topology.family], backendIsLocal: only(0) }));
  return boxes.length > 0 ? forwardedHookPoints(topology, hull(boxes)).filter(({ hook }) => !hook.isNat) : [];
}

/** The demands that no way satisfies by itself, because an entry of veer's making skips the NAT chains. */
export async function analyseForwardedNat(analyser: Analyser, topology: Topology): Promise<void> {
  const stops = forwardedHookPoints(topology);
  await readDestinationNat(analyser, stops.filter(isDestinationNat));
  await readSourceNat(analyser, stops.filter(isSourceNat));
}

/** The rest, after analyseForwardedNat. Resolves to whether some rule may stop such a flow. */
export async function analyseForwardedFlows(analyser: Analyser, topology: Topology): Promise<boolean> {
  const stops = forwardedHookPoints(topology);
  const filters = stops.filter(({ hook }) => !hook.isNat);
  const requests = filters.filter(({ isReply }) => !isReply);

  const needConntrack = [
    ...(await analyser.compare([...filters, ...stopsBehindCni(analyser, topology)], 'tc', 'any')),
    ...(await analyser.untracked(filters)),
    ...(await analyser.compare(stops.filter(isSourceNat), 'tc', 'new', EFFECTS | Trait.MASQUERADES)),
    ...(await skippedByKubeProxy(analyser, stops)),
  ];
  analyser.requirement(Requirement.CONNTRACK, needConntrack);
  analyser.requirement(
    Requirement.EVERY_PACKET,
    await analyser.search(filters, 'tc', 'open', Trait.PER_PACKET),
  );

  const early = requests.filter(({ isEarly }) => isEarly);
  const taken = await analyser.search(early, 'kubeProxy', 'new', Trait.STOPS | Trait.DIVERTS);
  analyser.requirement(
    Requirement.UNTRANSLATED,
    taken.filter((hit) => hit.sure && ['drop', 'notrack', undefined].includes(kindOf(hit))),
    { isOptional: true },
  );
  // veer's entry has its NAT from the start, which could get a first packet past a rule that would drop it.
  const misled = await analyser.compare(early, 'conntrack', 'new');
  analyser.fault('early-nat', except(misled, certainOf(taken)));
  analyser.requirement(Requirement.DIVERTED, within(misled, boxesOf(taken.filter(({ sure }) => !sure))));
  analyser.requirement(Requirement.NO_ENTRY, within(misled, boxesOf(taken.filter(({ sure }) => sure))));
  // It could also get another mark, and with that past any later rule.
  const marking = early.filter(({ chain }) => analyser.walker.traitsOf(chain) & Trait.ALTERS);
  const mismarked = misled.length > 0 ? await analyser.compare(marking, 'conntrack', 'new') : [];
  if (mismarked.length > 0) {
    const stopped = await analyser.search(filters, 'kubeProxy', 'any', Trait.STOPS);
    analyser.requirement(Requirement.NO_ENTRY, within(mismarked, boxesOf(stopped)));
  }
  await readEntries(analyser, requests, boxesOf(needConntrack));
  return stops.some(
    ({ chain, hook }) => hook.name !== 'output' && analyser.walker.traitsOf(chain) & Trait.STOPS,
  );
}
