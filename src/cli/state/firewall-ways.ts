// Describes the agent's firewall analysis: the way that one flow takes, and the rules that affect any flow.
import type { Dataplane } from '../../dataplane/dataplane.js';
import { leaseHolds, readAnalysis, type StoredAnalysis } from '../../dataplane/firewall-map.js';
import {
  Requirement,
  DeviceFlag,
  AnalysisFlag,
  RegionDevice,
  Way,
  type Decision,
} from '../../layout/layout.generated.js';
import { nameOf } from './enums.js';

export interface FlowWay {
  /** Who translates the flow. Under `netfilter` and `closed`, the flow is not translated. */
  readonly by: Lowercase<keyof typeof Way> | 'socket';
  /** What rules out a faster way, if anything does. */
  readonly reason: string | undefined;
  /** The rule because of which veer drops the first packet of the node's own flow. */
  readonly firstDroppedFor?: string;
}

const NOT_CURRENT = 'rules that the agent has not read, as it is away or still reading';
const FOREIGN_PROGRAM = "another tool's tc program on the client's device, or its lack of a hook";

/** The requirements that can be the reason for each way, in order of precedence. */
const REASONS: Readonly<Record<Way, readonly Requirement[]>> = {
  [Way.TC]: [Requirement.NO_SOCKET],
  [Way.CONNTRACK]: [Requirement.CONNTRACK],
  [Way.NETFILTER]: [Requirement.DIVERTED, Requirement.UNTRANSLATED],
  [Way.CLOSED]: [Requirement.CLOSED, Requirement.NO_ENTRY, Requirement.CONNTRACK],
};

/** Mirrors suits_socket_hook in bpf/service/firewall.h. */
export const suitsSocketHook = ({ requirements, isUnsure }: Decision): boolean =>
  !(requirements & (1 << Requirement.NO_SOCKET)) && (requirements !== 0 || !isUnsure);

/** Whether a rule or another tool's program may look at how the flow is translated. */
export const isWatched = ({ by, reason }: FlowWay): boolean => by === 'conntrack' && reason !== NOT_CURRENT;

export function wayOf(decision: Decision, { regions }: StoredAnalysis): FlowWay {
  const way = decision.way as Way;
  const requirement = REASONS[way].find((each) => decision.requirements & (1 << each));
  const isForeign = decision.query.deviceFlags & DeviceFlag.FOREIGN_PROGRAMS;
  const otherwise = way === Way.CONNTRACK ? (isForeign ? FOREIGN_PROGRAM : NOT_CURRENT) : undefined;
  const ruleOf = (each: Requirement): string | undefined => regions[decision.regions[each]!]?.reason;
  const losesFirst = way === Way.CONNTRACK && decision.requirements & (1 << Requirement.CLOSED);
  return {
    by: nameOf(Way, way),
    reason: requirement === undefined ? otherwise : ruleOf(requirement),
    ...(losesFirst && { firstDroppedFor: ruleOf(Requirement.CLOSED) }),
  };
}

interface FirewallRule {
  readonly clients: 'node' | 'pods and outside';
  /** What becomes of the flows that the rule affects. */
  readonly way: string;
  readonly rule: string;
}

export interface FirewallStatus {
  /** The agent's lease on the analysis has not expired. */
  readonly current: boolean;
  /** Conntrack and NAT are on, and the programs can use them. */
  readonly conntrack: boolean;
  readonly rules: readonly FirewallRule[];
}

const WAYS: Partial<Record<Requirement, string>> = {
  [Requirement.DIVERTED]: 'netfilter',
  [Requirement.UNTRANSLATED]: 'netfilter',
  [Requirement.CONNTRACK]: 'conntrack',
  [Requirement.CLOSED]: 'first packet dropped',
  [Requirement.NO_SOCKET]: 'no socket hook',
  [Requirement.EVERY_PACKET]: 'no shortcut',
  [Requirement.EVERY_CONNECTION]: 'no cached verdict',
};

export function readFirewallStatus(dataplane: Dataplane): FirewallStatus {
  const { flags, regions } = readAnalysis(dataplane);
  const conntrack = (flags & (AnalysisFlag.TRANSLATES_V4 | AnalysisFlag.TRANSLATES_V6)) !== 0;
  const rules = new Map<string, FirewallRule>();
  const perPacket = regions
    .filter(({ requirement }) => requirement === Requirement.EVERY_PACKET)
    .map(({ reason }) => reason);
  for (const { requirement, device, reason: rule } of regions) {
    if (requirement === Requirement.EVERY_CONNECTION && perPacket.includes(rule)) continue;
    const way =
      requirement === Requirement.CONNTRACK && !conntrack ? 'closed' : WAYS[requirement as Requirement];
    const clients = device.first === RegionDevice.NODE ? 'node' : 'pods and outside';
    if (way) rules.set(`${clients} ${way} ${rule}`, { clients, way, rule });
  }
  return { current: leaseHolds(dataplane), conntrack, rules: [...rules.values()] };
}
