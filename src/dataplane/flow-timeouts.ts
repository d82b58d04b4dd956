// The idle timeouts of flows.

import { FlowPhase, type Config } from '../layout/layout.generated.js';

export type IdleTimeouts = Pick<Config, 'tcpIdleSeconds' | 'udpIdleSeconds'>;

/**
 * The idle seconds after which a flow expires, by phase. The values are conntrack's as kube-proxy tunes it,
 * except for SYN_SENT. That is shorter because a retransmitted SYN opens a new flow anyway.
 */
export function timeoutsOf({ tcpIdleSeconds, udpIdleSeconds }: IdleTimeouts): number[] {
  const tcp = (seconds: number) => Math.min(seconds, tcpIdleSeconds);
  const udp = (seconds: number) => Math.min(seconds, udpIdleSeconds);
  const seconds: Record<keyof typeof FlowPhase, number> = {
    FREE: 0,
    RESET: 10,
    CUT: 10,
    TIME_WAIT: 120,
    SYN_SENT: 10,
    SYN_RECEIVED: tcp(60),
    UDP_UNANSWERED: udp(30),
    UDP_ANSWERED: udp(30),
    UDP_STREAM: udpIdleSeconds,
    ESTABLISHED: tcpIdleSeconds,
    HALF_CLOSED: tcp(3600),
    UNACKNOWLEDGED: tcp(300),
    FIN_WAIT: tcp(120),
    LAST_ACK: tcp(30),
  };
  return (Object.keys(FlowPhase) as (keyof typeof FlowPhase)[]).map((phase) => seconds[phase]);
}
