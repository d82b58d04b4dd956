// Moves open TCP connections into conntrack when the programs request it; bpf/via_conntrack/handover.h says why. The
// programs repeat an unanswered request at the connection's next packet.

import type { Dataplane } from '../dataplane/dataplane.js';
import { flowName, handover } from '../layout/layout.generated.js';
import { addon } from '../native/addon.js';
import { handOver } from '../node/conntrack/handover.js';
import { Channel } from '../node/netlink/channel.js';
import { NETLINK_NETFILTER } from '../node/netlink/message.js';
import { codeOf, messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';

/** Bounds the agent's memory when a new rule affects every connection of a busy node. */
const MAX_WAITING = 4096;

export function answerHandovers(dataplane: Dataplane, log: Logger): void {
  const waiting = new Map<string, Buffer>();
  let channel: Channel | undefined;
  let warned = false;

  // Handle one request at a time, to keep the moment in which a connection has no conntrack entry short.
  async function work(): Promise<void> {
    for (const [id, record] of waiting) {
      try {
        await handOver((channel ??= new Channel(NETLINK_NETFILTER)), handover.read(record, 0));
        dataplane.program('finish_handover').testRun({ data: record });
      } catch (error) {
        if (codeOf(error) === 'EBADF') channel = undefined;
        // EEXIST means that a reply packet created its own conntrack entry in between.
        const level = warned || codeOf(error) === 'EEXIST' ? 'debug' : 'warn';
        warned ||= level === 'warn';
        log[level](
          { reason: messageOf(error) },
          'a connection could not be moved into conntrack, and stalls',
        );
      }
      waiting.delete(id);
    }
  }

  addon().consumeRingBuffer(dataplane.map('handovers'), (record) => {
    const id = record.toString('latin1', 0, flowName.size);
    if (waiting.has(id) || waiting.size >= MAX_WAITING) return;
    if (waiting.set(id, record).size === 1) void work();
  });
}
