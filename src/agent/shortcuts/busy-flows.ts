// Grants or denies shortcuts for the busy flows that the programs offer; see bpf/shortcut/busy.h. A flow that
// gets no answer, as when the agent is down, keeps going through the stack.

import { PROTOCOL_NUMBERS } from '../../compile/compile.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { flowName, shortcutOffer, type ShortcutOffer } from '../../layout/layout.generated.js';
import { addon } from '../../native/addon.js';
import { acceptGaps } from '../../node/conntrack/gaps.js';
import { Channel } from '../../node/netlink/channel.js';
import { NETLINK_NETFILTER } from '../../node/netlink/message.js';
import { codeOf, messageOf } from '../../support/errors.js';
import type { Logger } from '../../support/log.js';

export function grantShortcuts(dataplane: Dataplane, log: Logger): void {
  const answering = new Set<string>();
  let channel: Channel | undefined;
  let warned = false;

  async function prepareConntrack({ tracked }: ShortcutOffer): Promise<boolean> {
    if (tracked.protocol !== PROTOCOL_NUMBERS.TCP) return true;
    try {
      await acceptGaps((channel ??= new Channel(NETLINK_NETFILTER)), tracked);
      return true;
    } catch (error) {
      // The flow has no conntrack entry, or has one in another zone, where conntrack would treat the gaps as invalid.
      if (codeOf(error) === 'ENOENT') return false;
      if (codeOf(error) === 'EBADF') channel = undefined;
      if (!warned)
        log.warn({ reason: messageOf(error) }, 'conntrack cannot be updated, so no shortcut is granted');
      warned = true;
      return false;
    }
  }

  async function answer(offer: ShortcutOffer): Promise<void> {
    const granted = Number(await prepareConntrack(offer));
    dataplane.program('grant_shortcut').testRun({ data: shortcutOffer.encode({ ...offer, granted }) });
  }

  addon().consumeRingBuffer(dataplane.map('busy_flows'), (record) => {
    const id = record.toString('latin1', 0, flowName.size);
    if (answering.has(id)) return;
    answering.add(id);
    answer(shortcutOffer.read(record, 0))
      .catch((error: unknown) => log.debug({ reason: messageOf(error) }, 'a shortcut was not granted'))
      .finally(() => answering.delete(id));
  });
}
