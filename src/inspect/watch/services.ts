// `veer services`: each Service port as the maps hold it.
import { FRONTEND_KINDS } from '../../compile/compile.js';
import { openPinned, type Dataplane } from '../../dataplane/dataplane.js';
import * as layout from '../../dataplane/layout.generated.js';
import { Algorithm, BackendFlag, FrontendFlag } from '../../dataplane/layout.generated.js';
import { readServicePort, visitEntries, type ServicePort } from '../../dataplane/service-counters.js';
import { optionsInForce, PLAIN_BALANCING, type Balancing } from '../../model/balancing.js';
import type { AddressPort } from '../../support/address.js';
import { paint, table, toJson, type Cell, type Format } from '../output.js';
import { valuesIn } from '../pinned.js';
import { viewAgent } from './agent-view.js';
import { formatEnd, mapSeconds, nameOf, NONE, redUnlessZero, writeLines } from './format.js';
import { absenceOf, includesService, type ServiceSelection } from './selection.js';

interface Frontend extends AddressPort {
  readonly kind: string;
  readonly policy: 'Cluster' | 'Local';
  readonly hasSourceRanges: boolean;
}

interface Backend extends AddressPort {
  readonly onNode: boolean;
  /** The policies under which it takes new flows. Under none, it only keeps those that it has. */
  readonly policies: string[];
  /** Undefined outside the sets that the frontends use. */
  weight: number | undefined;
  /** Time to its next trial. Undefined unless it is sidelined. */
  readonly sidelinedSeconds: number | undefined;
  /** Time to its full share. Undefined unless it is in its slow start. */
  readonly slowStartSeconds: number | undefined;
  /** Counted only under least-connections. */
  readonly connections: number | undefined;
}

interface Port extends ServicePort {
  readonly frontends: Frontend[];
  affinitySeconds: number;
  balancing: Balancing;
  readonly backendCounts: { cluster: number; local: number; sidelined: number };
  /** Only when asked for. */
  readonly backends: Backend[] | undefined;
  /** From the agent. */
  problems: readonly { reason: string; message: string }[];
}

function addFrontend(port: Port, entry: layout.Frontend): void {
  const { key, flags, slowStartSeconds, drainDeadlineSeconds } = entry;
  port.frontends.push({
    kind: Object.entries(FRONTEND_KINDS).find(([, kind]) => kind === entry.kind)?.[0] ?? String(entry.kind),
    address: key.address,
    port: key.port,
    policy: flags & FrontendFlag.LOCAL_POLICY ? 'Local' : 'Cluster',
    hasSourceRanges: entry.rangesId !== 0n,
  });
  port.affinitySeconds = entry.affinitySeconds;
  port.backendCounts.cluster = entry.cluster.count;
  port.backendCounts.local = entry.local.count;
  port.balancing = {
    algorithm: nameOf(Algorithm, entry.algorithm).replace('_', '-') as Balancing['algorithm'],
    sideline: (flags & FrontendFlag.SIDELINE) !== 0,
    weights: (flags & FrontendFlag.WEIGHTS) !== 0,
    slowStartSeconds,
    drainDeadlineSeconds,
  };
}

function backendOf({ balancing, frontends }: Port, { key, flags, seen }: layout.Member): Backend {
  const now = mapSeconds();
  const rampLeft = balancing.slowStartSeconds - (seen.since ? now - seen.since : 0);
  const takesLocal = flags & BackendFlag.IN_LOCAL_SET && frontends.some(({ policy }) => policy === 'Local');
  return {
    address: key.address,
    port: key.port,
    onNode: (flags & BackendFlag.ON_NODE) !== 0,
    policies: [...(flags & BackendFlag.IN_CLUSTER_SET ? ['Cluster'] : []), ...(takesLocal ? ['Local'] : [])],
    weight: undefined,
    sidelinedSeconds:
      balancing.sideline && seen.sidelinedUntil ? Math.max(0, seen.sidelinedUntil - now) : undefined,
    slowStartSeconds: rampLeft > 0 ? rampLeft : undefined,
    connections: balancing.algorithm === 'least-connections' ? seen.connections : undefined,
  };
}

function addWeights(dataplane: Dataplane, port: Port, sets: Iterable<layout.BackendSet>): void {
  const byEnd = new Map(port.backends?.map((backend) => [formatEnd(backend), backend]));
  for (const { id: setId, count } of sets) {
    for (let slot = 0; slot < count; slot++) {
      const value = dataplane.map('backends').lookup(layout.backendKey.encode({ setId, slot }));
      const entry = value && layout.backend.read(value, 0);
      const backend = entry && byEnd.get(formatEnd(entry));
      if (backend) backend.weight = entry.weight;
    }
  }
}

const byText = new Intl.Collator('en', { numeric: true }).compare;
const KIND_ORDER = Object.keys(FRONTEND_KINDS);

