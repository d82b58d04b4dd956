// Turns what the probing node saw, and what the backend's node heard, into a cause.
import { counted } from '../../support/words.js';
import * as causes from './causes.js';
import type { Case } from './causes.js';
import { isInTunnel, isTunnelled, sinceDeclined, sourceSeen } from './forwarding.js';
import { answerIn, dropIn, lastSent, leaves, NO_SOCKET, tunnelOf, type Journey } from './journey.js';
import { DNS_PORT } from './packets.js';
import {
  DEFAULT_SAMPLE,
  type BackendProbe,
  type Diagnosis,
  type Heard,
  type Observation,
  type Probe,
  type Trial,
} from './report.js';

export type Setting = Pick<Probe, 'node' | 'addresses' | 'source' | 'destination'>;

const ANSWERED: Diagnosis = { result: 'answered', cause: 'none', message: '', fix: '' };

/** The cause that a drop of the request proves, whatever came back. */
function fromRequestDrop(
  it: Case,
  at: Observation,
  node: string,
  isRefused: boolean,
  gateway?: string,
): Diagnosis {
  const { reason, function: name } = at.drop!;
  if (reason === NO_SOCKET && !at.tunnel) return causes.notListening(it);
  if (reason.startsWith('NEIGH_') || name.endsWith('_error_report'))
    return causes.noNeighbour(it, at, node, gateway);
  // IP_INADDRERRORS is forwarding that is off. The functions are those of unreachable, prohibit and blackhole routes.
  const byRoute = /^(ip_error|dst_discard|ip6_pkt_)/.test(name) && reason !== 'IP_INADDRERRORS';
  if (byRoute || /^(IP_(IN|OUT)NOROUTES|no_route)$/.test(reason))
    return { ...causes.noRoute(it, node), drop: at.drop };
  return causes.dropped(at, node, isRefused && at.drop!.hook !== undefined);
}

/** The backend's node has translated the error, so only a listener there knows who sent it. */
function fromTunnelledError(it: Case, arrived: Observation, far: Journey): Diagnosis {
  const { kind } = arrived.error!;
  const original = far.find((each) => each.packet === 'error' && !isInTunnel(each));
  if (kind === 'port' && it.isUdp && (!original || original.source.address === it.backend.address))
    return causes.notListening(it);
  const error = original ?? { ...arrived, source: { address: arrived.tunnel!.source!, port: 0 } };
  return kind === 'port' || kind === 'prohibited'
    ? causes.rejected(it, error)
    : causes.unreachable(it, error);
}

function fromRefusal(it: Case, answer: Observation, near: Journey, far: Journey = []): Diagnosis {
  const { kind } = answer.error ?? {};
  if (!kind) return causes.notListening(it);
  // An ICMP error has its real sender only until it is translated.
  const first = near.find(({ packet }) => packet === 'error')!;
  if (isInTunnel(first)) return fromTunnelledError(it, first, far);
  // TCP refuses with a reset, and UDP from its own address, so any other error about the port is a firewall's.
  const isBackends = first.source.address === it.backend.address || first.event !== 'received';
  if (kind === 'port' && it.isUdp && isBackends) return causes.notListening(it);
  if (kind === 'port' || kind === 'prohibited') return causes.rejected(it, first);
  const tunnel = first.device?.kind === 'uplink' && first.event === 'received' ? undefined : tunnelOf(near);
  return tunnel ? causes.tunnelUnreachable(it, tunnel) : causes.unreachable(it, first);
}

/** For a request that nothing dropped, and that has no answer. */
function fromSilence(it: Case, near: Journey, far: Journey | undefined, mayBeSilent: boolean): Diagnosis {
  const strayReply = near.findLast(({ packet }) => packet !== 'request');
  if (strayReply) return causes.replyAstray(it.here, strayReply);
  const sent = lastSent(near, 'request');
  if (!sent && it.backend.exit.to === 'network') return causes.held(it);
  if (!sent || !leaves(sent)) return causes.silent(it.here, sent, mayBeSilent);
  if (!far) return causes.leftUnanswered(it, sent, tunnelOf(near), mayBeSilent);
  if (far.length === 0) return causes.neverArrived(it, sent, tunnelOf(near));
  const reply = lastSent(far, 'answer') ?? far.findLast(({ packet }) => packet !== 'request');
  if (reply)
    return reply.event === 'sent' && leaves(reply)
      ? causes.replyLost(it, reply)
      : causes.replyAstray(it.there, reply);
  const sentOn = lastSent(far, 'request');
  return leaves(sentOn)
    ? causes.noRoute(it, it.there, sentOn?.device?.name)
    : causes.silent(it.there, sentOn, mayBeSilent);
}

/**
 * `heard` is what the backend's node saw of the same attempt, if it listened. `nodeAnswers` says
 * that another backend there was heard from.
 */
