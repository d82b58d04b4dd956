// The agent's health, and the answers of /healthz and /livez that follow from it.

import type { NodeRecord } from '../kube/records.js';
import { FAMILIES } from '../support/address.js';
import { jsonReply, type Reply } from './listener.js';

/** kube-proxy's limit with its default sync period. */
const STUCK_AFTER_MS = 60_000;
/** How Go prints a time that was never set. */
const NEVER = '0001-01-01T00:00:00Z';

function ineligibilityOf(node: Pick<NodeRecord, 'leaving'> | undefined): string | undefined {
  if (node === undefined) return "this machine's Node has not been found";
  return node.leaving ? 'the Node is being deleted or scaled down' : undefined;
}

export class ProxyHealth {
  readonly #now: () => number;
  readonly #notReadyReasons = new Map<string, string>();
  #waitingSince: number | undefined;
  #lastSynced: Date | undefined;
  #ineligibility = ineligibilityOf(undefined);

  /** `now` is a monotonic clock in milliseconds. */
  constructor(now: () => number = () => performance.now()) {
    this.#now = now;
  }

  /**
   * Records that a change is waiting. Ignored before the first batch, when the delay is the API server's and not
   * veer's.
   */
  queued(): void {
    if (this.#lastSynced) this.#waitingSince ??= this.#now();
  }

  /**
   * Records a finished batch. `waitedMs` is the age of the oldest change still waiting. The first call ends
   * start-up.
   */
  synced(waitedMs?: number): void {
    // Time spent on the start-up does not count as being stuck.
    this.#waitingSince = waitedMs === undefined ? undefined : this.#now() - (this.#lastSynced ? waitedMs : 0);
    this.#lastSynced = new Date();
  }

  /** Keeps /healthz at 503, with this reason, until the topic is set to undefined. */
  setNotReadyReason(topic: string, reason: string | undefined): void {
    if (reason === undefined) this.#notReadyReasons.delete(topic);
    else this.#notReadyReasons.set(topic, reason);
  }

  setNode(node: Pick<NodeRecord, 'leaving'> | undefined): void {
    this.#ineligibility = ineligibilityOf(node);
  }

  /** False when a change has waited so long that a restart might help. */
  get healthy(): boolean {
    return this.#waitingSince === undefined || this.#now() - this.#waitingSince < STUCK_AFTER_MS;
  }

  /** Why /healthz is not 200. Empty when it is. */
  reasons(): string[] {
    return [
      ...this.#notReadyReasons.values(),
      this.#lastSynced ? undefined : 'Services have not been programmed yet',
      this.#stuckReason(),
      this.#ineligibility,
    ].filter((reason) => reason !== undefined);
  }

  healthz(): Reply {
    return this.#reply(this.reasons().join('; '), this.#ineligibility === undefined);
  }

  livez(): Reply {
    return this.#reply(this.#stuckReason() ?? '', undefined);
  }

  #stuckReason(): string | undefined {
    return this.healthy ? undefined : `a change has waited for more than ${STUCK_AFTER_MS / 1000} s`;
  }

  #reply(reason: string, nodeEligible: boolean | undefined): Reply {
    const { healthy } = this;
    const currentTime = new Date().toISOString();
    const lastUpdated = this.#lastSynced?.toISOString();
    const perFamily = FAMILIES.map((family) => [family, { lastUpdated, healthy }] as const);
    return jsonReply(reason ? 503 : 200, {
      lastUpdated: reason ? (lastUpdated ?? NEVER) : currentTime,
      currentTime,
      nodeEligible,
      healthy,
      status: lastUpdated && Object.fromEntries(perFamily),
      reason: reason || undefined,
    });
  }
}
