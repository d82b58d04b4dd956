// Judges a backend by how its recent handshakes with this node ended (see bpf/service/evidence.h).

import { EvidenceSize, Handshake, StatusField, type Evidence as Entry } from '../layout/layout.generated.js';

/** A backend is failing while FAILURES of its last JUDGED handshakes failed, so three answers clear it. */
const JUDGED = 5;
const FAILURES = 3;

export const RESULTS = ['answered', 'refused', 'unanswered'] as const;
type Tally = Readonly<Record<(typeof RESULTS)[number], number>>;

/** A backend's last 20 handshakes at most. */
export interface RecentHandshakes extends Tally {
  /** Since the latest of them. */
  readonly ageSeconds: number;
  /** A moving average of the answered ones. */
  readonly handshakeMs: number | undefined;
  /** Since the backend last answered, or refused the latest handshake. */
  readonly respondedSecondsAgo: number | undefined;
  /** Since the first failed handshake after the last answer began. Undefined if the latest was answered. */
  readonly failedForSeconds: number | undefined;
  /** Set if all the failures had one client: its address, or 'outside' for the clients beyond the uplinks. */
  readonly onlyClient: string | undefined;
  /** The backend has answered another client since it began to fail `onlyClient`. */
  readonly answersOthers: boolean;
}

/** The totals count from when this node began to call the backend. */
export interface Evidence extends Tally {
  readonly icmpErrors: number;
  /** The sum over the answered handshakes. */
  readonly handshakeSeconds: number;
  /** Undefined after five minutes without a handshake. */
  readonly recent: RecentHandshakes | undefined;
  /** How most of the latest handshakes failed. Undefined unless the backend is failing. */
  readonly failing: 'refused' | 'unanswered' | undefined;
}

/** How long an answer shows that a backend works for the clients that it has answered. */
const SERVING_SECONDS = 60;

/** The latest comes first. */
function resultsIn(recent: bigint): number[] {
  const base = 2 ** EvidenceSize.RESULT_BITS;
  const results = [];
  for (let rest = Number(recent); rest > 0; rest = Math.floor(rest / base)) results.push(rest % base);
  return results;
}

function tally(results: readonly number[]): Tally {
  const count = (wanted: number) => results.filter((result) => result === wanted).length;
  return {
    answered: count(Handshake.ANSWERED),
    refused: count(Handshake.REFUSED),
    unanswered: count(Handshake.UNANSWERED),
  };
}

function recentOf(entry: Entry, results: readonly number[], now: number): RecentHandshakes | undefined {
  const since = (second: number) => Math.max(0, now - second);
  const ageSeconds = since(Math.max(entry.answeredSecond, entry.failedSecond));
  if (results.length === 0 || ageSeconds > EvidenceSize.RECENT_SECONDS) return undefined;
  const counts = tally(results);
  const failures = counts.refused + counts.unanswered;
  const hasOneClient = failures > 0 && entry.sourceFailures >= failures;
  const responded = results[0] === Handshake.REFUSED ? entry.failedSecond : entry.answeredSecond;
  return {
    ...counts,
    ageSeconds,
    handshakeMs: counts.answered > 0 ? entry.smoothedMicroseconds / 1000 : undefined,
    respondedSecondsAgo: responded ? since(responded) : undefined,
    failedForSeconds: results[0] === Handshake.ANSWERED ? undefined : since(entry.failingSince),
    onlyClient: hasOneClient
      ? entry.source === StatusField.SOURCE_OUTSIDE
        ? 'outside'
        : entry.client
      : undefined,
    answersOthers:
      hasOneClient && entry.answersOthers !== 0 && since(entry.answeredSecond) <= EvidenceSize.RECENT_SECONDS,
  };
}

/**
 * A backend that takes no new flows is on its way out, and is never failing. Nor is one that answers its
 * clients, and fails only one of them or those that it never answered, as a NetworkPolicy makes it.
 */
export function judge(entry: Entry, takesFlows: boolean, now: number): Evidence {
  const results = resultsIn(entry.recent);
  const recent = recentOf(entry, results, now);
  const { refused, unanswered } = tally(results.slice(0, JUDGED));
  const servesItsClients =
    entry.answeredSources !== 0n && !entry.failsAnswered && now - entry.answeredSecond <= SERVING_SECONDS;
  const isFailing =
    takesFlows && recent && !recent.answersOthers && !servesItsClients && refused + unanswered >= FAILURES;
  return {
    answered: Number(entry.answered),
    refused: Number(entry.refused),
    unanswered: Number(entry.unanswered),
    icmpErrors: Number(entry.icmpErrors),
    handshakeSeconds: Number(entry.handshakeMicroseconds) / 1e6,
    recent,
    failing: isFailing ? (refused >= unanswered ? 'refused' : 'unanswered') : undefined,
  };
}
