// Builds the iptables and nft commands that accept a Service's flows ahead of a rule that harms them.
import { PROTOCOL_NUMBERS } from '../../compile/compile.js';
import { RegionDevice } from '../../layout/layout.generated.js';
import type { FrontendKind } from '../../model/plan.js';
import { familyIn, type Box } from '../../node/firewall/boxes.js';
import { commandFor } from '../../node/firewall/kube-proxy.js';
import { includes, type Ranges } from '../../node/firewall/ranges.js';
import type { Hit } from '../../node/firewall/walk.js';
import { readAddress } from '../../support/address.js';
import { keyOf } from '../state/enums.js';

export type End = 'frontend' | 'backend';

/** The flows of one frontend that a rule affects. */
export interface Affected {
  readonly service: string;
  readonly kind: FrontendKind;
  readonly hit: Hit;
  readonly box: Box;
}

const MOST_COMMANDS = 12;
const MOST_ADDRESSES = 16;

const addressOf = (number: bigint): string =>
  readAddress(Buffer.from(number.toString(16).padStart(32, '0'), 'hex'), 0);

/**
 * Lists every value in the ranges. They are small, because they hold only one Service's addresses or ports.
 */
const valuesOf = (ranges: Ranges): bigint[] =>
  ranges.flatMap(([first, last]) =>
    Array.from({ length: Number(last - first) + 1 }, (_, i) => first + BigInt(i)),
  );

/**
 * Whether the rule sees the node's own request arrive at a backend on the node, or that backend's reply
 * leave.
 */
function isAtOwnBackend({ hit: { hook, isReply }, box }: Affected): boolean {
  const isInbound = hook === 'ingress' || hook === 'prerouting' || hook === 'input';
  return includes(box.device, BigInt(RegionDevice.NODE)) && isInbound !== Boolean(isReply);
}

function commandOf(flow: Affected, port: bigint, addresses: readonly string[]): string {
  const { hit, box } = flow;
  const protocol = keyOf(PROTOCOL_NUMBERS, Number(box.protocol[0]![0]))!.toLowerCase();
  const [side, ip] = [hit.isReply ? 's' : 'd', familyIn(box) === 'IPv4' ? 'ip' : 'ip6'];
  const device = isAtOwnBackend(flow) && (hit.isReply ? 'o' : 'i');
  const hasAddresses = addresses.length > 0;
  const words = (...all: (string | false)[]): string => all.filter(Boolean).join(' ');
  return commandFor(hit, familyIn(box), {
    iptables: words(
      device && `-${device} lo`,
      hasAddresses && `-${side} ${addresses.join()}`,
      `-p ${protocol} --${side}port ${port} -j ACCEPT`,
    ),
    nft: words(
      device && `${device}if lo`,
      hasAddresses && `${ip} ${side}addr { ${addresses.join(', ')} }`,
      `${protocol} ${side}port ${port} accept`,
    ),
  });
}

/** Returns the commands, each in quotes. Flows to the same port share a command. */
export function exemptions(flows: readonly Affected[], ends: readonly End[]): string {
  const groups = new Map<string, { flow: Affected; port: bigint; addresses: Set<bigint> }>();
  for (const flow of flows) {
    for (const end of isAtOwnBackend(flow) ? (['backend'] as const) : ends) {
      const addresses = end === 'frontend' && flow.kind === 'nodePort' ? [] : valuesOf(flow.box[end]);
      for (const port of valuesOf(flow.box[`${end}Port`])) {
        const key = `${commandOf(flow, port, [])} ${addresses.length > 0 && familyIn(flow.box)}`;
        if (!groups.has(key)) groups.set(key, { flow, port, addresses: new Set() });
        for (const address of addresses) groups.get(key)!.addresses.add(address);
      }
    }
  }
  const shown = [...groups.values()].slice(0, MOST_COMMANDS);
  const isWhole =
    shown.length === groups.size && shown.every(({ addresses }) => addresses.size <= MOST_ADDRESSES);
  const commands = shown.map(
    ({ flow, port, addresses }) =>
      `"${commandOf(flow, port, [...addresses].slice(0, MOST_ADDRESSES).map(addressOf))}"`,
  );
  return `${commands.join(', ')}${isWhole ? '' : ' and the like'}`;
}
