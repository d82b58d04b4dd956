// Finds the forwarded flows that must not use a cached verdict, because netfilter's verdict on one connection
// does not predict its verdict on the next.
//
// Connections share a cached verdict if they have the same client address, ingress device, backend, port and
// protocol, and come from CACHED_PORTS. The sample flow is translated by tc and goes through netfilter. So a
// rule that depends only on those properties needs no requirement: it stops or changes the sample flow too.
import { Requirement } from '../../layout/layout.generated.js';
import type { Analyser } from './analyser.js';
import { forwardedHookPoints, type Age, type HookPoint, type Topology } from './traversal.js';
import { includes, only } from './ranges.js';
import { CACHED_PORTS, Trait, traitsOf, type Match, type Rule } from './rules.js';
import type { Hit, Search, Walker } from './walk.js';

const TCP_AND_UDP = [6, 17].flatMap(only);
const UNCACHEABLE = Trait.PER_PACKET | Trait.PER_CONNECTION;

/** Under tc, the rules see the same whether or not veer masquerades a flow, so one hook point covers both cases. */
function cacheableHookPoints(topology: Topology): HookPoint[] {
  const cached = { protocol: TCP_AND_UDP, masquerades: [[0n, 1n]] } as const;
  return forwardedHookPoints(topology)
    .filter(({ flows }) => !includes(flows.backendIsLocal, 1n) && !includes(flows.masquerades, 1n))
    .map((point) => ({ ...point, flows: { ...point.flows, ...cached } }));
}

/** Unlike Analyser.search, this makes no guess about a NAT chain. */
function search(walker: Walker, { chain, flows }: HookPoint, query: Search): Promise<Hit[]> {
  return walker.search(chain, [flows], {
    ...query,
    context: { ...walker.context, clientPorts: CACHED_PORTS },
  });
}

const agesAt = ({ hook, isReply }: HookPoint): Age[] =>
  isReply ? ['open'] : hook.isNat ? ['new'] : ['new', 'open'];

/** The rules that may treat two connections differently, or have to see each. */
async function uncacheableRules(walker: Walker, point: HookPoint): Promise<Hit[]> {
  // Outside NAT chains, the action that diverts is TPROXY, whose result depends on which sockets exist.
  const traits =
    UNCACHEABLE |
    (point.isReply ? Trait.SPLITS_DESTINATION_PORTS : Trait.SPLITS_SOURCE_PORTS) |
    (point.hook.isNat ? Trait.STOPS : Trait.DIVERTS);
  const testsOtherSet = (match: Match): boolean =>
    match.kind === 'ipset' && !walker.ruleset.isAddressSet(match.index);
  const query = {
    // Most rules of a NetworkPolicy test a set of addresses,
    // so look at ipsets only if the chain has another kind.
    traits: traits | (walker.hasOtherSets(point.chain) ? Trait.READS_IPSET : 0),
    isWanted: (rule: Rule) => (traitsOf(rule) & traits) !== 0 || rule.matches.some(testsOtherSet),
  };
  const hits: Hit[][] = [];
  for (const age of agesAt(point))
    hits.push(await search(walker, point, { ...query, view: point.view('tc', age) }));
  return hits.flat();
}

export async function analyseCachedVerdicts(analyser: Analyser, topology: Topology): Promise<void> {
  const { walker } = analyser;
  for (const point of cacheableHookPoints(topology))
    analyser.addRequirement(Requirement.EVERY_CONNECTION, await uncacheableRules(walker, point));
}
