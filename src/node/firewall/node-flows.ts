// Finds the requirements and faults of the node's own flows.
//
// Netfilter sees their packets before any tc hook does, so a conntrack entry made by veer can apply only from
// the second packet on. Without such an entry, every rule sees the frontend under tc, and every rule sees the
// backend under a socket hook.
import { Requirement } from '../../layout/layout.generated.js';
import { hull, overlap } from './boxes.js';
import { boxesOf, certainOf, except, kindOf, within } from './hits.js';
import { EFFECTS, type Analyser } from './analyser.js';
import { CONNTRACK, DESTINATION_NAT, type HookPoint, type Translator } from './traversal.js';
import { includes, only } from './ranges.js';
import { Trait, type Match } from './rules.js';
import type { Hit } from './walk.js';

/** Only the node's flows to a remote backend can go through conntrack. */
const REMOTE_BACKEND = [{ backendIsLocal: only(0) }];
const LOCAL_BACKEND = [{ backendIsLocal: only(1) }];

/** The fault `node-delayed` is reported only for rules that have no other kinds of match than these. */
const READABLE: readonly Match['kind'][] = ['family', 'value', 'local', 'device'];

const ofRequests = (hits: readonly Hit[]): Hit[] => hits.filter(({ isReply }) => !isReply);

/**
 * Finds the rules that distinguish a translator from kube-proxy. Also returns the hook points, restricted to
 * the flows whose verdict that difference may change.
 */
async function differences(
  analyser: Analyser,
  points: readonly HookPoint[],
  translator: Translator,
): Promise<{ hits: Hit[]; points: HookPoint[] }> {
  const hitsByPoint = new Map<HookPoint, Hit[]>();
  for (const point of points) hitsByPoint.set(point, await analyser.compare([point], translator, 'any'));
  const hits = [...hitsByPoint.values()].flat();
  // A mark can lead to a drop in any later chain.
  const marking = points.flatMap((point) =>
    analyser.walker.traitsOf(point.chain) & Trait.ALTERS ? hitsByPoint.get(point)! : [],
  );
  return {
    hits,
    points: points.flatMap((point) => {
      const parts = boxesOf([...hitsByPoint.get(point)!, ...marking]).flatMap((box) =>
        overlap(point.flows, box),
      );
      const entersSameUnder = marking.length === 0 ? translator : undefined;
      return parts.length > 0 ? [{ ...point, flows: hull(parts), parts, entersSameUnder }] : [];
    }),
  };
}

/** Analyses the output chains up to and including destination NAT. Under kube-proxy, they see the frontend. */
async function analyseBeforeDnat(
  analyser: Analyser,
  first: readonly HookPoint[],
  destinationNat: readonly HookPoint[],
): Promise<void> {
  const untracked = await analyser.search(first, 'kubeProxy', 'new', Trait.DIVERTS);
  analyser.addRequirement(Requirement.UNTRANSLATED, untracked, { isOptional: true });
  analyser.addRequirement(Requirement.NO_SOCKET, [
    ...untracked,
    ...(await analyser.compare(first, 'socket', 'any')),
    ...(await analyser.search(destinationNat, 'kubeProxy', 'new', EFFECTS)),
    ...(await analyser.search(destinationNat, 'socket', 'new', EFFECTS)),
  ]);
  const extended = await analyser.search(first, 'kubeProxy', 'new', Trait.EXTENDS_ENTRY);
  analyser.addRequirement(
    Requirement.NO_ENTRY,
    extended.filter((hit) => kindOf(hit) === 'zone'),
  );
  // Under tc, a later DNAT takes the flow that kube-proxy would have served.
  const later = destinationNat.filter(({ hook }) => hook.priority > DESTINATION_NAT);
  analyser.addFault('node-lost', await analyser.search(later, 'tc', 'new', Trait.DIVERTS | Trait.STOPS));
}

