// Finds the requirements and faults of the node's own flows.
//
// Netfilter sees their packets before any tc hook does, so a conntrack entry made by veer can apply only from
// the second packet on. Without such an entry, every rule sees the frontend under tc, and every rule sees the
// backend under a socket hook.
import { Requirement } from '../../layout/layout.generated.js';
import { hull, overlap } from './boxes.js';
import { boxesOf, certainOf, except, kindOf, within } from './hits.js';
import { EFFECTS, type Analyser } from './analysis.js';
import { CONNTRACK, DESTINATION_NAT, type HookPoint, type Translator } from './traversal.js';
import { includes, only } from './ranges.js';
import { Trait, type Match } from './rules.js';
import type { Hit } from './walk.js';

/** Only the node's flows to a remote backend can go through conntrack. */
const ELSEWHERE = [{ backendIsLocal: only(0) }];
const AT_HOME = [{ backendIsLocal: only(1) }];

/** The fault `node-delayed` is reported only for rules that have no other kinds of match than these. */
const READABLE: readonly Match['kind'][] = ['family', 'value', 'local', 'device'];

const ofRequests = (hits: readonly Hit[]): Hit[] => hits.filter(({ isReply }) => !isReply);

/**
 * Finds the rules that distinguish a translator from kube-proxy. Also returns the hook points, restricted to
 * the flows whose verdict that difference may change.
 */
async function differences(
  analyser: Analyser,
  stops: readonly HookPoint[],
  translator: Translator,
): Promise<{ hits: Hit[]; stops: HookPoint[] }> {
  const byStop = new Map<HookPoint, Hit[]>();
  for (const stop of stops) byStop.set(stop, await analyser.compare([stop], translator, 'any'));
  const hits = [...byStop.values()].flat();
  // A mark can lead to a drop in any later chain.
  const marking = stops.flatMap((stop) =>
    analyser.walker.traitsOf(stop.chain) & Trait.ALTERS ? byStop.get(stop)! : [],
  );
  return {
    hits,
    stops: stops.flatMap((stop) => {
      const parts = boxesOf([...byStop.get(stop)!, ...marking]).flatMap((box) => overlap(stop.flows, box));
      const entersAlike = marking.length === 0 ? translator : undefined;
      return parts.length > 0 ? [{ ...stop, flows: hull(parts), parts, entersAlike }] : [];
    }),
  };
}

/** Handles the output chains up to and including destination NAT, which see the frontend under kube-proxy. */
async function readBeforeNat(
  analyser: Analyser,
  first: readonly HookPoint[],
  destinationNat: readonly HookPoint[],
): Promise<void> {
  const untracked = await analyser.search(first, 'kubeProxy', 'new', Trait.DIVERTS);
  analyser.requirement(Requirement.UNTRANSLATED, untracked, { isOptional: true });
  analyser.requirement(Requirement.NO_SOCKET, [
    ...untracked,
    ...(await analyser.compare(first, 'socket', 'any')),
    ...(await analyser.search(destinationNat, 'kubeProxy', 'new', EFFECTS)),
    ...(await analyser.search(destinationNat, 'socket', 'new', EFFECTS)),
  ]);
  const extended = await analyser.search(first, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY);
  analyser.requirement(
    Requirement.NO_ENTRY,
    extended.filter((hit) => kindOf(hit) === 'zone'),
  );
  // Under tc, a later DNAT takes the flow that kube-proxy would have served.
  const later = destinationNat.filter(({ hook }) => hook.priority > DESTINATION_NAT);
  analyser.fault('node-lost', await analyser.search(later, 'tc', 'new', Trait.DIVERTS | Trait.STOPS));
}

/**
 * Finds the rules that keep conntrack from seeing the copy of a SYN that bpf/flow/node_via_conntrack.h sends
 * on lo.
 */
