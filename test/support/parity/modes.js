// How each mode of veer is started.
import { veerWithoutConntrack } from '../../lab/without-conntrack.js';
import { chain } from './rules.js';

/** These rules drop no packet of the lab's, but they test for DNAT, so veer must send every flow through conntrack. */
const NEEDING_CONNTRACK = ['forward', 'input']
  .map((hook) => chain(hook, ['ct status dnat accept', 'meta mark 0x7777 drop']))
  .join('\n');

/**
 * The modes that veer is tested in. `bypass` says which flows skip the entry node's netfilter and traffic shaping:
 * 'transit' for those from outside to another node, or 'all'. `command` gives another installation, and
 * `rules` are nftables chains for each node. An `uncached` mode sends no flow round the stack under a cached verdict.
 */
export const MODES = {
  tc: { flags: [], cgroupRoot: false },
  sockets: { flags: [] },
  'xdp-native': { flags: ['--xdp=native'], bypass: 'transit' },
  'xdp-generic': { flags: ['--xdp=generic'], cgroupRoot: false, bypass: 'transit' },
  'fast-forward': { flags: ['--fast-forward'], bypass: 'all', uncached: true },
  conntrack: { flags: [], cgroupRoot: false, rules: NEEDING_CONNTRACK, uncached: true },
  'no-conntrack': { flags: [], command: veerWithoutConntrack, uncached: true },
};

export const cachesVerdicts = ({ proxy, mode }) => proxy === 'veer' && !MODES[mode].uncached;

/** The lab's options for a proxy. kube-proxy has no modes. */
export function proxyOptions({ proxy, mode }, { flags = [], ...others } = {}) {
  if (proxy !== 'veer') return { flags, ...others };
  if (!MODES[mode]) throw new Error(`no mode "${mode}"; use one of ${Object.keys(MODES).join(', ')}`);
  const { flags: own, cgroupRoot, command } = MODES[mode];
  return { flags: [...own, ...flags], cgroupRoot, command: command?.(), ...others };
}
