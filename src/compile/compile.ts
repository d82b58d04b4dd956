// Compiles a Service's plan into its map entries.

import * as layout from '../layout/layout.generated.js';
import { BackendFlag, FrontendFlag, FrontendKind, RangesId } from '../layout/layout.generated.js';
import type { Protocol } from '../kube/records.js';
import type { Balancing } from '../model/balancing.js';
import { DEFAULT_WEIGHT } from '../model/weights.js';
import type { Backend, Frontend, PortPlan, ServicePlan } from '../model/plan.js';
import { isRangePort } from '../model/port-ranges.js';
import { SAME_PORT } from '../model/targets.js';
import type { Cidr } from '../support/address.js';
import { aliasesOf } from './aliases.js';
import { forwardingNumberOf, nodeFieldOf } from './forwarding.js';
import { affinityIdOf, serviceIdOf, setIdOf } from './ids.js';
import { MAGLEV_ROWS, maglevRows } from './maglev.js';
import { PING_NUMBERS, pingFields } from './ping.js';
import {
  addRows,
  byTable,
  idBytesOf,
  NO_ENTRIES,
  rowOf,
  type Entries,
  type Row,
  type Steps,
  type Table,
} from './rows.js';
import { limitsCompiler, rangeRows } from './source-ranges.js';

const MAX_SET_SIZE = 65_535;

export const PROTOCOL_NUMBERS: Readonly<Record<Protocol, number>> = { TCP: 6, UDP: 17, SCTP: 132 };

export const FRONTEND_KINDS: Readonly<Record<Frontend['kind'], FrontendKind>> = {
  clusterIP: FrontendKind.CLUSTER_IP,
  nodePort: FrontendKind.NODE_PORT,
  externalIP: FrontendKind.EXTERNAL_IP,
  loadBalancer: FrontendKind.LOAD_BALANCER,
};

export const ALGORITHM_NUMBERS: Readonly<Record<Balancing['algorithm'], layout.Algorithm>> = {
  random: layout.Algorithm.RANDOM,
  maglev: layout.Algorithm.MAGLEV,
  'least-connections': layout.Algorithm.LEAST_CONNECTIONS,
};

// Each value starts with its key, so a key's fields have the same offsets in the value.
const setSlot = layout.backendKey.setter('slot');
const setAddress = layout.backend.setter('address');
const setPort = layout.backend.setter('port');
const setFlags = layout.backend.setter('flags');
const setWeight = layout.backend.setter('weight');
const setMemberAddress = layout.memberKey.setter('address');
const setMemberPort = layout.memberKey.setter('port');
const setMemberFlags = layout.member.setter('flags');

type Output = Record<Table, Row[]>;

function* addSet(
  output: Output,
  serviceId: bigint,
  backends: readonly Backend[],
  { algorithm }: Balancing,
): Steps<layout.BackendSet> {
  if (backends.length === 0) return { id: 0n, count: 0 };
  const setId = setIdOf(serviceId, backends, algorithm === 'maglev');
  const aliases = aliasesOf(backends);
  yield* addRows(
    output.backends,
    layout.backend,
    { key: { setId } },
    backends,
    (buffer, at, backend, slot) => {
      setSlot(buffer, at, slot);
      setAddress(buffer, at, backend.address);
      setPort(buffer, at, backend.port);
      setFlags(buffer, at, backend.local ? BackendFlag.ON_NODE : 0);
      setWeight(buffer, at, backend.weight ?? DEFAULT_WEIGHT);
      const alias = aliases?.[slot];
      if (alias) layout.backend.store(buffer, at, { alias: alias.slot, aliasThreshold: alias.share });
    },
  );
  if (algorithm === 'maglev') output.backends.push(...maglevRows(setId, backends));
  return { id: setId, count: backends.length };
}

function balancingFlags({ sideline, weights, drainDeadlineSeconds }: Balancing): number {
  return (
    (sideline ? FrontendFlag.SIDELINE : 0) |
    (weights ? FrontendFlag.WEIGHTS : 0) |
    (drainDeadlineSeconds > 0 ? FrontendFlag.DRAIN_DEADLINE : 0)
  );
}

function isSame(a: Backend, b: Backend | undefined): boolean {
  return a.address === b?.address && a.port === b.port;
}

function* addSets(
  output: Output,
  serviceId: bigint,
  plan: PortPlan,
): Steps<Pick<layout.Frontend, 'cluster' | 'local'>> {
  const cluster = yield* addSet(output, serviceId, plan.cluster, plan.balancing);
  const count = plan.local.length;
  if (!plan.frontends.some((frontend) => frontend.local)) return { cluster, local: { id: 0n, count } };
  const equal = count === cluster.count && plan.local.every((each, at) => isSame(each, plan.cluster[at]));
  return { cluster, local: equal ? cluster : yield* addSet(output, serviceId, plan.local, plan.balancing) };
}