async function readSynCopies(analyser: Analyser, stops: readonly HookPoint[]): Promise<void> {
  const onLoopback = stops
    .filter(({ hook, isReply }) => hook.name === 'prerouting' && hook.priority <= CONNTRACK && !isReply)
    .map((stop) => ({ ...stop, flows: { ...stop.flows, ...ELSEWHERE[0], protocol: only(6) } }));
  const hits = await analyser.search(onLoopback, 'conntrack', 'new', Trait.STOPS | Trait.DIVERTS);
  const untranslated = analyser.requirements.filter(
    ({ requirement }) => requirement === Requirement.UNTRANSLATED,
  );
  analyser.fault(
    'node-delayed',
    except(
      hits.filter(({ rule }) => rule?.matches.every(({ kind }) => READABLE.includes(kind))),
      boxesOf(untranslated.filter(({ hook }) => hook === 'output')),
    ),
  );
}

export async function analyseNodeFlows(analyser: Analyser, stops: readonly HookPoint[]): Promise<void> {
  const isFirst = ({ isEarly, isReply, hook }: HookPoint): boolean =>
    isEarly && !isReply && hook.name === 'output';
  const filters = stops.filter(({ hook }) => !hook.isNat);
  await readBeforeNat(
    analyser,
    filters.filter(isFirst),
    stops.filter((stop) => stop.hook.isNat && isFirst(stop)),
  );
  await readSynCopies(analyser, filters);
  // Under tc, a flow to a backend on the node arrives as a new connection, and so meets the NAT chains again.
  const arriving = stops.filter(({ hook }) => hook.isNat && hook.name === 'prerouting');
  analyser.fault('node-lost', await analyser.search(arriving, 'tc', 'new', Trait.DIVERTS | Trait.STOPS));
  // A packet that arrives by lo was tracked on its way out, and no rule can undo that.
  const mayUntrack = ({ isReply, hook, flows }: HookPoint): boolean =>
    isReply && (hook.name === 'output' || !includes(flows.backendIsLocal, 1n));
  const untracked = await analyser.untracked(filters.filter(mayUntrack));

  const socket = await differences(
    analyser,
    filters.filter((stop) => !isFirst(stop)),
    'socket',
  );
  const risky = [
    ...(await analyser.search(socket.stops, 'kubeProxy', 'any', Trait.STOPS)),
    ...(await analyser.search(socket.stops, 'socket', 'any', Trait.STOPS)),
  ];
  analyser.requirement(Requirement.NO_SOCKET, [...within(socket.hits, boxesOf(risky)), ...untracked]);

  const tc = await differences(analyser, filters, 'tc');
  const requests = tc.stops.filter(({ isReply }) => !isReply);
  const closedOpen = [...(await analyser.search(tc.stops, 'kubeProxy', 'open', Trait.STOPS)), ...untracked];
  const closed = [
    ...(await analyser.search(requests, 'kubeProxy', 'new', Trait.STOPS)),
    ...ofRequests(closedOpen),
  ];
  const lostAtFirst = await analyser.search(requests, 'tc', 'new', Trait.STOPS);
  const lostLater = await analyser.search(tc.stops, 'tc', 'open', Trait.STOPS);
  const atRisk = boxesOf([...closed, ...closedOpen, ...lostAtFirst, ...lostLater]);
  analyser.requirement(Requirement.CONNTRACK, within([...within(tc.hits, atRisk), ...untracked], ELSEWHERE));
  analyser.requirement(Requirement.CLOSED, closed);
  // If veer cannot read a list of banned sources, it assumes that the list does not ban the node itself.
  const atHome = (hits: readonly Hit[]): Hit[] =>
    within(
      hits.filter((hit) => hit.sure || !hit.isReply || kindOf(hit) === 'notrack'),
      AT_HOME,
    );
  analyser.requirement(Requirement.CLOSED_OPEN, [...within(closedOpen, ELSEWHERE), ...atHome(closedOpen)]);

  // Going through conntrack helps neither a flow's first packet, nor a flow to a backend on the node.
  const certain = certainOf([...closed, ...closedOpen]);
  analyser.fault(
    'node-closed',
    except(
      [...closed, ...atHome(closedOpen)].filter(({ sure }) => !sure),
      certain,
    ),
  );
  analyser.fault('node-lost', except([...lostAtFirst, ...atHome(lostLater)], certain));
}