/** bpf/via_conntrack/node_flows.h shows conntrack a copy of the SYN on lo. Finds the rules that prevent that. */
async function analyseSynCopies(analyser: Analyser, points: readonly HookPoint[]): Promise<void> {
  const onLoopback = points
    .filter(({ hook, isReply }) => hook.name === 'prerouting' && hook.priority <= CONNTRACK && !isReply)
    .map((point) => ({ ...point, flows: { ...point.flows, ...REMOTE_BACKEND[0], protocol: only(6) } }));
  const hits = await analyser.search(onLoopback, 'conntrack', 'new', Trait.STOPS | Trait.DIVERTS);
  const untranslated = analyser.requirements.filter(
    ({ requirement }) => requirement === Requirement.UNTRANSLATED,
  );
  analyser.addFault(
    'node-delayed',
    except(
      hits.filter(({ rule }) => rule?.matches.every(({ kind }) => READABLE.includes(kind))),
      boxesOf(untranslated.filter(({ hook }) => hook === 'output')),
    ),
  );
}

export async function analyseNodeFlows(analyser: Analyser, points: readonly HookPoint[]): Promise<void> {
  const isFirst = ({ isBeforeDnat, isReply, hook }: HookPoint): boolean =>
    isBeforeDnat && !isReply && hook.name === 'output';
  const filters = points.filter(({ hook }) => !hook.isNat);
  await analyseBeforeDnat(
    analyser,
    filters.filter(isFirst),
    points.filter((point) => point.hook.isNat && isFirst(point)),
  );
  await analyseSynCopies(analyser, filters);
  // Under tc, a flow to a backend on the node arrives as a new connection, and so meets the NAT chains again.
  const arriving = points.filter(({ hook }) => hook.isNat && hook.name === 'prerouting');
  analyser.addFault('node-lost', await analyser.search(arriving, 'tc', 'new', Trait.DIVERTS | Trait.STOPS));
  // A packet that arrives by lo was tracked on its way out, and no rule can undo that.
  const mayUntrack = ({ isReply, hook, flows }: HookPoint): boolean =>
    isReply && (hook.name === 'output' || !includes(flows.backendIsLocal, 1n));
  const untracked = await analyser.untracked(filters.filter(mayUntrack));

  const socket = await differences(
    analyser,
    filters.filter((point) => !isFirst(point)),
    'socket',
  );
  const risky = [
    ...(await analyser.search(socket.points, 'kubeProxy', 'any', Trait.STOPS)),
    ...(await analyser.search(socket.points, 'socket', 'any', Trait.STOPS)),
  ];
  analyser.addRequirement(Requirement.NO_SOCKET, [...within(socket.hits, boxesOf(risky)), ...untracked]);

  const tc = await differences(analyser, filters, 'tc');
  const requests = tc.points.filter(({ isReply }) => !isReply);
  const closedOpen = [...(await analyser.search(tc.points, 'kubeProxy', 'open', Trait.STOPS)), ...untracked];
  const closed = [
    ...(await analyser.search(requests, 'kubeProxy', 'new', Trait.STOPS)),
    ...ofRequests(closedOpen),
  ];
  const lostAtFirst = await analyser.search(requests, 'tc', 'new', Trait.STOPS);
  const lostLater = await analyser.search(tc.points, 'tc', 'open', Trait.STOPS);
  const atRisk = boxesOf([...closed, ...closedOpen, ...lostAtFirst, ...lostLater]);
  analyser.addRequirement(
    Requirement.CONNTRACK,
    within([...within(tc.hits, atRisk), ...untracked], REMOTE_BACKEND),
  );
  analyser.addRequirement(Requirement.CLOSED, closed);
  // If veer cannot read a list of banned sources, it assumes that the list does not ban the node itself.
  const toLocalBackend = (hits: readonly Hit[]): Hit[] =>
    within(
      hits.filter((hit) => hit.sure || !hit.isReply || kindOf(hit) === 'notrack'),
      LOCAL_BACKEND,
    );
  analyser.addRequirement(Requirement.CLOSED_OPEN, [
    ...within(closedOpen, REMOTE_BACKEND),
    ...toLocalBackend(closedOpen),
  ]);

  // Going through conntrack helps neither a flow's first packet, nor a flow to a backend on the node.
  const certain = certainOf([...closed, ...closedOpen]);
  analyser.addFault(
    'node-closed',
    except(
      [...closed, ...toLocalBackend(closedOpen)].filter(({ sure }) => !sure),
      certain,
    ),
  );
  analyser.addFault('node-lost', except([...lostAtFirst, ...toLocalBackend(lostLater)], certain));
}
