// Renews the lease under which the programs use cached verdicts; bpf/shortcut/verdict.h has the programs' side.
//
// A new rule may distinguish between connections that share a verdict, and only the agent can detect that. So the
// lease expires soon after the agent last checked the rules. Such frequent checks cost CPU time, so they run only
// while the programs ask for the lease.

import { setTimeout as sleep } from 'node:timers/promises';
import { readEvent } from '../../dataplane/counters.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { Event, verdictLease, VerdictLimit } from '../../layout/layout.generated.js';
import { FIRST_SLOT } from '../../dataplane/pins.js';
import { addon } from '../../native/addon.js';

const LEASE_NS = BigInt(VerdictLimit.MILLISECONDS) * 1_000_000n;
const RENEWAL_MS = 30;
/** Stop after this many renewals with no new untracked flow. The programs must then ask for the lease again. */
const IDLE_RENEWALS = 30;

export interface VerdictLeaseOptions {
  readonly dataplane: Dataplane;
  /** Whether the rules still match the analysis, and untracked flows get their conntrack entries in time. */
  readonly isSafe: () => boolean;
  readonly smallestRouteMtu: () => number;
  readonly onFailure: (error: unknown) => void;
}

export function leaseVerdicts({ dataplane, isSafe, smallestRouteMtu, onFailure }: VerdictLeaseOptions): void {
  let isRenewing = false;

  async function renewWhileUsed(): Promise<void> {
    let opened: bigint | undefined;
    for (let idle = 0; idle < IDLE_RENEWALS; idle++) {
      const checkedAt = addon().monotonicNs();
      const expires = isSafe() ? checkedAt + LEASE_NS : 0n;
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
