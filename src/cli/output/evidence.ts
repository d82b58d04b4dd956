// Puts a backend's handshakes into words and columns. The plugin uses this too, so nothing here may load the addon.
import type { Evidence, RecentHandshakes } from '../../model/evidence.js';
import { formatAge, redUnlessZero } from './format.js';
import type { Cell } from './output.js';

export const EVIDENCE_HEADING = ['ANSWERED', 'REFUSED', 'UNANSWERED', 'ICMP-ERRORS', 'HANDSHAKE', 'RECENTLY'];

export const handshakesIn = ({ answered, refused, unanswered }: RecentHandshakes): number =>
  answered + refused + unanswered;

export function formatHandshake(recent: RecentHandshakes | undefined): string | undefined {
  const time = recent?.handshakeMs;
  return time === undefined ? undefined : `${time.toFixed(time < 10 ? 2 : 0)}ms`;
}

/** "refused 20 of its last 20 connections, the latest 3s ago" */
export function describeRecent(recent: RecentHandshakes): string {
  const { answered, refused, unanswered, ageSeconds } = recent;
  const failures = [refused > 0 && `refused ${refused}`, unanswered > 0 && `did not answer ${unanswered}`];
  const what = failures.filter(Boolean).join(' and ') || `answered ${answered}`;
  const count = handshakesIn(recent);
  const age = `${formatAge(ageSeconds)} ago`;
  return count === 1
    ? `${what.replace(/ 1$/, '')} its last connection, ${age}`
    : `${what} of its last ${count} connections, the latest ${age}`;
}

/** Undefined unless all the failures had one client. */
export function describeOnlyClient({ onlyClient }: RecentHandshakes): string | undefined {
  return onlyClient === 'outside' ? 'clients beyond this node' : onlyClient;
}

export function evidenceCells(evidence: Evidence | undefined): Cell[] {
  if (!evidence) return EVIDENCE_HEADING.map(() => '-');
  const { answered, refused, unanswered, icmpErrors, recent, failing } = evidence;
  const whom = recent?.answersOthers ? `; it fails only ${describeOnlyClient(recent)}` : '';
  const text = recent ? describeRecent(recent) + whom : '-';
  return [
    answered,
    redUnlessZero(refused),
    redUnlessZero(unanswered),
    icmpErrors,
    formatHandshake(recent) ?? '-',
    failing ? { text, style: 'red' } : text,
  ];
}
