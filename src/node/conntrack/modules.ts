// Has the kernel load conntrack and NAT where they are modules. The kernel does so when a process with
// CAP_NET_ADMIN makes a request that needs them,
// so veer needs neither CAP_SYS_MODULE nor the host's module files.
import { messageOf } from '../../support/errors.js';
import type { Logger } from '../../support/log.js';
import { dryRunNatChain } from '../firewall/own-table.js';
import { withChannel } from '../netlink/channel.js';
import { NETLINK_NETFILTER } from '../netlink/message.js';

const CONNTRACK_GET_CPU_STATISTICS = (1 << 8) | 4;
const NFGENMSG_BYTES = 4;

/**
 * Loads nf_conntrack, nf_conntrack_netlink and nf_nat, and turns none of them on. A failure is only logged
 * here; the code that needs a module reports its absence.
 */
export async function loadConntrackModules(log: Logger): Promise<void> {
  const askConntrack = () =>
    withChannel(NETLINK_NETFILTER, (channel) =>
      channel.dump(CONNTRACK_GET_CPU_STATISTICS, Buffer.alloc(NFGENMSG_BYTES)),
    );
  for (const outcome of await Promise.allSettled([askConntrack(), dryRunNatChain()])) {
    if (outcome.status === 'rejected')
      log.debug({ reason: messageOf(outcome.reason) }, 'cannot have a netfilter module loaded');
  }
}
