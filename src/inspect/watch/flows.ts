// `veer flows`: streams the flow table, in constant memory.
import { openPinned } from '../../dataplane/dataplane.js';
import {
  EntryFlag,
  flowEntry,
  flowKey,
  FlowPath,
  FlowRole,
  FlowState,
  type FlowKey,
} from '../../dataplane/layout.generated.js';
import { PREVIOUS_PIN } from '../../dataplane/flow-move.js';
import { Pins } from '../../dataplane/pins.js';
import { protocolName } from '../../dataplane/service-counters.js';
import type { BpfMap } from '../../native/addon.js';
import { scanMap } from '../../native/scan.js';
import { mappedPrefixLength } from '../../compile/compile.js';
import { ADDRESS_BYTES, writeAddress, type AddressPort } from '../../support/address.js';
import { nameOf } from '../enums.js';
import { type Cell, type Format } from '../output.js';
import { serviceNamesIn } from '../pinned.js';
import { formatAge, formatBytes, formatEnd, mapSeconds, NONE } from './format.js';
import { writeJson, writeTable } from './list.js';
import { absenceOf, includesService, type EndSelection, type ServiceSelection } from './selection.js';

const FLOWS_PER_WRITE = 500;
const STATUS_PORT_BYTE = 2;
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
  to.copy(key, source, destination, destination + ADDRESS_BYTES);
  to.copy(key, destination, source, source + ADDRESS_BYTES);
  to.copy(key, sourcePort, destinationPort, destinationPort + 2);
  to.copy(key, destinationPort, sourcePort, sourcePort + 2);
  return key;
}

function ownValue(tables: readonly BpfMap[], key: Buffer, head: Buffer): Buffer | undefined {
  const { id } = flowEntry.offsets;
  for (const map of tables) {
    const value = map.lookup(key);
    if (value?.readUInt32LE(id) === head.readUInt32LE(id)) return value;
  }
  return undefined;
}

function targetOf(value: Buffer): Buffer {
  return value.subarray(flowEntry.offsets.to, flowEntry.offsets.to + flowKey.size);
}

/** The tuple with which a head's packets leave veer. A SNAT entry has its port in its status word. */
function finalTupleOf(tables: readonly BpfMap[], head: Buffer): Buffer {
  const { flags, status } = flowEntry.offsets;
  const snat =
    head.readUInt16LE(flags) & EntryFlag.HAS_SNAT_PAIR ? ownValue(tables, targetOf(head), head) : undefined;
  const port = snat?.readUInt16BE(status + STATUS_PORT_BYTE);
  if (!snat || !port) return targetOf(head);
  targetOf(snat).writeUInt16BE(port, flowKey.offsets.sourcePort);
  return targetOf(snat);
}

/** Whether either end of a tuple is wanted. It compares bytes, since decoding a million flows is slow. */
function tupleMatcher({ address, port }: EndSelection): (tuple: Buffer) => boolean {
  const network = Buffer.alloc(ADDRESS_BYTES);
  if (address) writeAddress(network, 0, address.address);
  const bits = address ? mappedPrefixLength(address) : 0;
  const matches = (tuple: Buffer, addressAt: number, portAt: number): boolean => {
    if (port !== undefined && tuple.readUInt16BE(portAt) !== port) return false;
    for (let byte = 0; byte * 8 < bits; byte++)
      if ((tuple[addressAt + byte]! ^ network[byte]!) >> Math.max(0, byte * 8 + 8 - bits)) return false;
    return true;
  };
  const { source, sourcePort, destination, destinationPort } = flowKey.offsets;
  return (tuple) => matches(tuple, source, sourcePort) || matches(tuple, destination, destinationPort);
}

function flowOf(
  tables: readonly BpfMap[],
  key: FlowKey,
  value: Buffer,
  final: FlowKey,
  service: string | undefined,
): Flow {
  const head = flowEntry.read(value, 0);
  const replyValue = ownValue(tables, replyKeyOf(targetOf(value)), value);
  const reply = replyValue && flowEntry.read(replyValue, 0);
  const seen = { address: final.source, port: final.sourcePort };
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
  const isWanted = tupleMatcher(filter);
  for (const map of tables) {
    const { valueBytes } = map.info();
    for (const { count, keys, values } of scanMap(map)) {
      for (let index = 0; index < count; index++) {
        const at = index * valueBytes;
        if (values[at + role] !== FlowRole.HEAD) continue;
        const service = names.get(values.readBigUInt64LE(at + serviceId));
        if (!includesService(filter, service ?? '')) continue;
        if (filter.states?.includes(stateOf(values.readUInt16LE(at + status))) === false) continue;
        const key = keys.subarray(index * flowKey.size);
        const value = values.subarray(at);
        const final = finalTupleOf(tables, value);
        if (isWanted(key) || isWanted(final))
          yield flowOf(tables, flowKey.read(key, 0), value, flowKey.read(final, 0), service);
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

export async function printFlows(pinDir: string, filter: FlowFilter, output: Format): Promise<void> {
  const dataplane = openPinned(pinDir);
  const names = serviceNamesIn(dataplane);
  const absence = absenceOf(filter, names.values());
  if (absence) throw absence;
  // During a resize flows move from the previous table to the current one, so this order misses none.
  const tables = [new Pins(pinDir).openMap(PREVIOUS_PIN) ?? [], dataplane.map('flows')].flat();
  const batches = inBatches(flowsIn(tables, names, filter), filter.limit);
  if (output === 'json') await writeJson(batches);
  else if (!(await writeTable(batches, HEADING, (flow) => [rowOf(flow)])))
    process.stderr.write('No flows found.\n');
}
