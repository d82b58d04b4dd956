// Decides when one peer gets hellos, and what its answers mean. Times are milliseconds of CLOCK_MONOTONIC.

import type { PeerState } from '../../control/status.js';
import { PathMtu } from './path-mtu.js';

/** The lease outlasts a restart of this agent. */
const LEASE_SECONDS = 300;
const RENEW_AFTER_SECONDS = 60;
const SILENCE_MS = 3000;
/** Time alone would also count a stall of this agent against the peer. */
const SILENCE_ROUNDS = 4;
/** The peer's agent learns of a new Service at the same moment, so it may be about to listen. */
const FIRST_RETRY_MS = 10;
const RETRY_GROWTH = 1.5;
const DOUBT_MS = 250;
/** A node without backends is greeted too, so that its first backend's first flows can be tunnelled. */
const IDLE_PERIOD_MS = 60_000;
/** An answer to an older round than this is ignored. */
const ROUNDS_KEPT = 16;
const IDS = 0x1_0000;

export interface Round {
  readonly id: number;
  /** As in PathMtu. */
  readonly lengths: readonly number[];
}

export class Greeting {
  readonly mtu: PathMtu;
  #hasBackends = false;
  #id = Math.floor(Math.random() * IDS);
  #sentAt = -Infinity;
  /** The time of a round that comes before its turn. */
  #hurriedTo: number;
  #unanswered = 0;
  #unansweredSince = 0;
  #retryMs = 0;
  #isSilent = false;

  /** `usableUntil` is in seconds. It and `mtu` are what an earlier agent found, or 0. */
  constructor(
    public usableUntil: number,
    mtu: number,
    firstAt: number,
  ) {
    this.mtu = new PathMtu(mtu);
    this.#hurriedTo = firstAt;
  }

  get hasBackends(): boolean {
    return this.#hasBackends;
  }

  state(now: number): PeerState {
    if (this.#isUsable(now)) return 'usable';
    return this.#isSilent ? 'silent' : 'pending';
  }

  setHasBackends(hasBackends: boolean, now: number): void {
    if (hasBackends && !this.#hasBackends) {
      this.#hurriedTo = now;
      this.#retryMs = 0;
    }
    this.#hasBackends = hasBackends;
  }

  /** When the next round is due, if a peer with backends gets one every `periodMs`. */
  dueAt(now: number, periodMs: number): number {
    if (this.#sentAt === -Infinity) return this.#hurriedTo;
    let wait = this.#hasBackends ? periodMs : Math.max(periodMs, IDLE_PERIOD_MS);
    if (!this.#isUsable(now)) wait = Math.min(wait, this.#retryMs);
    else if (this.#unanswered > 0 || this.mtu.isInDoubt) wait = DOUBT_MS;
    return Math.min(this.#hurriedTo, this.#sentAt + wait);
  }

  nextRound(now: number, routeMtu: () => number): Round {
    if (this.#unanswered >= SILENCE_ROUNDS && now - this.#unansweredSince >= SILENCE_MS) {
      this.#isSilent = true;
      this.revoke();
    }
    if (this.#unanswered++ === 0) this.#unansweredSince = now;
    const firstRetryMs = this.#hasBackends ? FIRST_RETRY_MS : DOUBT_MS;
    this.#retryMs = Math.min(Math.max(this.#retryMs * RETRY_GROWTH, firstRetryMs), IDLE_PERIOD_MS);
    this.#sentAt = now;
    this.#hurriedTo = Infinity;
    this.#id = (this.#id + 1) % IDS;
    return { id: this.#id, lengths: this.#isUsable(now) ? this.mtu.nextRound(now, routeMtu) : [0] };
  }

  /** An echo comes from the peer's programs. It has not passed that node's firewall, so it cannot start a lease. */
  answered(now: number, id: number, length: number, isEcho: boolean): void {
    if ((this.#id - id + IDS) % IDS >= ROUNDS_KEPT) return;
    if (!this.#isUsable(now)) {
      if (isEcho) return;
      this.#hurriedTo = now;
    }
    this.#unanswered = this.#retryMs = 0;
    this.#isSilent = false;
    this.mtu.answered(length);
    const until = Math.floor(now / 1000) + LEASE_SECONDS;
    if (until - this.usableUntil >= RENEW_AFTER_SECONDS) this.usableUntil = until;
  }

  /** The peer sent a hello. `mtu` is what it has found, if it sends flows here, and otherwise 0. */
  greeted(now: number, mtu: number): void {
    // The peer checks the path every second, in both directions, and this node only once a minute.
    if (mtu > 0 && !this.#hasBackends) this.mtu.settle(mtu);
    if (!this.#isUsable(now)) this.#hurriedTo = Math.min(this.#hurriedTo, this.#sentAt + DOUBT_MS);
  }

  revoke(): void {
    this.usableUntil = 0;
    this.mtu.interrupt();
  }

  #isUsable(now: number): boolean {
    return this.usableUntil * 1000 > now;
  }
}
