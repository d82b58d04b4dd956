// Warns of the backends that fail this node's connections, and of other nodes whose backends are all silent.
import { readCalledBackends, type CalledBackend } from '../../dataplane/evidence.js';
import { formatBackend } from '../../model/port-ranges.js';
import { SAME_PORT } from '../../model/targets.js';
import { canonicalAddress } from '../../support/address.js';
import { groupBy } from '../../support/group.js';
import { counted, listOf } from '../../support/words.js';
import type { Records } from '../explain/data-source.js';
import { describeOnlyClient, describeRecent } from '../output/evidence.js';
import { warning, type Finding } from './finding.js';
import type { NodeFacts } from './node-facts.js';

const MAX_FINDINGS = 10;
/** One silent backend is more likely at fault than its node. */
const SILENT_ADDRESSES = 2;

/** The node of each backend address, where it is known. */
type NodeNames = ReadonlyMap<string, string>;

const isSilent = ({ evidence }: CalledBackend) => evidence.failing === 'unanswered';
const addressesOf = (backends: readonly CalledBackend[]) => [...new Set(backends.map((it) => it.address))];

function portOf({ servicePort: { service, port, protocol } }: CalledBackend): string {
  return `${service}:${port === SAME_PORT ? 'PORT' : port}${protocol === 'TCP' ? '' : `/${protocol.toLowerCase()}`}`;
}

function probeFor(backend: CalledBackend): string {
  const client = backend.evidence.recent?.onlyClient;
  const from = client === undefined || client === 'outside' ? 'CLIENT' : client;
  return `"kubectl veer probe --from ${from} ${portOf(backend)}", or "veer probe" on this node`;
}

/**
 * Returns the backends of one other node that show it to be unreachable, or none. Only those count that fell
 * silent after anything on that node last responded, and a backend elsewhere must have responded since.
 */
function silentNodeBackends(
  onNode: readonly CalledBackend[],
  all: readonly CalledBackend[],
): CalledBackend[] {
  const lastResponse = (backends: readonly CalledBackend[]) =>
    Math.min(...backends.map(({ evidence }) => evidence.recent?.respondedSecondsAgo ?? Infinity));
  const failedFor = ({ evidence }: CalledBackend) => evidence.recent?.failedForSeconds ?? Infinity;
  const quietFor = lastResponse(onNode);
  const silent = onNode.filter((backend) => isSilent(backend) && failedFor(backend) <= quietFor);
  const othersWork = lastResponse(all) < quietFor;
  if (!othersWork || addressesOf(silent).length < SILENT_ADDRESSES) return [];
  return onNode.filter(isSilent).sort((a, b) => failedFor(a) - failedFor(b));
}

function nodeFinding(node: string, silent: readonly CalledBackend[]): Finding {
  const services = [...new Set(silent.map(({ servicePort }) => servicePort.service))].sort();
  return warning(
    `no backend on ${node} answers this node, while backends elsewhere do:` +
      ` ${listOf(addressesOf(silent).sort())}, of ${listOf(services)}`,
    `see whether ${node} is down, or a firewall or NetworkPolicy blocks the way there, with ${probeFor(silent[0]!)}`,
  );
}

/** The backends all fail one Service port in the same way. */
function backendFinding([first, ...rest]: [CalledBackend, ...CalledBackend[]], nodes: NodeNames): Finding {
  const named = (backend: CalledBackend) =>
    formatBackend(backend) + (nodes.has(backend.address) ? ` on ${nodes.get(backend.address)}` : '');
  const recent = first.evidence.recent!;
  const client = describeOnlyClient(recent);
  const others = rest.map(named);
  const cause = isSilent(first)
    ? 'a NetworkPolicy may deny the client on purpose; if not, find where the packets are lost'
    : "check that the pod listens on the Service's targetPort, and that no rule rejects the client,";
  return warning(
    `${portOf(first)}: ${named(first)} ${describeRecent(recent)}` +
      (client ? `; the failures all came from ${client}` : '') +
      (others.length > 0 ? `; ${listOf(others)} ${others.length > 1 ? 'fail' : 'fails'} likewise` : ''),
    `${cause} with ${probeFor(first)}`,
  );
}

export function findingsOn(called: readonly CalledBackend[], nodes: NodeNames): Finding[] {
  const findings = [];
  const explained = new Set<CalledBackend>();
  const inOrder = called.toSorted((a, b) => (portOf(a) + a.address < portOf(b) + b.address ? -1 : 1));
  const remote = inOrder.filter(({ onNode, address }) => !onNode && nodes.has(address));
  for (const onNode of groupBy(remote, ({ address }) => nodes.get(address)!)) {
    const silent = silentNodeBackends(onNode, called);
    if (silent.length > 0) findings.push(nodeFinding(nodes.get(onNode[0].address)!, silent));
    for (const backend of silent) explained.add(backend);
  }
  const failing = inOrder.filter((backend) => backend.evidence.failing && !explained.has(backend));
  for (const backends of groupBy(failing, (it) => `${portOf(it)} ${it.evidence.failing}`))
    findings.push(backendFinding(backends, nodes));
  if (findings.length <= MAX_FINDINGS) return findings;
  const more = counted(
    findings.length - MAX_FINDINGS,
    'more Service port or node has',
    'more Service ports or nodes have',
  );
  return [
    ...findings.slice(0, MAX_FINDINGS),
    warning(`${more} failing backends`, 'list them with "veer top --count=1"'),
  ];
}

/** Only the agent knows where the endpoints run. Without it, the findings name no nodes. */
async function nodesOf(backends: readonly CalledBackend[], facts: NodeFacts): Promise<NodeNames> {
  const nodes = new Map<string, string>();
  if (!facts.status) return nodes;
  for (const ofService of groupBy(backends, ({ servicePort }) => servicePort.service)) {
    const { service } = ofService[0].servicePort;
    const wanted = new Set(addressesOf(ofService));
    const records = await facts.ask<Records>({ command: 'records', service });
    for (const { address, nodeName } of records?.slices.flatMap(({ endpoints }) => endpoints) ?? []) {
      const canonical = canonicalAddress(address);
      if (nodeName && canonical && wanted.has(canonical)) nodes.set(canonical, nodeName);
    }
  }
  return nodes;
}

export async function* checkBackends(facts: NodeFacts): AsyncGenerator<Finding> {
  const called = (await readCalledBackends(facts.dataplane)).filter(({ evidence }) => evidence.recent);
  const failing = called.filter(({ evidence }) => evidence.failing);
  // The backends that work are needed only to tell whether a whole node is silent.
  const located = addressesOf(failing.filter(isSilent)).length >= SILENT_ADDRESSES ? called : failing;
  yield* findingsOn(called, await nodesOf(located, facts));
}