async function readPorts(
  dataplane: Dataplane,
  selection: ServiceSelection,
  withBackends: boolean,
): Promise<Port[]> {
  const ports = new Map<bigint, Port>();
  const names = new Set<string>();
  await visitEntries(dataplane.map('services'), (values, offset, keys, keyOffset) => {
    const port = readServicePort(values, offset);
    names.add(port.service);
    if (!includesService(selection, port.service)) return;
    ports.set(keys.readBigUInt64LE(keyOffset), {
      ...port,
      frontends: [],
      affinitySeconds: 0,
      balancing: PLAIN_BALANCING,
      backendCounts: { cluster: 0, local: 0, sidelined: 0 },
      backends: withBackends ? [] : undefined,
      problems: [],
    });
  });
  const absence = absenceOf(selection, names);
  if (absence) throw absence;

  const sets = new Map<Port, Map<bigint, layout.BackendSet>>();
  for (const entry of valuesIn(dataplane.map('frontends'), layout.frontend)) {
    const port = ports.get(entry.serviceId);
    if (!port) continue;
    addFrontend(port, entry);
    if (!withBackends) continue;
    if (!sets.has(port)) sets.set(port, new Map());
    for (const set of [entry.cluster, entry.local]) if (set.id) sets.get(port)!.set(set.id, set);
  }
  await visitEntries(dataplane.map('members'), (values, offset) => {
    const port = ports.get(values.readBigUInt64LE(offset + layout.memberKey.offsets.serviceId));
    if (!port || !(withBackends || port.balancing.sideline)) return;
    const backend = backendOf(port, layout.member.read(values, offset));
    if (backend.sidelinedSeconds !== undefined) port.backendCounts.sidelined++;
    port.backends?.push(backend);
  });
  for (const [port, ofPort] of sets) addWeights(dataplane, port, ofPort.values());

  for (const { frontends, backends } of ports.values()) {
    frontends.sort(
      (a, b) => KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind) || byText(a.address, b.address),
    );
    backends?.sort((a, b) => byText(a.address, b.address) || a.port - b.port);
  }
  return [...ports.values()].sort(
    (a, b) =>
      byText(a.service, b.service) || a.port - b.port || byText(a.protocol + a.family, b.protocol + b.family),
  );
}

function describeOptions({ balancing, affinitySeconds }: Port): string {
  const seconds: Record<string, number> = {
    'slow-start': balancing.slowStartSeconds,
    'drain-deadline': balancing.drainDeadlineSeconds,
  };
  const options = optionsInForce(balancing).map((name) =>
    seconds[name] ? `${name}=${seconds[name]}s` : name,
  );
  if (balancing.algorithm === 'random') options.unshift('random');
  if (affinitySeconds > 0) options.push(`affinity=${affinitySeconds}s`);
  return options.join();
}

function describeFrontend({ kind, address, port, policy }: Frontend): string {
  return `${kind === 'nodePort' ? `*:${port}` : address}${policy === 'Local' ? '(Local)' : ''}`;
}

function portRow(port: Port): Cell[] {
  const { cluster, local, sidelined } = port.backendCounts;
  return [
    port.service,
    `${port.port}/${port.protocol}`,
    port.frontends.map(describeFrontend).join() || NONE,
    cluster === 0 ? { text: '0', style: 'red' } : cluster,
    local,
    redUnlessZero(sidelined),
    describeOptions(port),
    port.connections,
    redUnlessZero(port.unanswered),
    redUnlessZero(port.turnedAway),
  ];
}

function describeState({ policies, sidelinedSeconds, slowStartSeconds }: Backend): Cell {
  if (policies.length === 0) return { text: 'no new flows', style: 'yellow' };
  if (sidelinedSeconds !== undefined)
    return { text: `sidelined, trial in ${sidelinedSeconds}s`, style: 'red' };
  return slowStartSeconds === undefined ? 'active' : `slow start, ${slowStartSeconds}s left`;
}

function backendRows({ service, port, protocol, backends = [] }: Port): Cell[][] {
  return backends.map((backend) => [
    service,
    `${port}/${protocol}`,
    formatEnd(backend),
    backend.onNode ? 'yes' : 'no',
    backend.policies.join() || NONE,
    backend.weight ?? '-',
    backend.connections ?? '-',
    describeState(backend),
  ]);
}

function render(ports: readonly Port[], view: View): string[] {
  const portHeading = [
    'SERVICE',
    'PORT',
    'FRONTENDS',
    'BACKENDS',
    'LOCAL',
    'SIDELINED',
    'BALANCING',
    'CONNECTIONS',
    'UNANSWERED',
    'TURNED-AWAY',
  ];
  const backendHeading = ['SERVICE', 'PORT', 'BACKEND', 'ON-NODE', 'POLICIES', 'WEIGHT', 'OPEN', 'STATE'];
  const problems = ports.flatMap(({ service, problems }) =>
    problems.map(({ message }) => `${service}: ${message}`),
  );
  const sections = [
    view === 'backends' ? [] : table([portHeading, ...ports.map(portRow)]),
    view === 'ports' ? [] : table([backendHeading, ...ports.flatMap(backendRows)]),
    [...new Set(problems)].map((line) => paint(line, 'yellow')),
  ];
  return sections.flatMap((lines) => (lines.length > 0 ? ['', ...lines] : [])).slice(1);
}

type View = 'ports' | 'backends' | 'both';

export async function printServices(
  pinDir: string,
  selection: ServiceSelection,
  backendsOnly: boolean,
  output: Format,
): Promise<void> {
  const view = backendsOnly ? 'backends' : selection.name === undefined ? 'ports' : 'both';
  const ports = await readPorts(openPinned(pinDir), selection, view !== 'ports');
  const agent = await viewAgent(pinDir);
  const problems = agent.state === 'running' ? agent.problems : [];
  const troubled = new Set(problems.map(({ namespace, name }) => `${namespace}/${name}`));
  for (const port of ports.filter(({ service }) => troubled.has(service))) {
    port.problems = problems
      .filter(({ namespace, name }) => `${namespace}/${name}` === port.service)
      .map(({ reason, message }) => ({ reason, message }));
  }
  if (agent.state !== 'running')
    process.stderr.write(`The agent is ${agent.state}, so this may be out of date.\n`);
  if (output === 'json') await writeLines([toJson(ports)]);
  else if (ports.length === 0) process.stderr.write('No Services found.\n');
  else await writeLines(render(ports, view));
}
