// veer.io/port-ranges: ports that a Service serves besides its listed ones, each on the same port of a backend.
// All the ranges of one protocol are planned as one Service port, so editing a range disturbs no open flow.

import { ANNOTATION_PREFIX, type Protocol, type ServicePort, type ServiceRecord } from '../kube/records.js';
import { formatHostPort, type AddressPort } from '../support/address.js';
import { readAnnotation, type Syntax } from './annotations.js';
import type { Arrival } from './decision.js';
import type { Backend, Frontend, PlanContext, PortPlan } from './plan.js';
import type { Report } from './problems.js';
import { isPort, RANGES_PORT_NAME, SAME_PORT } from './targets.js';

const MAX_PORT_RANGES = 16;
const MAX_TEXT_LENGTH = 1024;
const KEY = `${ANNOTATION_PREFIX}port-ranges`;
const RANGE = /^(\d{1,5})(?:-(\d{1,5}))?(?:\/(tcp|udp|sctp))?$/;
const NONE: readonly never[] = [];

/** As `is_reserved_port` in bpf/service/port_ranges.h. */
const RESERVED_PORTS: Readonly<Record<Protocol, readonly number[]>> = {
  TCP: [22, 179, 2379, 2380, 6443, 10250, 10256],
  UDP: [68, 546, 4789, 6081, 8472, 51820, 51821],
  SCTP: [],
};

/** One port, or with `lastPort` a range. */
export type Ports = Pick<Frontend, 'port' | 'lastPort'>;
type Range = Required<Ports>;

/** A listed port, or all the ranges of one protocol. */
export interface PlannedPort extends ServicePort {
  readonly ranges?: readonly Range[];
}

export function hasPort({ port, lastPort }: Ports, wanted: number): boolean {
  return wanted >= port && wanted <= (lastPort ?? port);
}

export function formatPorts({ port, lastPort = port }: Ports): string {
  return lastPort === port ? String(port) : `${port}-${lastPort}`;
}

/** A backend of port ranges is called on any of their ports, and is written as 10.0.0.1:*. */
export function formatBackend({ address, port }: AddressPort): string {
  return formatHostPort(address, port).replace(/:0$/, ':*');
}

/** Sorts the ranges, and joins those that overlap. */
function merged(ranges: readonly Range[]): Range[] {
  const result: Range[] = [];
  for (const { port, lastPort } of ranges.toSorted((a, b) => a.port - b.port)) {
    const previous = result.at(-1);
    if (!previous || port > previous.lastPort) result.push({ port, lastPort });
    else result[result.length - 1] = { port: previous.port, lastPort: Math.max(previous.lastPort, lastPort) };
  }
  return result;
}

const PORT_RANGES: Syntax<PlannedPort[]> = {
  expected: `up to ${MAX_PORT_RANGES} ranges of ports from 1 to 65535, low port first, as in "10000-19999/udp, 7000-7010/tcp"`,
  parse(text) {
    if (text.length > MAX_TEXT_LENGTH) return undefined;
    const items = text.replace(/\s*([-/])\s*/g, '$1').match(/[^\s,]+/g) ?? [];
    if (items.length > MAX_PORT_RANGES) return undefined;
    const byProtocol = new Map<Protocol, Range[]>();
    for (const item of items) {
      const [, first, last = first, suffix = 'tcp'] = RANGE.exec(item) ?? [];
      const [port, lastPort, protocol] = [Number(first), Number(last), suffix.toUpperCase() as Protocol];
      if (!isPort(port) || !isPort(lastPort) || port > lastPort) return undefined;
      byProtocol.set(protocol, [...(byProtocol.get(protocol) ?? []), { port, lastPort }]);
    }
    return [...byProtocol].map(([protocol, ranges]) => ({
      name: RANGES_PORT_NAME,
      protocol,
      port: SAME_PORT,
      nodePort: 0,
      ranges: merged(ranges),
    }));
  },
};

/** One planned port for each protocol that has ranges. */
export function rangePortsOf(
  { annotations }: Pick<ServiceRecord, 'annotations'>,
  report: Report = () => undefined,
): readonly PlannedPort[] {
  return KEY in annotations
    ? (readAnnotation(annotations, 'port-ranges', PORT_RANGES, report) ?? NONE)
    : NONE;
}

export function countRanges(ports: readonly PlannedPort[]): number {
  return ports.reduce((sum, { ranges = NONE }) => sum + ranges.length, 0);
}

function without(ranges: readonly Range[], hole: number): Range[] {
  return ranges.flatMap((range) => {
    if (!hasPort(range, hole)) return range;
    const parts = [
      { port: range.port, lastPort: hole - 1 },
      { port: hole + 1, lastPort: range.lastPort },
    ];
    return parts.filter(({ port, lastPort }) => port <= lastPort);
  });
}

/** Makes each of a planned port's frontends one for each of its ranges. A listed port's stay as they are. */
export function withRanges(
  frontends: Frontend[],
  { protocol, ranges }: PlannedPort,
  { apiServers, nodeAddressesInUse: ofNodes }: PlanContext,
): Frontend[] {
  if (!ranges) return frontends;
  return frontends.flatMap((frontend) => {
    const { kind, address } = frontend;
    if (kind === 'clusterIP') return ranges.map((range) => ({ ...frontend, ...range }));
    const atNode = ofNodes === 'unknown' || ofNodes?.includes(address);
    return apiServers
      .filter((api) => protocol === 'TCP' && api.address === address)
      .reduce((rest, api) => without(rest, api.port), ranges)
      .map((range) => ({ ...frontend, ...range, atNode }));
  });
}

export function isRangePort({ name }: Pick<PortPlan, 'name'>): boolean {
  return name === RANGES_PORT_NAME;
}

/**
 * Lets ClientIP affinity span a Service's ranges and its listed ports, so that a call's signalling and its media
 * reach one pod. A shared affinity holds only an address, so a listed port takes part only if it has the ranges'
 * backends, all on one port.
 */
export function withSharedAffinity(ports: readonly PortPlan[]): PortPlan[] {
  const rangePorts = ports.filter((port) => port.affinitySeconds > 0 && isRangePort(port));
  if (rangePorts.length === 0) return ports.slice();
  return ports.map((port) => {
    const { serving } = rangePorts.find(({ family }) => family === port.family)!;
    const affinityPort = port.serving[0]?.port;
    const isAlike = (backend: Backend, index: number) =>
      backend.port === affinityPort && backend.address === serving[index]!.address;
    return port.serving.length === serving.length && port.serving.every(isAlike)
      ? { ...port, affinityPort }
      : port;
  });
}

/** The port that a flow to `called` gets on this backend. */
export function onCalledPort<T extends { readonly port: number | undefined }>(backend: T, called: number): T {
  return backend.port === SAME_PORT ? { ...backend, port: called } : backend;
}

/** For `veer explain -f`: as `is_left_to_a_node` in bpf/service/frontend.h. */
export function isLeftToANode(
  { kind, atNode }: Frontend,
  { port, protocol }: { port: number; protocol: Protocol },
  arrival: Arrival,
  { isOwnAddress, isNodePort }: { isOwnAddress: boolean; isNodePort: boolean },
): boolean {
  if (kind === 'clusterIP') return false;
  const isReserved = RESERVED_PORTS[protocol].includes(port);
  if (isOwnAddress) return protocol === 'SCTP' || isReserved;
  return atNode === true || (arrival !== 'uplink' && (isReserved || isNodePort));
}
