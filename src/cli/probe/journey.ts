// Reads the observations of one attempt on one node: whether an answer reached the client, where the packets left,
// and which drop, if any, stopped them.
import type { Observation, Probe, Tunnel } from './report.js';

export type Journey = readonly Observation[];

/** A drop's reason for a packet that reached its machine and found nothing at its port. */
export const NO_SOCKET = 'NO_SOCKET';

const isRequest = ({ packet }: Observation): boolean => packet === 'request';

export const leaves = (sent: Observation | undefined): boolean => sent?.device?.kind === 'uplink';

/** A TCP socket or ICMP has taken the packet, and has no more use for it. */
const isSpent = ({ drop }: Observation): boolean =>
  drop !== undefined && drop.reason !== NO_SOCKET && /^(tcp_|icmp|ping_)/.test(drop.function);

/** The reply, reset or ICMP error that reached the client. `from` is the address that the client called. */
export function answerIn(journey: Journey, client: Probe['source'], from: string): Observation | undefined {
  const answers = journey.filter((each) => !isRequest(each));
  if (client.arrival === 'uplink') return answers.find(({ drop }) => drop?.reason === 'probe_reply');
  if (client.arrival === 'pod') {
    // The pod has no socket for the answer, so its kernel drops it.
    return answers.find(
      ({ event, device, drop, packet, source, destination }) =>
        ((event === 'sent' && device?.kind === 'pod') || drop?.by === 'pod') &&
        destination.address === client.address &&
        (packet === 'error' || source.address === from),
    );
  }
  const last = answers.findLast((each) => !isSpent(each));
  return last?.event === 'received' ? last : undefined;
}

export function lastSent(journey: Journey, packet: 'request' | 'answer'): Observation | undefined {
  const sent = journey.filter((each) => each.event === 'sent' && isRequest(each) === (packet === 'request'));
  return sent.at(-1);
}

/** The last drop that stopped the request or an answer. */
export function dropIn(journey: Journey, packet: 'request' | 'answer'): Observation | undefined {
  const isAnswered = journey.some((each) => each.packet === 'reply');
  const hasLeft = journey.some(
    (each) => isRequest(each) && each.event === 'sent' && each.device?.kind !== 'loopback',
  );
  return journey.findLast((each, index) => {
    const { drop, device } = each;
    if (!drop || isRequest(each) !== (packet === 'request')) return false;
    // A bridge floods copies to other pods.
    if (drop.by === 'pod' && drop.reason === 'OTHERHOST') return false;
    if (packet === 'answer') return !isSpent(each) && drop.reason !== 'probe_reply';
    // The hooks show conntrack a copy of the node's SYN on lo, and may drop a SYN whose repeat they then send.
    const isCopy = device?.kind === 'loopback' && hasLeft && !each.tunnel;
    const isRepeated = drop.by === 'veer' && lastSent(journey.slice(index), 'request') !== undefined;
    return !isAnswered && !isCopy && !isRepeated;
  });
}

/** The tunnel by which the request left, from what its device and its outer header show. */
export function tunnelOf(journey: Journey): Tunnel | undefined {
  const parts = journey.flatMap(
    (each) => (isRequest(each) && each.event !== 'received' && each.tunnel) || [],
  );
  const outer = parts.findLast(({ device }) => !device);
  const inner = parts.find(({ device }) => device);
  return outer ? { ...outer, device: inner?.device } : inner;
}

/** From the first sight of the request to the answer. */
export function millisecondsTo(answer: Observation, journey: Journey): number {
  return Math.round((answer.milliseconds - journey[0]!.milliseconds) * 1000) / 1000;
}
