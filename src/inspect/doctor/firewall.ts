// Where the node's firewall and veer together do not do what it did with kube-proxy.
import { Demand, RegionDevice } from '../../dataplane/layout.generated.js';
import { overlap, type Box } from '../../node/firewall/boxes.js';
import { commandFor, forwardDrops } from '../../node/firewall/kube-proxy.js';
import { nodeFactsOf } from '../../node/firewall/node-facts.js';
import { ADDRESSES, includes, only } from '../../node/firewall/ranges.js';
import { readDemands, type FaultKind } from '../../node/firewall/reading.js';
import { describeChain, describeHit, planRegions } from '../../node/firewall/regions.js';
import type { Hit } from '../../node/firewall/walk.js';
import { readAddress, type Family } from '../../support/address.js';
import { listOf } from '../words.js';
import { CannotCheck, error, type Finding } from './finding.js';
import type { Patient } from './patient.js';
import { serviceFlows, type ServiceFlows } from './service-flows.js';

type Kind = FaultKind | 'no-conntrack' | 'sctp' | 'no-room';

/** One rule, and the first flow of a Service that it bears on. */
interface Case {
  readonly hit: Hit;
  readonly rule: string;
  readonly services: string;
  readonly first: ServiceFlows;
  readonly flow: Box;
}

type End = 'frontend' | 'backend';

const PROTOCOLS: Readonly<Record<string, string>> = { 6: 'tcp', 17: 'udp', 132: 'sctp' };

function addressOf(number: bigint): string {
  return readAddress(Buffer.from(number.toString(16).padStart(32, '0'), 'hex'), 0);
}

const familyIn = ({ frontend }: Box): Family => (includes(ADDRESSES.IPv4, frontend[0]![0]) ? 'IPv4' : 'IPv6');

/** The commands that have the case's first flow leave the rule's chain before it meets the rule. */
function exempt({ hit, flow, first }: Case, ends: readonly End[] = ['frontend', 'backend']): string {
  const protocol = PROTOCOLS[String(flow.protocol[0]![0])]!;
  const [side, ip] = [hit.isReply ? 's' : 'd', familyIn(flow) === 'IPv4' ? 'ip' : 'ip6'];
  const commands = ends.map((end) => {
    const port = flow[`${end}Port`][0]![0];
    const address = end === 'frontend' && first.kind === 'nodePort' ? undefined : addressOf(flow[end][0]![0]);
    return commandFor(hit.chain, familyIn(flow), 'first', {
      iptables: `${address ? `-${side} ${address} ` : ''}-p ${protocol} --${side}port ${port} -j ACCEPT`,
      nft: `${address ? `${ip} ${side}addr ${address} ` : ''}${protocol} ${side}port ${port} accept`,
    });
  });
  return `exempt such flows from the rule, as for ${first.service} with ${commands.map((each) => `"${each}"`).join(' and ')}`;
}

const lacks = (what: string) => (it: Case) =>
  error(
    `${it.rule} gives flows to ${it.services} ${what}, which they lack when veer makes their conntrack entry`,
    exempt(it),
  );

