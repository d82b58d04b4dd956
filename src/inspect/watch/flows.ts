// `veer flows`: streams the flow table, in constant memory.
import { openPinned } from '../../dataplane/dataplane.js';
import {
  EntryFlag,
  flowEntry,
  flowKey,
  FlowPath,
  FlowRole,
  FlowState,
  type FlowEntry,
  type FlowKey,
} from '../../dataplane/layout.generated.js';
import { PREVIOUS_PIN } from '../../dataplane/flow-move.js';
import { Pins } from '../../dataplane/pins.js';
import { protocolName } from '../../dataplane/service-counters.js';
import type { BpfMap } from '../../native/addon.js';
import { scanMap } from '../../native/scan.js';
import type { AddressPort } from '../../support/address.js';
import { table, toJson, type Cell, type Format } from '../output.js';
import { serviceNamesIn } from '../pinned.js';
import { formatAge, formatBytes, formatEnd, mapSeconds, nameOf, NONE, writeLines } from './format.js';
import {
  absenceOf,
  includesEnd,
  includesService,
  type EndSelection,
  type ServiceSelection,
} from './selection.js';

const FLOWS_PER_WRITE = 500;
const HEADING = [
  'SERVICE',
  'PROTO',
  'CLIENT',
  'FRONTEND',
  'BACKEND',
  'SNAT',
  'STATE',
  'PATH',
  'SHORTCUT',
  'SENT',
  'RECEIVED',
  'AGE',
  'IDLE',
];

export type State = 'unanswered' | 'answered' | 'established' | 'closing' | 'closed' | 'reset';

export interface FlowFilter extends ServiceSelection, EndSelection {
  readonly states?: readonly string[];
  readonly limit?: number;
}

interface Flow {
  /** Undefined for a connection that only had to give way to a Service's. */
  readonly service: string | undefined;
  readonly protocol: string;
  readonly client: AddressPort;
  readonly frontend: AddressPort;
  readonly backend: AddressPort;
  /** The source that veer gives the flow, where that is not the client's. */
  readonly snat: AddressPort | undefined;
  readonly state: State;
  readonly path: string;
  readonly shortcut: boolean;
  readonly bytesToBackend: number;
  readonly bytesFromBackend: number;
  readonly ageSeconds: number;
  readonly idleSeconds: number;
}

function stateOf(status: number): State {
  const fins = FlowState.CLIENT_FIN | FlowState.BACKEND_FIN;
  if (status & (FlowState.RESET | FlowState.CUT)) return 'reset';
  if ((status & fins) === fins || status & FlowState.REMOVED) return 'closed';
  if (status & fins) return 'closing';
  if (status & FlowState.ESTABLISHED) return 'established';
  return status & FlowState.ANSWERED ? 'answered' : 'unanswered';
}

/** The key of the entry that matches the answers to what a head sends. */
function replyKeyOf(to: Buffer): Buffer {
  const { source, destination, sourcePort, destinationPort } = flowKey.offsets;
  const key = Buffer.from(to);
  to.copy(key, source, destination, destination + 16);
  to.copy(key, destination, source, source + 16);
  to.copy(key, sourcePort, destinationPort, destinationPort + 2);
  to.copy(key, destinationPort, sourcePort, sourcePort + 2);
  return key;
}

function ownEntry(tables: readonly BpfMap[], key: Buffer, id: number): FlowEntry | undefined {
  for (const map of tables) {
    const value = map.lookup(key);
    if (value?.readUInt32LE(flowEntry.offsets.id) === id) return flowEntry.read(value, 0);
  }
  return undefined;
}

