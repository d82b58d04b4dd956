// The agent's reading of the firewall, in words.
import type { Dataplane } from '../../dataplane/dataplane.js';
import { leaseHolds, readReading, type StoredReading } from '../../dataplane/firewall-map.js';
import {
  Demand,
  DeviceFlag,
  ReadingFlag,
  RegionDevice,
  Way,
  type Decision,
} from '../../layout/layout.generated.js';
import { nameOf } from './enums.js';

export interface FlowWay {
  /** Who translates the flow. Under `netfilter` and `closed`, nobody does. */
  readonly by: Lowercase<keyof typeof Way> | 'socket';
  /** What rules out a faster way, if anything does. */
  readonly reason: string | undefined;
  /** The rule that costs the node's own flow its first packet. */
  readonly firstDroppedFor?: string;
}

const NOT_CURRENT = 'rules that the agent has not read, as it is away or still reading';
const FOREIGN_PROGRAM = "another tool's tc program on the client's device, or its lack of a hook";

/** The demands that can be the reason for each way, the weightiest first. */
const REASONS: Readonly<Record<Way, readonly Demand[]>> = {
  [Way.TC]: [Demand.NO_SOCKET],
  [Way.CONNTRACK]: [Demand.CONNTRACK],
  [Way.NETFILTER]: [Demand.DIVERTED, Demand.UNTRANSLATED],
  [Way.CLOSED]: [Demand.CLOSED, Demand.NO_ENTRY, Demand.CONNTRACK],
};

/** As suits_socket_hook in bpf/service/firewall.h. */
export const suitsSocketHook = ({ demands, isUnsure }: Decision): boolean =>
  !(demands & (1 << Demand.NO_SOCKET)) && (demands !== 0 || !isUnsure);

/** Whether a rule or another tool's program may look at how the flow is translated. */
export const isWatched = ({ by, reason }: FlowWay): boolean => by === 'conntrack' && reason !== NOT_CURRENT;

export function wayOf(decision: Decision, { regions }: StoredReading): FlowWay {
  const way = decision.way as Way;
  const demand = REASONS[way].find((each) => decision.demands & (1 << each));
  const isForeign = decision.question.deviceFlags & DeviceFlag.FOREIGN_PROGRAMS;
  const otherwise = way === Way.CONNTRACK ? (isForeign ? FOREIGN_PROGRAM : NOT_CURRENT) : undefined;
  const ruleOf = (each: Demand): string | undefined => regions[decision.regions[each]!]?.reason;
  const losesFirst = way === Way.CONNTRACK && decision.demands & (1 << Demand.CLOSED);
  return {
    by: nameOf(Way, way),
    reason: demand === undefined ? otherwise : ruleOf(demand),
    ...(losesFirst && { firstDroppedFor: ruleOf(Demand.CLOSED) }),
  };
}

export interface FirewallRule {
  readonly clients: 'node' | 'pods and outside';
  /** What becomes of the flows that the rule bears on. */
  readonly way: string;
  readonly rule: string;
}

export interface FirewallStatus {
  /** The agent vouches for this reading. */
  readonly current: boolean;
  /** Conntrack and NAT are on, and the programs can use them. */
  readonly conntrack: boolean;
  readonly rules: readonly FirewallRule[];
}

const WAYS: Partial<Record<Demand, string>> = {
  [Demand.DIVERTED]: 'netfilter',
  [Demand.UNTRANSLATED]: 'netfilter',
  [Demand.CONNTRACK]: 'conntrack',
  [Demand.CLOSED]: 'first packet dropped',
  [Demand.NO_SOCKET]: 'no socket hook',
  [Demand.EVERY_PACKET]: 'no shortcut',
  [Demand.EVERY_CONNECTION]: 'no cached verdict',
};

export function readFirewallStatus(dataplane: Dataplane): FirewallStatus {
  const { flags, regions } = readReading(dataplane);
  const conntrack = (flags & (ReadingFlag.TRANSLATES_V4 | ReadingFlag.TRANSLATES_V6)) !== 0;
  const rules = new Map<string, FirewallRule>();
  const perPacket = regions
    .filter(({ demand }) => demand === Demand.EVERY_PACKET)
    .map(({ reason }) => reason);
  for (const { demand, device, reason: rule } of regions) {
    if (demand === Demand.EVERY_CONNECTION && perPacket.includes(rule)) continue;
    const way = demand === Demand.CONNTRACK && !conntrack ? 'closed' : WAYS[demand as Demand];
    const clients = device.first === RegionDevice.NODE ? 'node' : 'pods and outside';
    if (way) rules.set(`${clients} ${way} ${rule}`, { clients, way, rule });
  }
  return { current: leaseHolds(dataplane), conntrack, rules: [...rules.values()] };
}