const FINDINGS: Readonly<Record<Kind, (it: Case) => Finding>> = {
  'uncertain-nat': (it) =>
    error(
      `${it.rule} may act on flows to ${it.services} before they are translated, on a condition that veer cannot read; those that it passes over are not served at the node's own addresses`,
      exempt(it, ['frontend']),
    ),
  'no-room': (it) =>
    error(
      `${it.rule} would take flows to ${it.services}, but there are too many such rules, and veer serves the Service instead`,
      'give the Service or the rule another port',
    ),
  zone: (it) =>
    error(
      `${it.rule} puts flows to ${it.services} in a conntrack zone, where veer cannot make their entry, so it drops them`,
      exempt(it),
    ),
  helper: (it) =>
    error(
      `${it.rule} gives flows to ${it.services} a conntrack helper, which does not work on a flow that veer translates, so related connections fail`,
      `publish the related ports in the Service, and ${exempt(it)}`,
    ),
  label: lacks('a conntrack label'),
  snat: lacks('a source address of its own'),
  'node-closed': (it) =>
    error(
      `${it.rule} may stop the node's own flows to ${it.services} once they are translated, which veer cannot show it in time, so veer drops the first packet of those that no socket hook serves`,
      exempt(it, ['backend']),
    ),
  'node-lost': (it) =>
    error(
      `${it.rule} may stop the node's own flows to ${it.services}, because it sees them without kube-proxy's DNAT`,
      exempt(it, ['frontend']),
    ),
  'no-conntrack': (it) =>
    error(
      `${it.rule} needs flows to ${it.services} to go through conntrack, which the programs cannot use, so they drop them`,
      'give the agent CAP_SYS_ADMIN, as the chart does by default, on a kernel with BTF for nf_conntrack and nf_nat',
    ),
  sctp: (it) =>
    error(
      `${it.rule} needs SCTP to ${it.services} to go through conntrack, where the kernel lets veer make no entry for it, so veer drops it`,
      `have SCTP pass ${describeChain(it.hit.chain)} first, with "${commandFor(it.hit.chain, familyIn(it.flow), 'first', { iptables: '-p sctp -j ACCEPT', nft: 'meta l4proto sctp accept' })}"`,
    ),
};

/** One finding for each rule that bears on some Service. */
function* findingsOn(kind: Kind, hits: readonly Hit[], all: readonly ServiceFlows[]): Generator<Finding> {
  const cases = new Map<string, Omit<Case, 'rule' | 'services'> & { services: Set<string> }>();
  for (const hit of hits) {
    for (const first of all) {
      const [flow] = overlap(hit.box, first.box);
      if (!flow) continue;
      const rule = describeHit(hit);
      if (!cases.has(rule)) cases.set(rule, { hit, first, flow, services: new Set() });
      cases.get(rule)!.services.add(first.service);
    }
  }
  for (const [rule, { services, ...rest }] of cases)
    yield FINDINGS[kind]({ ...rest, rule, services: listOf([...services].sort()) });
}

const within = (hits: readonly Hit[], part: Partial<Box>): Hit[] =>
  hits.flatMap((hit) => overlap(hit.box, part).map((box) => ({ ...hit, box })));

export async function* checkFirewall(patient: Patient): AsyncGenerator<Finding> {
  const ruleset = await patient.ruleset();
  const { demands, faults } = await readDemands(ruleset, nodeFactsOf(patient.view));
  const needConntrack = demands.filter(({ demand }) => demand === Demand.CONNTRACK);
  const hits = new Map<Kind, Hit[]>([
    ['no-conntrack', patient.usesConntrack === false ? needConntrack : []],
    [
      'sctp',
      within(needConntrack, { protocol: only(132), device: [[BigInt(RegionDevice.POD), 0xffff_ffffn]] }),
    ],
    ['no-room', [...planRegions(demands).omitted]],
  ]);
  for (const fault of faults) {
    // The egress hook serves those with any other frontend.
    const affected = fault.kind === 'uncertain-nat' ? within([fault], { frontendIsLocal: only(1) }) : [fault];
    if (!hits.get(fault.kind)?.push(...affected)) hits.set(fault.kind, affected);
  }

  let unknown: unknown;
  const all = await serviceFlows(patient).catch((thrown: unknown) => {
    unknown = thrown;
    return [];
  });
  const masqueraded = all.filter(({ kind }) => kind !== 'clusterIP').map(({ box }) => box);
  for (const { problem, fix } of await forwardDrops(ruleset, patient.view, masqueraded))
    yield error(problem, fix);
  for (const [kind, some] of hits) yield* findingsOn(kind, some, all);
  if (unknown instanceof Error && [...hits.values()].some((some) => some.length > 0))
    throw new CannotCheck(`some rules may bear on Services, which are unknown: ${unknown.message}`);
  patient.requireWholeRuleset(ruleset);
}
