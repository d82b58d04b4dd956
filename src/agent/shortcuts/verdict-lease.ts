// Vouches for cached verdicts; bpf/shortcut/verdict.h has the programs' side.
//
// A new rule may tell apart the connections that share a verdict, and only the agent can know that. So verdicts
// are used only under a lease that ends soon after its last look at the rules. Looking so often has its cost, and
// is done only while the programs ask for it.

import { setTimeout as sleep } from 'node:timers/promises';
import { readEvent } from '../../dataplane/counters.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { Event, verdictLease, VerdictLimit } from '../../layout/layout.generated.js';
import { FIRST_SLOT } from '../../dataplane/pins.js';
import { addon } from '../../native/addon.js';

const LEASE_NS = BigInt(VerdictLimit.MILLISECONDS) * 1_000_000n;
const RENEWAL_MS = 30;
/** So many renewals with no untracked flow, and the next one has to ask again. */
const IDLE_RENEWALS = 30;

export interface VerdictLeaseOptions {
  readonly dataplane: Dataplane;
  /** Whether the rules are as they were read, and untracked flows get their entries in time. */
  readonly isSafe: () => boolean;
  readonly smallestRouteMtu: () => number;
  readonly onFailure: (error: unknown) => void;
}

export function leaseVerdicts({ dataplane, isSafe, smallestRouteMtu, onFailure }: VerdictLeaseOptions): void {
  let isRenewing = false;

  async function renewWhileUsed(): Promise<void> {
    let opened: bigint | undefined;
    for (let idle = 0; idle < IDLE_RENEWALS; idle++) {
      const lookedAt = addon().monotonicNs();
      const expires = isSafe() ? lookedAt + LEASE_NS : 0n;
      dataplane
        .map('verdict_lease')
        .update(FIRST_SLOT, verdictLease.encode({ expires, routeMtu: smallestRouteMtu() }));
      const total = readEvent(dataplane, Event.UNTRACKED_FLOW_OPENED);
      if (total !== opened) [opened, idle] = [total, 0];
      await sleep(RENEWAL_MS);
    }
    isRenewing = false;
  }

  addon().consumeRingBuffer(dataplane.map('lease_requests'), () => {
    if (isRenewing) return;
    isRenewing = true;
    renewWhileUsed().catch(onFailure);
  });
}
