// Says who dropped a probe's packet, from the kernel's record of the drop and the node's rules.
import { nameIn } from '../../dataplane/service-counters.js';
import { DropReason, type ProbeRecord } from '../../layout/layout.generated.js';
import { rulesThatDrop, type DroppedPacket } from '../../node/firewall/drop-rules.js';
import type { Hook, Ruleset } from '../../node/firewall/rules.js';
import { LOOPBACK_IFINDEX } from '../../node/netlink/links.js';
import { nameOf } from '../state/enums.js';
import type { Devices } from './devices.js';
import type { Drop } from './report.js';

const MAX_RULES = 3;

/** By ProbeRecord.conntrack. */
const CONNTRACK_STATES = [
  ['invalid'],
  ['established'],
  ['related'],
  ['new'],
  ['established', 'reply'],
  ['related', 'reply'],
  [],
  [],
  ['untracked'],
] as const;

/**
 * The netfilter hooks at which a packet can be in this state, the likeliest first. The kernel does not report the hook,
 * and its compiler leaves the hook's caller off the stack.
 */
function hooksOf({ ifindex, inIfindex, outIfindex, hasDevice }: ProbeRecord): Hook['name'][] {
  if (!outIfindex) return ['prerouting', 'ingress', 'forward'];
  if (inIfindex && outIfindex === LOOPBACK_IFINDEX) return ['input', 'prerouting'];
  // A packet is given its route's device just before postrouting.
  if (!hasDevice || ifindex !== outIfindex) return [inIfindex ? 'forward' : 'output'];
  return inIfindex === outIfindex ? ['forward', 'postrouting', 'egress'] : ['postrouting', 'egress'];
}

export function dropOf(record: ProbeRecord): Drop {
  const reason = nameIn(record.reason).replace(/^.*SKB_DROP_REASON_/, '');
  // The compiler may append to a function's name, and the kernel appends its module.
  const name = nameIn(record.function).replace(/[. ].*/, '');
  if (record.veerReason && !record.isForeign && reason.startsWith('TC_'))
    return { by: 'veer', reason: nameOf(DropReason, record.veerReason), function: name };
  const byNetfilter = reason === 'NETFILTER_DROP' || /^(nf_reinject|nf_queue|nfqnl_)/.test(name);
  return {
    by: record.isForeign ? 'pod' : 'kernel',
    reason,
    function: name,
    ...(byNetfilter && { hook: hooksOf(record)[0] }),
  };
}

function packetOf(record: ProbeRecord, hook: Hook['name'], { byIndex, addresses }: Devices): DroppedPacket {
  const withBridge = (ifindex: number) =>
    [ifindex, byIndex.get(ifindex)?.master ?? 0].flatMap((each) => byIndex.get(each) ?? []);
  const held: readonly string[] = CONNTRACK_STATES[record.conntrack] ?? [];
  const states = ['new', 'established', 'related', 'invalid', 'untracked', 'reply'];
  const hasLeftRouting = hook === 'forward' || hook === 'output' || hook === 'postrouting';
  return {
    ...record.outer,
    hook,
    mark: record.mark,
    devices: {
      in: hook === 'output' ? [] : withBridge(record.inIfindex),
      // A frame that a bridge switches has no route, and is on its way out of a port already.
      out: hasLeftRouting || hook === 'egress' ? withBridge(record.outIfindex || record.ifindex) : [],
    },
    states: Object.fromEntries(states.map((state) => [state, held.includes(state)])),
    isLocal: (address) => addresses.includes(address),
  };
}

/** Adds the rules that can have caused a drop in one of the node's own netfilter hooks. */
export function withRules(drop: Drop, record: ProbeRecord, ruleset: Ruleset, devices: Devices): Drop {
  for (const hook of hooksOf(record)) {
    const rules = rulesThatDrop(ruleset, packetOf(record, hook, devices));
    if (rules.length > 0) return { ...drop, hook, rules: rules.slice(0, MAX_RULES) };
  }
  return { ...drop, rules: [] };
}
