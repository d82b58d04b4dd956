// Finds the requirements and faults of forwarded flows: those of pods and outside clients. By default tc
// translates such a flow before netfilter sees it. Where a rule would notice that, the flow needs a conntrack
// entry made by veer instead, and that entry in turn skips the NAT chains.
import { Requirement } from '../../layout/layout.generated.js';
import { hull, overlap, type Box } from './boxes.js';
import { boxesOf, certainOf, except, kindOf, within } from './hits.js';
import { EFFECTS, type Analyser } from './analyser.js';
import { DESTINATION_NAT, forwardedHookPoints, type HookPoint, type Topology } from './traversal.js';
import { ADDRESSES, includes, only } from './ranges.js';
import { Trait } from './rules.js';
import type { Hit } from './walk.js';

/**
 * A conntrack entry made by veer skips the destination NAT chains. So a flow that one of them takes before
 * kube-proxy's rules would run must be left to netfilter.
 */
async function analyseDestinationNat(analyser: Analyser, points: readonly HookPoint[]): Promise<void> {
  for (const point of points) {
    // At kube-proxy's own priority, the order depends on which chain was loaded last.
    // veer lets the other DNAT win.
    const { priority } = point.hook;
    if (priority > DESTINATION_NAT) continue;
    const traits = priority < DESTINATION_NAT ? EFFECTS : Trait.DIVERTS | Trait.STOPS;
    // Services win if a chain at that priority is too large to walk. Otherwise no node port would be served.
    const hits = (await analyser.search([point], 'kubeProxy', 'new', traits)).filter(
      ({ rule, sure }) => rule || sure || priority < DESTINATION_NAT,
    );
    const isFinal = (hit: Hit): boolean => hit.sure && ['dnat', 'drop', undefined].includes(kindOf(hit));
    const doubtful = hits.filter((hit) => !isFinal(hit));
    analyser.addRequirement(Requirement.DIVERTED, hits, { isOptional: priority === DESTINATION_NAT });
    if (doubtful.length > 0)
      analyser.addFault('uncertain-nat', except(doubtful, certainOf(hits.filter(isFinal))));
  }
}

/** A conntrack entry made by veer skips the source NAT chains, so veer has to apply their effect itself. */
async function analyseSourceNat(analyser: Analyser, points: readonly HookPoint[]): Promise<void> {
  // veer masquerades the other flows in any case.
  const unmasqueraded = points.filter(({ flows }) => !includes(flows.masquerades, 1n));
  for (const hit of await analyser.search(unmasqueraded, 'kubeProxy', 'new', Trait.MASQUERADES)) {
    analyser.addRequirement(hit.sure ? Requirement.MASQUERADE : Requirement.MAY_MASQUERADE, [hit]);
    const to = hit.rule?.action.kind === 'snat' ? hit.rule.action.to : undefined;
    if (to === 'unknown' || (to !== undefined && !includes(analyser.nodeContext.sources, to)))
      analyser.addRequirement(Requirement.OWN_ENTRY, [hit]);
  }
  analyser.addRequirement(
    Requirement.NO_ENTRY,
    await analyser.search(points, 'kubeProxy', 'new', Trait.STOPS),
  );
}

/** Finds the flows whose conntrack entry would get something from a rule that an entry made by veer cannot have. */
async function analyseConntrackEntries(
  analyser: Analyser,
  requests: readonly HookPoint[],
  needConntrack: Box[],
): Promise<void> {
  const ownSources = analyser.requirements.filter(
    (hit) => hit.requirement === Requirement.OWN_ENTRY && kindOf(hit) === 'snat',
  );
  analyser.addFault('snat', within(ownSources, needConntrack));
  const required = (wanted: Requirement): Hit[] =>
    analyser.requirements.filter(({ requirement }) => requirement === wanted);
  analyser.addFault(
    'nat-drop',
    within(
      required(Requirement.NO_ENTRY).filter(({ isNat, sure }) => isNat && !sure),
      needConntrack,
    ),
  );
  const doubtful = within(required(Requirement.MAY_MASQUERADE), needConntrack);
  analyser.addFault('uncertain-masquerade', except(doubtful, certainOf(required(Requirement.MASQUERADE))));
  for (const hit of await analyser.search(requests, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY)) {
    const kind = kindOf(hit);
    if (kind !== 'zone' && kind !== 'helper' && kind !== 'label') continue;
    analyser.addRequirement(kind === 'zone' ? Requirement.NO_ENTRY : Requirement.OWN_ENTRY, [hit]);
    // A helper rewrites addresses in the payload only if conntrack translates, so it fails under tc too.
    analyser.addFault(kind, kind === 'helper' ? [hit] : within([hit], needConntrack));
  }
}

const isDestinationNat = ({ hook, isBeforeDnat }: HookPoint): boolean => hook.isNat && isBeforeDnat;
const isSourceNat = ({ hook, isBeforeDnat }: HookPoint): boolean => hook.isNat && !isBeforeDnat;

