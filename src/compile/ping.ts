// The frontend that makes an address answer echo requests (see bpf/steps/ping.h).

import type { Sparse } from '../layout/codec.js';
import { frontendKey, FrontendFlag, Ping, type Frontend } from '../layout/layout.generated.js';
import type { PingPlan, PingState } from '../model/plan.js';
import { serviceIdOf } from './ids.js';
import type { Row } from './rows.js';
import type { Limits } from './source-ranges.js';

/** ICMP's number, which stands for ICMPv6 too. */
export const PING_PROTOCOL = 1;

export const PING_NUMBERS: Readonly<Record<PingState, Ping>> = {
  off: Ping.OFF,
  answers: Ping.ANSWERS,
  not_ready: Ping.NOT_READY,
  node_address: Ping.NODE_ADDRESS,
};

export function isPing(row: Row): boolean {
  return row.charCodeAt(frontendKey.offsets.protocol) === PING_PROTOCOL;
}

/** The sets have no slots. Their counts only tell the policy whether there is a ready backend. */
export function pingFields(
  fullName: string,
  { frontend, port, isReadyHere }: PingPlan,
  limits: Limits,
): Sparse<Frontend> {
  return {
    ...limits,
    key: { address: frontend.address, protocol: PING_PROTOCOL },
    serviceId: serviceIdOf(fullName, port),
    cluster: { count: 1 },
    local: { count: Number(isReadyHere) },
    flags: limits.flags | (frontend.local ? FrontendFlag.LOCAL_POLICY : 0),
  };
}
