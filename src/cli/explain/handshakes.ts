// Describes how the eligible backends have answered this node lately.
import { counted } from '../../support/words.js';
import { describeOnlyClient, describeRecent, formatHandshake, handshakesIn } from '../output/evidence.js';
import { formatEnd } from '../output/format.js';
import type { EligibleBackend, Explanation } from './explain.js';

const MAX_SENTENCES = 5;

export const HANDSHAKE_COLUMNS: Readonly<Record<string, (backend: EligibleBackend) => string | undefined>> = {
  ANSWERED: ({ evidence }) =>
    evidence?.recent && `${evidence.recent.answered} of ${handshakesIn(evidence.recent)}`,
  HANDSHAKE: ({ evidence }) => formatHandshake(evidence?.recent),
};

function describeFailures(backend: EligibleBackend): string[] {
  const { recent, icmpErrors = 0 } = backend.evidence ?? {};
  if (!recent || recent.refused + recent.unanswered === 0) return [];
  const whom = recent.answersOthers ? ` It fails only ${describeOnlyClient(recent)}.` : '';
  const errors = icmpErrors > 0 ? ` It has drawn ${counted(icmpErrors, 'ICMP error')} in all.` : '';
  return [`${formatEnd(backend)} ${describeRecent(recent)}.${whom}${errors}`];
}

export function handshakes({ backends }: Explanation): string[] {
  const sentences = backends.flatMap(describeFailures);
  const more = sentences.length - MAX_SENTENCES;
  return [
    ...sentences.slice(0, MAX_SENTENCES),
    ...(more > 0 ? [`${counted(more, 'more backend has', 'more backends have')} had failures.`] : []),
    ...(sentences.length > 0 ? ['"veer probe", with the same arguments, looks for the cause.'] : []),
  ];
}

/** What the first line adds when the flow may get a backend that is failing. */
export function failingCaveat({ backends, backendCount, chosenBy }: Explanation): string {
  const candidates = chosenBy ? backends.slice(0, 1) : backends;
  const failing = candidates.filter(({ evidence }) => evidence?.failing).length;
  if (failing === 0) return '';
  return chosenBy || backendCount === 1
    ? ' That backend is failing.'
    : ` ${counted(failing, 'of them is', 'of them are')} failing.`;
}
