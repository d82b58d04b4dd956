// `veer services`: lists Service ports and their backends, a page at a time.
import { fullNameOf } from '../../compile/ids.js';
import { openPinned } from '../../dataplane/dataplane.js';
import { optionsInForce } from '../../model/balancing.js';
import { formatBackend, formatPorts } from '../../model/port-ranges.js';
import { paint, type Cell, type Format } from '../output/output.js';
import { serviceNamesIn } from '../state/pinned.js';
import { viewAgent } from '../state/agent-view.js';
import { EVIDENCE_HEADING, evidenceCells } from '../output/evidence.js';
import { NONE, redUnlessZero } from '../output/format.js';
import { writeJson, writeLines, writeTable } from '../output/list.js';
import { unknownServiceError, includesService, type ServiceSelection } from './selection.js';
import { byText, readPorts, type Backend, type Frontend, type Port } from './service-ports.js';

const PORTS_PER_PAGE = 4000;
const PORT_HEADING = [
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
  'REFUSED',
  'FAILING',
];
const BACKEND_HEADING = [
  'SERVICE',
  'PORT',
  'BACKEND',
  'ON-NODE',
  'POLICIES',
  'WEIGHT',
  'OPEN',
  'STATE',
  ...EVIDENCE_HEADING,
];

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

function describeFrontend({ kind, address, port, policy, forwarding, outside, ping }: Frontend): string {
  const marks = [
    policy === 'Local' && 'Local',
    forwarding !== 'masquerade' && forwarding,
    outside === 'in_ranges' && 'source-ranges',
    outside === 'closed' && 'closed',
    ping === 'answers' && 'ping',
  ].flatMap((mark) => (mark ? `(${mark})` : []));
  return `${kind === 'nodePort' ? `*:${port}` : address}${marks.join('')}`;
}

function describePort({ port, protocol, frontends }: Port): string {
  const ranges = frontends.filter(({ kind, lastPort }) => kind === 'clusterIP' && lastPort !== undefined);
  return `${ranges.map(formatPorts).join() || port}/${protocol}`;
}

function portRow(port: Port): Cell[] {
  const { cluster, local, sidelined, failing } = port.backendCounts;
  return [
    port.service,
    describePort(port),
    [...new Set(port.frontends.map(describeFrontend))].join() || NONE,
    cluster === 0 ? { text: '0', style: 'red' } : cluster,
    local,
    redUnlessZero(sidelined),
    describeOptions(port),
    port.connections,
    redUnlessZero(port.unanswered),
    redUnlessZero(port.turnedAway),
    redUnlessZero(port.refused),
    redUnlessZero(failing),
  ];
}

function describeState({ policies, sidelinedSeconds, slowStartSeconds, evidence }: Backend): Cell {
  if (policies.length === 0) return { text: 'no new flows', style: 'yellow' };
  if (sidelinedSeconds !== undefined)
    return { text: `sidelined, trial ${sidelinedSeconds ? `in ${sidelinedSeconds}s` : 'due'}`, style: 'red' };
  if (evidence?.failing) return { text: 'failing', style: 'red' };
  return slowStartSeconds === undefined ? 'active' : `slow start, ${slowStartSeconds}s left`;
}

function backendRows(port: Port): Cell[][] {
  return (port.backends ?? []).map((backend) => [
    port.service,
    describePort(port),
    formatBackend(backend),
    backend.onNode ? 'yes' : 'no',
    backend.policies.join() || NONE,
    backend.weight ?? '-',
    backend.connections ?? '-',
    describeState(backend),
    ...evidenceCells(backend.evidence),
  ]);
}

/** The selected ports' ids in the order of their names. A Service is never split between two pages. */
function pagesOf(names: ReadonlyMap<bigint, string>, selection: ServiceSelection): bigint[][] {
  const pages: bigint[][] = [[]];
  const selected = [...names].filter(([, name]) => includesService(selection, name));
  let previous;
  for (const [id, name] of selected.sort(([, a], [, b]) => byText(a, b))) {
    if (pages.at(-1)!.length >= PORTS_PER_PAGE && name !== previous) pages.push([]);
    pages.at(-1)!.push(id);
    previous = name;
  }
  return pages;
}

export async function printServices(
  pinDir: string,
  selection: ServiceSelection,
  backendsOnly: boolean,
  output: Format,
): Promise<void> {
  const dataplane = openPinned(pinDir);
  const names = serviceNamesIn(dataplane);
  const unknown = unknownServiceError(selection, names.values());
  if (unknown) throw unknown;
  const pages = pagesOf(names, selection);
  const agent = await viewAgent(pinDir);
  if (agent.state !== 'running')
    process.stderr.write(`The agent is ${agent.state}, so this may be out of date.\n`);
  const problems = (agent.state === 'running' ? agent.problems : [])
    .map((problem) => ({ service: fullNameOf(problem), reason: problem.reason, message: problem.message }))
    .filter(({ service }) => includesService(selection, service));

  const withBackends = backendsOnly || selection.name !== undefined;
  async function* read(): AsyncGenerator<Port[]> {
    for (const ids of pages) {
      const ports = await readPorts(dataplane, ids, withBackends);
      yield ports.map((port) =>
        Object.assign(port, { problems: problems.filter(({ service }) => service === port.service) }),
      );
    }
  }
  if (output === 'json') return writeJson(read());

  const hasPorts = !backendsOnly && (await writeTable(read(), PORT_HEADING, (port) => [portRow(port)]));
  if (hasPorts && withBackends) await writeLines(['']);
  const found = withBackends ? await writeTable(read(), BACKEND_HEADING, backendRows) : hasPorts;
  if (!found) process.stderr.write(`No ${withBackends ? 'backends' : 'Services'} found.\n`);
  if (problems.length > 0)
    await writeLines([
      '',
      ...problems.map(({ service, message }) => paint(`${service}: ${message}`, 'yellow')),
    ]);
}
