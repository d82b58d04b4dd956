// Reads a backend set from the maps, with the statistics that the programs keep for each backend.
import type { Dataplane } from '../../dataplane/dataplane.js';
import { evidenceOf } from '../../dataplane/evidence.js';
import * as layout from '../../layout/layout.generated.js';
import { Algorithm, BackendFlag, FrontendFlag } from '../../layout/layout.generated.js';
import { onCalledPort } from '../../model/port-ranges.js';
import { addon } from '../../native/addon.js';
import type { SetBackend } from './data-source.js';

const SLOW_START_FLOOR_PERCENT = 10;

function balancingStateOf(stats: layout.BackendStats, frontend: layout.Frontend): Partial<SetBackend> {
  const now = Number(addon().monotonicNs() / 1_000_000_000n);
  const age = stats.since ? now - stats.since : 0;
  const ramp = Math.max(SLOW_START_FLOOR_PERCENT, Math.floor((age * 100) / frontend.slowStartSeconds));
  const isSidelined = frontend.flags & FrontendFlag.SIDELINE && stats.sidelinedUntil !== 0;
  return {
    connections: frontend.algorithm === Algorithm.LEAST_CONNECTIONS ? stats.connections : undefined,
    sidelinedSeconds: isSidelined ? Math.max(0, stats.sidelinedUntil - now) : undefined,
    rampPercent: age < frontend.slowStartSeconds ? ramp : undefined,
  };
}

/** Undefined when the agent has retired the set meanwhile. */
export function readChosenSet(dataplane: Dataplane, decision: layout.Decision): SetBackend[] | undefined {
  const { frontend } = decision;
  const { id, count } = decision.usesLocalSet ? frontend.local : frontend.cluster;
  const backends = [];
  for (let slot = 0; slot < count; slot++) {
    const value = dataplane.map('backends').lookup(layout.backendKey.encode({ setId: id, slot }));
    if (!value) return undefined;
    const { address, port, flags, weight } = layout.backend.read(value, 0);
    const key = layout.memberKey.encode({ serviceId: frontend.serviceId, address, port });
    const stored = dataplane.map('members').lookup(key);
    const member = stored && layout.member.read(stored, 0);
    const state = member && {
      ...balancingStateOf(member.stats, frontend),
      evidence: evidenceOf(dataplane, member),
    };
    const backend = { address, port, local: (flags & BackendFlag.ON_NODE) !== 0, weight, ...state };
    backends.push(onCalledPort(backend, decision.query.port));
  }
  return backends;
}

/** Whether the socket hooks leave this frontend to tc, as in bpf/hooks/socket.h. */
export function needsFlow({ rangesId, algorithm, flags }: layout.Frontend): boolean {
  const watchesFlows =
    flags & (FrontendFlag.SIDELINE | FrontendFlag.DRAIN_DEADLINE | FrontendFlag.OWN_ADDRESS);
  const hasBalancerRanges = rangesId !== 0n && !(flags & FrontendFlag.ONLY_OUTSIDE_RANGES);
  return hasBalancerRanges || algorithm !== Algorithm.RANDOM || watchesFlows !== 0;
}