/** Both backend sets are subsets of `serving` in the same order, so one pass finds each member's flags. */
function* addMembers(
  output: Output,
  serviceId: bigint,
  { serving, cluster, local, forwarding }: PortPlan,
): Steps {
  let inCluster = 0;
  let inLocal = 0;
  yield* addRows(output.members, layout.member, { key: { serviceId } }, serving, (buffer, at, backend) => {
    let flags = backend.local ? BackendFlag.ON_NODE : 0;
    if (isSame(backend, cluster[inCluster])) {
      flags |= BackendFlag.IN_CLUSTER_SET;
      inCluster++;
    }
    if (isSame(backend, local[inLocal])) {
      flags |= BackendFlag.IN_LOCAL_SET;
      inLocal++;
    }
    setMemberAddress(buffer, at, backend.address);
    setMemberPort(buffer, at, backend.port);
    setMemberFlags(buffer, at, forwarding === 'masquerade' ? flags : flags + nodeFieldOf(backend));
  });
}

export function compileService(fullName: string, plan: ServicePlan): Entries {
  const steps = compileInSteps(fullName, plan);
  let step = steps.next();
  while (!step.done) step = steps.next();
  return step.value;
}

export function* compileInSteps(fullName: string, plan: ServicePlan): Steps<Entries> {
  const output: Output = byTable(() => []);
  const name = Buffer.from(fullName);
  const limitsOf = limitsCompiler(output, fullName, plan.outsideRanges);

  for (const port of plan.ports) {
    const serviceId = serviceIdOf(fullName, port);
    const protocol = PROTOCOL_NUMBERS[port.protocol];
    const number = isRangePort(port) ? SAME_PORT : port.frontends[0]?.port;
    const label = { name, port: number, protocol, isV6: Number(port.family === 'IPv6') };
    output.services.push(idBytesOf(serviceId) + rowOf(layout.service, label));
    const { cluster, local } = yield* addSets(output, serviceId, port);
    yield* addMembers(output, serviceId, port);
    for (const frontend of port.frontends) {
      const limits = limitsOf(frontend);
      const row = rowOf(layout.frontend, {
        key: { address: frontend.address, port: frontend.port, lastPort: frontend.lastPort, protocol },
        serviceId,
        cluster,
        local,
        rangesId: limits.rangesId,
        outside: limits.outside,
        ping: PING_NUMBERS[plan.pings?.get(frontend.address)?.state ?? 'off'],
        affinitySeconds: port.affinitySeconds,
        affinityId: port.affinityPort === undefined ? 0n : affinityIdOf(fullName, port.family),
        affinityPort: port.affinityPort,
        flags:
          (frontend.local ? FrontendFlag.LOCAL_POLICY : 0) |
          (frontend.atNode ? FrontendFlag.NODE_ADDRESS : 0) |
          balancingFlags(port.balancing) |
          limits.flags,
        algorithm: ALGORITHM_NUMBERS[port.balancing.algorithm],
        slowStartSeconds: port.balancing.slowStartSeconds,
        drainDeadlineSeconds: port.balancing.drainDeadlineSeconds,
        kind: FRONTEND_KINDS[frontend.kind],
        forwarding: forwardingNumberOf(port, frontend),
      });
      output.frontends.push(row);
    }
    yield;
  }
  for (const ping of plan.pings?.values() ?? []) {
    if (ping.state !== 'answers') continue;
    const fields = pingFields(fullName, ping, limitsOf(ping.frontend));
    output.frontends.push(rowOf(layout.frontend, { ...fields, kind: FRONTEND_KINDS[ping.frontend.kind] }));
  }
  // A cluster IP's marker has its unknown ports refused, so the markers must be written after the ports.
  for (const address of plan.clusterIPs) {
    output.frontends.push(rowOf(layout.frontend, { key: { address }, kind: FrontendKind.CLUSTER_IP }));
  }
  return output;
}

export function compileServiceCidrs(cidrs: readonly Cidr[]): Entries {
  return { ...NO_ENTRIES, ranges: [...new Set(rangeRows(BigInt(RangesId.SERVICE_CIDRS), cidrs))] };
}

/** Returns why a plan could not fit even in empty maps, if so. This is much quicker than compiling such a plan. */
export function reasonTooLarge(
  plan: ServicePlan,
  sizes: Readonly<Record<Table, number>>,
): string | undefined {
  if (plan.excess !== undefined) return plan.excess;
  let members = 0;
  let slots = 0;
  let frontends = 0;
  for (const port of plan.ports) {
    const largest = Math.max(port.cluster.length, port.local.length);
    if (largest > MAX_SET_SIZE) return `a port has ${largest} backends, and the limit is ${MAX_SET_SIZE}`;
    members += port.serving.length;
    slots += port.cluster.length;
    if (port.cluster.length > 0 && port.balancing.algorithm === 'maglev') slots += MAGLEV_ROWS;
    frontends += port.frontends.length;
  }
  if (members > sizes.members) return `it has ${members} backends; raise --max-backends`;
  if (slots > sizes.backends) return `its sets take ${slots} entries; raise --max-backends`;
  return frontends > sizes.frontends ? `it has ${frontends} frontends; raise --max-frontends` : undefined;
}
