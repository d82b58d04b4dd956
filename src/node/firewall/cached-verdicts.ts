// The forwarded flows for which one connection's way through netfilter does not tell that of the next.
//
// Connections share a cached verdict if they have the same client address, ingress device, backend, port and
// protocol, and come from CACHED_PORTS. The first goes through netfilter, translated by tc, so a rule that goes
// only by those, or by what follows from them, needs no demand: it stops or changes that connection too.
import { Requirement } from '../../layout/layout.generated.js';
import type { Analyser } from './analysis.js';
import { forwardedHookPoints, type Age, type HookPoint, type Topology } from './traversal.js';
import { includes, only } from './ranges.js';
import { CACHED_PORTS, Trait, traitsOf, type Match, type Rule } from './rules.js';
import type { Hit, Search, Walker } from './walk.js';

const TCP_AND_UDP = [6, 17].flatMap(only);
const UNSTEADY = Trait.PER_PACKET | Trait.PER_CONNECTION;

/** Under tc, the rules see a flow alike whether or not veer masquerades it, so one stop does for both. */
function cachedStops(topology: Topology): HookPoint[] {
  const cached = { protocol: TCP_AND_UDP, masquerades: [[0n, 1n]] } as const;
  return forwardedHookPoints(topology)
    .filter(({ flows }) => !includes(flows.backendIsLocal, 1n) && !includes(flows.masquerades, 1n))
    .map((stop) => ({ ...stop, flows: { ...stop.flows, ...cached } }));
}

/** Unlike Inquiry.search, this makes no guess about a NAT chain. */
function search(walker: Walker, { chain, flows }: HookPoint, question: Search): Promise<Hit[]> {
  return walker.search(chain, [flows], {
    ...question,
    around: { ...walker.around, clientPorts: CACHED_PORTS },
  });
}

const agesAt = ({ hook, isReply }: HookPoint): Age[] =>
  isReply ? ['open'] : hook.isNat ? ['new'] : ['new', 'open'];

/** The rules that may treat two connections differently, or have to see each. */
async function unsteadyRules(walker: Walker, stop: HookPoint): Promise<Hit[]> {
  // Outside NAT chains, what diverts a packet is TPROXY, which goes by the sockets that there are.
  const traits =
    UNSTEADY |
    (stop.isReply ? Trait.SPLITS_DESTINATION_PORTS : Trait.SPLITS_SOURCE_PORTS) |
    (stop.hook.isNat ? Trait.STOPS : Trait.DIVERTS);
  const testsOtherSet = (match: Match): boolean =>
    match.kind === 'ipset' && !walker.ruleset.isAddressSet(match.index);
  const question = {
    // Most rules of a NetworkPolicy test a set of addresses, which alone is no reason to walk them.
    traits: traits | (walker.hasOtherSets(stop.chain) ? Trait.READS_IPSET : 0),
    isWanted: (rule: Rule) => (traitsOf(rule) & traits) !== 0 || rule.matches.some(testsOtherSet),
  };
  const hits: Hit[][] = [];
  for (const age of agesAt(stop))
    hits.push(await search(walker, stop, { ...question, view: stop.view('tc', age) }));
  return hits.flat();
}

export async function analyseCachedVerdicts(analyser: Analyser, topology: Topology): Promise<void> {
  const { walker } = analyser;
  for (const stop of cachedStops(topology))
    analyser.requirement(Requirement.EVERY_CONNECTION, await unsteadyRules(walker, stop));
}