export function diagnose(setting: Setting, backend: Trial, heard?: Journey, nodeAnswers = false): Diagnosis {
  const { source, destination, addresses, node: here = 'this node' } = setting;
  const there = backend.node ?? (backend.exit.to === 'network' ? "the backend's node" : here);
  const pathWorks = nodeAnswers || backend.answersEcho === true;
  const it: Case = { backend, here, there, pathWorks, isUdp: destination.protocol === 'UDP' };
  const isDns = destination.port === DNS_PORT;
  const peer = backend.forwarding?.peer;
  if (backend.exit.to === 'nowhere') return peer ? causes.noRouteToPeer(it, peer) : causes.noRoute(it, here);
  // Another server's datagrams may go to the port that a masqueraded request got.
  const isOwn = ({ packet, source: { address } }: Observation) =>
    packet !== 'reply' || address === backend.address || address === destination.address;
  const [near, far] = [
    sinceDeclined(backend.observations).filter(isOwn),
    heard && sinceDeclined(heard).filter(isOwn),
  ];

  const answer = answerIn(near, source, destination.address);
  if (answer?.packet === 'reply') {
    if (backend.size?.loses) return causes.largePackets(it, backend.size);
    return (isDns && causes.dnsError(it, answer.rcode ?? 0)) || ANSWERED;
  }
  const tunnel = tunnelOf(near);
  if (tunnel && addresses.includes(tunnel.destination ?? '')) return causes.overlayToItself(it, tunnel);
  const [nearDrop, farDrop] = [dropIn(near, 'request'), dropIn(far ?? [], 'request')];
  if (nearDrop) return fromRequestDrop(it, nearDrop, here, answer !== undefined, backend.exit.gateway);
  if (farDrop) return fromRequestDrop(it, farDrop, there, answer !== undefined);
  const overlay = backend.byDefaultRoute?.overlay;
  if (overlay && !pathWorks && !far?.length && answer?.packet !== 'reset')
    return causes.besideOverlay(it, overlay);
  if (answer) return fromRefusal(it, answer, near, far);
  const [nearLoss, farLoss] = [dropIn(near, 'answer'), dropIn(far ?? [], 'answer')];
  if (nearLoss) return causes.dropped(nearLoss, here, false);
  if (farLoss) return causes.dropped(farLoss, there, false);
  return fromSilence(it, near, far, it.isUdp && !isDns);
}

function summaryOf(
  { service, backendCount }: Pick<Probe, 'service' | 'backendCount'>,
  backends: readonly BackendProbe[],
): string {
  const failed = backends.filter(({ cause }) => cause !== 'none').length;
  const tried = `${counted(backends.length, 'backend')} of ${service}`;
  const sample =
    backends.length < backendCount ? ` ${backendCount - backends.length} more were not tried.` : '';
  return `${failed || backends.length} of ${tried} ${failed ? 'failed' : 'answered'}.${sample}`;
}

/** Empty unless all the backends that failed have the same fix. */
export function commonFix(backends: readonly Diagnosis[]): string {
  const [fix = '', other] = new Set(backends.flatMap((each) => each.fix || []));
  return other ? '' : fix;
}

/** Fills in the diagnosis of each backend, and what follows from all of them. */
export function conclude(
  probe: Omit<Probe, 'ok' | 'summary' | 'fix' | 'backends'>,
  trials: readonly Trial[],
  heard: ReadonlyMap<string, Heard> = new Map(),
): Probe {
  const NOTHING = { on: undefined, drop: undefined, tunnel: undefined };
  // The CNI's way to a node says nothing about veer's tunnel to it, nor the other way round.
  const wayOf = (trial: Trial): string => `${trial.node} ${isTunnelled(trial)}`;
  const isHeardFrom = (trial: Trial): boolean =>
    trial.observations.some((each) =>
      isTunnelled(trial)
        ? each.event === 'received' && each.packet !== 'request' && isInTunnel(each)
        : each.source.address === trial.address,
    );
  const answering = new Set(trials.filter((trial) => trial.node && isHeardFrom(trial)).map(wayOf));
  let backends = trials.map((each): BackendProbe => {
    const far = heard.get(each.node ?? '')?.observations.filter(({ attempt }) => attempt === each.attempt);
    const diagnosis = diagnose(probe, each, far, answering.has(wayOf(each)));
    const forwarding = each.forwarding && {
      ...each.forwarding,
      sees: sourceSeen(diagnosis.cause, each.observations, far),
    };
    return { ...each, ...NOTHING, ...diagnosis, forwarding };
  });
  const isRepresentative = backends.length >= Math.min(DEFAULT_SAMPLE, probe.backendCount);
  // A port range has no targetPort that could be wrong.
  if (isRepresentative && !probe.portRange && backends.every(({ cause }) => cause === 'not_listening'))
    backends = backends.map((each) => ({
      ...each,
      ...NOTHING,
      ...causes.wrongTargetPort(each.port, backends.length < probe.backendCount),
    }));
  const ok = backends.every(({ cause }) => cause === 'none');
  return { ...probe, ok, summary: summaryOf(probe, backends), fix: commonFix(backends), backends };
}

/** The same probe, diagnosed again with what the backends' nodes heard, by node. */
export function withListeners(probe: Probe, heard: ReadonlyMap<string, Heard>): Probe {
  return probe.explanation ? probe : conclude(probe, probe.backends, heard);
}
