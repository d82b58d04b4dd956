// Says how a request to a frontend that asks for veer's tunnel really went. `explain` only predicts that: it cannot know
// that the backend's node will decline, and a node may fall silent or return meanwhile.
import type { Forwarding } from '../../model/forwarding.js';
import type { EligibleBackend } from '../explain/explain.js';
import type { Journey } from './journey.js';
import type { Cause, Forwarded, Observation, Trial } from './report.js';

/** The causes that lie at the backend, or after it. */
const REACHED: readonly Cause[] = [
  'none',
  'not_listening',
  'backend_silent',
  'reply_lost',
  'large_packets',
  'dns_error',
];

export const isInTunnel = ({ tunnel }: Observation): boolean => tunnel?.kind === 'veer';

export const isTunnelled = ({ forwarding }: Pick<Trial, 'forwarding'>): boolean =>
  forwarding?.by === 'tunnel' || forwarding?.by === 'direct';

/** A declined request starts again, masqueraded, so its first trip explains no failure. */
export const sinceDeclined = (journey: Journey): Journey =>
  journey.slice(journey.findLastIndex(({ isDeclined }) => isDeclined) + 1);

/** `asked` is the frontend's forwarding. For a request that never left the node, the prediction stands. */
export function forwardingOf(
  asked: Forwarding | undefined,
  { tunnel, fallback, local }: Partial<Pick<EligibleBackend, 'tunnel' | 'fallback' | 'local'>>,
  journey: Journey,
): Forwarded | undefined {
  if (!asked || asked === 'masquerade') return undefined;
  if (journey.some(({ isDeclined }) => isDeclined)) return { by: 'masquerade', fallback: 'declined' };
  const requests = journey.filter(({ packet }) => packet === 'request');
  const wrapped = requests.find(isInTunnel);
  if (wrapped) return { by: asked, peer: wrapped.tunnel!.destination };
  if (local && !fallback) return { by: 'local' };
  if (tunnel && !requests.some(({ event }) => event === 'sent')) return { by: asked, peer: tunnel.peer };
  return { by: 'masquerade', fallback: fallback ?? 'silent_node' };
}

/** The request's source where it was last seen, if it got to the backend. */
export function sourceSeen(cause: Cause, near: Journey, far: Journey = []): string | undefined {
  const last = [...near, ...sinceDeclined(far)].findLast(({ packet }) => packet === 'request');
  return REACHED.includes(cause) ? last?.source.address : undefined;
}
