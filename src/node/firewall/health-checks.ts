// Finds the input rules that drop a load balancer's probes of health-check node ports. In iptables mode,
// kube-proxy adds rules that accept those probes; veer does not.
import { FAMILIES, familyOf, type Family } from '../../support/address.js';
import { hookConfigOf } from '../devices/hook-config.js';
import type { NetworkView } from '../devices/view.js';
import { overlap, type Box } from './boxes.js';
import { kindOf } from './hits.js';
import { forwardedHookPoints, type HookPoint } from './traversal.js';
import { hasMostPorts, isDefault, isOpenedByKubeProxy } from './kube-proxy.js';
import { nodeContextOf, type NodeContext } from './node-context.js';
import { includes, only, rangesOfAddresses, sizeOf, union } from './ranges.js';
import { Trait, type Chain, type Ruleset } from './rules.js';
import { Walker, type Hit } from './walk.js';

export interface HealthCheckPort {
  /** namespace/name */
  readonly service: string;
  readonly port: number;
  readonly clusterIPs: readonly string[];
}

export interface InputDrop {
  /** The base chain. The rule that drops may be in a chain that this one jumps to. */
  readonly chain: Chain;
  readonly hit: Hit;
  readonly family: Family;
  /** The drop is sure, and no rule accepts any source. */
  readonly isCertain: boolean;
  readonly closed: HealthCheckPort[];
}

/** Probes go to the Node's own addresses. They arrive by the uplinks that have those addresses, or else by any. */
function checksFromOutside(view: NetworkView, nodeContext: NodeContext): Partial<Box> {
  const { devices, nodeAddresses } = view;
  const uplinks = [...devices.links.values()]
    .map((link) => hookConfigOf(link, view))
    .flatMap(({ kind, routed }) => (kind === 'uplink' ? routed.ifindex : []));
  const addressed = uplinks.filter((ifindex) =>
    devices.addressesOf(ifindex).some(({ address }) => nodeAddresses.includes(address)),
  );
  return {
    protocol: only(6),
    device: union((addressed.length > 0 ? addressed : uplinks).flatMap(only)),
    backend: nodeAddresses.length > 0 ? rangesOfAddresses(nodeAddresses) : nodeContext.addresses,
  };
}

/**
 * Whether the hit drops most clients. An unsure drop counts only if it is the base chain's default, since
 * other unsure drops are taken to be a CNI's policies.
 */
function closesToMost(hit: Hit, { chain, hook, flows }: HookPoint): boolean {
  const drops = hit.rule ? kindOf(hit) === 'drop' : hook.policy === 'drop';
  const counts = hit.sure || (hit.chain === chain && isDefault(hit));
  return drops && counts && sizeOf(hit.box.client) * 2n > sizeOf(flows.client);
}

/**
 * A port counts as open if a rule accepts it by number from any source at all, since only the operator knows
 * where the probes come from.
 */
export async function healthCheckDrops(
  ruleset: Ruleset,
  view: NetworkView,
  checks: readonly HealthCheckPort[],
): Promise<InputDrop[]> {
  const nodeContext = nodeContextOf(view);
  const walker = new Walker(ruleset, { ...nodeContext, ipset: () => undefined }, () => undefined);
  const fromOutside = checksFromOutside(view, nodeContext);
  const found: InputDrop[] = [];
  for (const family of FAMILIES) {
    const ofFamily = checks.filter(({ clusterIPs }) => clusterIPs.some((each) => familyOf(each) === family));
    if (ofFamily.length === 0) continue;
    for (const point of forwardedHookPoints({ family, chains: ruleset.baseChains, nodeContext })) {
      const { chain, hook, flows, view: viewOf } = point;
      if (hook.name !== 'input' || !isOpenedByKubeProxy(chain)) continue;
      // Under tc, a flow to the node looks like one that nothing has translated.
      const hits = await walker.search(chain, overlap(flows, fromOutside), {
        view: viewOf('tc', 'new'),
        traits: Trait.STOPS | Trait.ENDS,
      });
      for (const check of ofFamily) {
        const met = hits.filter(({ box }) => includes(box.backendPort, BigInt(check.port)));
        const accepts = met.filter((hit) => kindOf(hit) === 'accept');
        const hit = met.find((each) => closesToMost(each, point));
        if (!hit || accepts.some(({ box }) => !hasMostPorts(box))) continue;
        const isCertain = hit.sure && accepts.length === 0;
        const known = found.find((drop) => drop.hit === hit && drop.isCertain === isCertain);
        if (known) known.closed.push(check);
        else found.push({ chain, hit, family, isCertain, closed: [check] });
      }
    }
  }
  return found;
}