function flowOf(tables: readonly BpfMap[], key: FlowKey, value: Buffer, service: string | undefined): Flow {
  const head = flowEntry.read(value, 0);
  const to = value.subarray(flowEntry.offsets.to, flowEntry.offsets.to + flowKey.size);
  const reply = ownEntry(tables, replyKeyOf(to), head.id);
  const pair = head.flags & EntryFlag.HAS_SNAT_PAIR ? ownEntry(tables, to, head.id) : undefined;
  const pairPort = Number(((pair?.status ?? 0n) >> 16n) & 0xffffn);
  const seen =
    pair && pairPort
      ? { address: pair.to.source, port: pairPort }
      : { address: head.to.source, port: head.to.sourcePort };
  const now = mapSeconds();
  return {
    service,
    protocol: protocolName(key.protocol),
    client: { address: key.source, port: key.sourcePort },
    frontend: { address: key.destination, port: key.destinationPort },
    backend: { address: head.to.destination, port: head.to.destinationPort },
    snat: seen.address === key.source && seen.port === key.sourcePort ? undefined : seen,
    state: stateOf(Number(head.status & 0xffffn)),
    path: nameOf(FlowPath, head.path),
    shortcut: (head.flags & EntryFlag.SHORTCUT) !== 0,
    bytesToBackend: Number(head.bytes),
    bytesFromBackend: Number(reply?.bytes ?? 0),
    ageSeconds: Math.max(0, now - head.created),
    idleSeconds: Math.max(0, now - Math.max(head.lastSeen, reply?.lastSeen ?? 0)),
  };
}

function* flowsIn(
  tables: readonly BpfMap[],
  names: ReadonlyMap<bigint, string>,
  filter: FlowFilter,
): Generator<Flow> {
  const { role, serviceId, status } = flowEntry.offsets;
  for (const map of tables) {
    const { valueBytes } = map.info();
    for (const { count, keys, values } of scanMap(map)) {
      for (let index = 0; index < count; index++) {
        const at = index * valueBytes;
        if (values[at + role] !== FlowRole.HEAD) continue;
        const service = names.get(values.readBigUInt64LE(at + serviceId));
        if (!includesService(filter, service ?? '')) continue;
        if (filter.states?.includes(stateOf(values.readUInt16LE(at + status))) === false) continue;
        const flow = flowOf(tables, flowKey.read(keys, index * flowKey.size), values.subarray(at), service);
        if (
          [flow.client, flow.frontend, flow.backend, flow.snat].some((end) => end && includesEnd(filter, end))
        )
          yield flow;
      }
    }
  }
}

function* inBatches(flows: Iterable<Flow>, limit = Infinity): Generator<Flow[]> {
  let batch: Flow[] = [];
  let taken = 0;
  for (const flow of flows) {
    if (batch.push(flow) === FLOWS_PER_WRITE) {
      yield batch;
      batch = [];
    }
    if (++taken >= limit) break;
  }
  if (batch.length > 0) yield batch;
}

function rowOf(flow: Flow): Cell[] {
  return [
    flow.service ?? NONE,
    flow.protocol,
    ...[flow.client, flow.frontend, flow.backend, flow.snat].map(formatEnd),
    flow.state === 'unanswered' ? { text: flow.state, style: 'yellow' } : flow.state,
    flow.path,
    flow.shortcut ? 'yes' : 'no',
    ...[flow.bytesToBackend, flow.bytesFromBackend].map(formatBytes),
    ...[flow.ageSeconds, flow.idleSeconds].map(formatAge),
  ];
}

async function writeTable(batches: Iterable<Flow[]>): Promise<void> {
  const widths: number[] = [];
  for (const batch of batches)
    await writeLines(table([...(widths.length === 0 ? [HEADING] : []), ...batch.map(rowOf)], widths));
  if (widths.length === 0) process.stderr.write('No flows found.\n');
}

/** One array, with a flow on each line. */
async function writeJson(batches: Iterable<Flow[]>): Promise<void> {
  let last: string | undefined;
  await writeLines(['[']);
  for (const batch of batches) {
    const lines = [...(last === undefined ? [] : [last]), ...batch.map((flow) => toJson(flow, 0))];
    last = lines.pop();
    await writeLines(lines.map((line) => `${line},`));
  }
  await writeLines(last === undefined ? [']'] : [last, ']']);
}

export async function printFlows(pinDir: string, filter: FlowFilter, output: Format): Promise<void> {
  const dataplane = openPinned(pinDir);
  const names = serviceNamesIn(dataplane);
  const absence = absenceOf(filter, names.values());
  if (absence) throw absence;
  // During a resize flows move from the previous table to the current one, so this order misses none.
  const tables = [new Pins(pinDir).openMap(PREVIOUS_PIN) ?? [], dataplane.map('flows')].flat();
  await (output === 'json' ? writeJson : writeTable)(inBatches(flowsIn(tables, names, filter), filter.limit));
}