/**
 * Finds the destination NAT rules that act on a flow after tc has translated it. Under kube-proxy the flow
 * never reaches them, because kube-proxy's DNAT ends the traversal.
 */
async function skippedByKubeProxy(analyser: Analyser, points: readonly HookPoint[]): Promise<Hit[]> {
  const hits = await analyser.search(points.filter(isDestinationNat), 'tc', 'new', EFFECTS);
  const restores = ({ rule }: Hit): boolean => rule?.action.kind === 'mark' && rule.action.restores === true;
  if (!hits.some(restores)) return hits;
  // Restoring the mark changes nothing unless some rule has marked the first packet or its connection.
  const early = points.filter(({ isBeforeDnat, isReply }) => isBeforeDnat && !isReply);
  const marking = (await analyser.search(early, 'tc', 'new', Trait.ALTERS)).filter((hit) => !restores(hit));
  return hits.flatMap((hit) => (restores(hit) ? within([hit], boxesOf(marking)) : hit));
}

/** The hook points of flows that the CNI masquerades: after source NAT, chains see an address of the node. */
function masqueradedHookPoints(analyser: Analyser, topology: Topology): HookPoint[] {
  const boxes = analyser.requirements
    .filter(
      ({ requirement }) =>
        requirement === Requirement.MASQUERADE || requirement === Requirement.MAY_MASQUERADE,
    )
    .flatMap(({ box }) => overlap(box, { frontend: ADDRESSES[topology.family], backendIsLocal: only(0) }));
  return boxes.length > 0 ? forwardedHookPoints(topology, hull(boxes)).filter(({ hook }) => !hook.isNat) : [];
}

/**
 * Finds the requirements of the NAT chains. Going through conntrack is no safe fallback for these, because an
 * entry made by veer skips those chains.
 */
export async function analyseForwardedNat(analyser: Analyser, topology: Topology): Promise<void> {
  const points = forwardedHookPoints(topology);
  await analyseDestinationNat(analyser, points.filter(isDestinationNat));
  await analyseSourceNat(analyser, points.filter(isSourceNat));
}

/** Finds the other requirements; call it after analyseForwardedNat. Resolves to whether any rule may stop a flow. */
export async function analyseForwardedFlows(analyser: Analyser, topology: Topology): Promise<boolean> {
  const points = forwardedHookPoints(topology);
  const filters = points.filter(({ hook }) => !hook.isNat);
  const requests = filters.filter(({ isReply }) => !isReply);

  const needConntrack = [
    ...(await analyser.compare([...filters, ...masqueradedHookPoints(analyser, topology)], 'tc', 'any')),
    ...(await analyser.untracked(filters)),
    ...(await analyser.compare(points.filter(isSourceNat), 'tc', 'new', EFFECTS | Trait.MASQUERADES)),
    ...(await skippedByKubeProxy(analyser, points)),
  ];
  analyser.addRequirement(Requirement.CONNTRACK, needConntrack);
  analyser.addRequirement(
    Requirement.EVERY_PACKET,
    await analyser.search(filters, 'tc', 'open', Trait.PER_PACKET),
  );

  const early = requests.filter(({ isBeforeDnat }) => isBeforeDnat);
  const taken = await analyser.search(early, 'kubeProxy', 'new', Trait.STOPS | Trait.DIVERTS);
  analyser.addRequirement(
    Requirement.UNTRANSLATED,
    taken.filter((hit) => hit.sure && ['drop', 'notrack', undefined].includes(kindOf(hit))),
    { isOptional: true },
  );
  // An entry made by veer has its NAT from the start,
  // which could get a first packet past a rule that drops it.
  const seeingEarlyNat = await analyser.compare(early, 'conntrack', 'new');
  analyser.addFault('early-nat', except(seeingEarlyNat, certainOf(taken)));
  analyser.addRequirement(
    Requirement.DIVERTED,
    within(seeingEarlyNat, boxesOf(taken.filter(({ sure }) => !sure))),
  );
  analyser.addRequirement(
    Requirement.NO_ENTRY,
    within(seeingEarlyNat, boxesOf(taken.filter(({ sure }) => sure))),
  );
  // The early NAT could also change the packet's mark, and so get it past any later rule.
  const marking = early.filter(({ chain }) => analyser.walker.traitsOf(chain) & Trait.ALTERS);
  const mismarked = seeingEarlyNat.length > 0 ? await analyser.compare(marking, 'conntrack', 'new') : [];
  if (mismarked.length > 0) {
    const stopped = await analyser.search(filters, 'kubeProxy', 'any', Trait.STOPS);
    analyser.addRequirement(Requirement.NO_ENTRY, within(mismarked, boxesOf(stopped)));
  }
  await analyseConntrackEntries(analyser, requests, boxesOf(needConntrack));
  return points.some(
    ({ chain, hook }) => hook.name !== 'output' && analyser.walker.traitsOf(chain) & Trait.STOPS,
  );
}
