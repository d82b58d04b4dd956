import { FlowPhase, type Config } from '../layout/layout.generated.js';

export type IdleTimeouts = Pick<Config, 'tcpIdleSeconds' | 'udpIdleSeconds'>;

/**
 * Seconds of silence after which a flow is forgotten, by phase. They are conntrack's as kube-proxy tunes it, but
 * for an unanswered SYN: its repeat opens a flow anyway, and the Service's `unanswered` counter waits for this.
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
