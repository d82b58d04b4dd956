// `veer flows`: streams the flow table, in constant memory.
import { openPinned } from '../../dataplane/dataplane.js';
import { mapSeconds, scanFlows, type ScannedFlow } from '../../dataplane/flow-scan.js';
import { openFlowTables, readTimeouts } from '../../dataplane/flow-tables.js';
import {
  Direction,
  flow as flowCodec,
  FlowFlag,
  FlowPath,
  FlowPhase,
  flowRecord,
  FlowState,
  type Flow as StoredFlow,
} from '../../layout/layout.generated.js';
import { PinDirectory } from '../../dataplane/pins.js';
import { protocolName } from '../../dataplane/service-counters.js';
import type { BpfMap } from '../../native/addon.js';
import { mappedPrefixLength } from '../../compile/source-ranges.js';
import { ADDRESS_BYTES, writeAddress } from '../../support/address.js';
import { nameOf } from '../state/enums.js';
import { type Format } from '../output/output.js';
import { serviceNamesIn } from '../state/pinned.js';
import { writeJson, writeTable } from '../output/list.js';
import { HEADING, rowOf, type Flow, type State } from './flows-view.js';
import {
  unknownServiceError,
  includesService,
  type EndSelection,
  type ServiceSelection,
} from './selection.js';

const FLOWS_PER_WRITE = 500;

export interface FlowFilter extends ServiceSelection, EndSelection {
  readonly states?: readonly string[];
  readonly limit?: number;
}

function stateOf({ phase, state }: ScannedFlow): State {
  if (phase === FlowPhase.RESET || phase === FlowPhase.CUT) return 'reset';
  if (phase === FlowPhase.TIME_WAIT) return 'closed';
  if (state & (FlowState.CLIENT_FIN | FlowState.BACKEND_FIN)) return 'closing';
  if (phase >= FlowPhase.UDP_ANSWERED) return 'established';
  return phase === FlowPhase.SYN_RECEIVED ? 'answered' : 'unanswered';
}

/** A tunnelled flow keeps the other node's address in `masquerade`. */
const isMasqueraded = (flags: number) =>
  (flags & (FlowFlag.HAS_MASQUERADE | FlowFlag.TUNNELLED)) === FlowFlag.HAS_MASQUERADE;

function tunnelOf({ flags, path, masquerade }: StoredFlow): Flow['tunnel'] {
  if (!(flags & FlowFlag.TUNNELLED)) return undefined;
  const end = path === FlowPath.TUNNEL ? 'entry' : 'backend';
  return { end, peer: masquerade, directReturn: (flags & FlowFlag.DIRECT_RETURN) !== 0 };
}

/**
 * Matches a flow if any of its addresses and ports is selected. It compares bytes, because decoding a million
 * flows is slow.
 */
function endMatcher({ address, port }: EndSelection): (record: Buffer) => boolean {
  const network = Buffer.alloc(ADDRESS_BYTES);
  if (address) writeAddress(network, 0, address.address);
  const bits = address ? mappedPrefixLength(address) : 0;
  const matches = (record: Buffer, addressAt: number, portAt: number): boolean => {
    if (port !== undefined && record.readUInt16BE(portAt) !== port) return false;
    for (let byte = 0; byte * 8 < bits; byte++)
      if ((record[addressAt + byte]! ^ network[byte]!) >> Math.max(0, byte * 8 + 8 - bits)) return false;
    return true;
  };
  const at = flowCodec.offsets;
  return (record) =>
    matches(record, at.client, at.clientPort) ||
    matches(record, at.frontend, at.frontendPort) ||
    matches(record, at.backend, at.backendPort) ||
    (isMasqueraded(record.readUInt32LE(at.flags))
      ? matches(record, at.masquerade, at.masqueradePort)
      : matches(record, at.client, at.innerPort));
}

function flowOf(entry: ScannedFlow, service: string | undefined): Flow {
  const { flow, directions } = flowRecord.read(entry.record, 0);
  const seen = isMasqueraded(flow.flags)
    ? { address: flow.masquerade, port: flow.masqueradePort }
    : { address: flow.client, port: flow.innerPort };
  return {
    service,
    protocol: protocolName(flow.protocol),
    client: { address: flow.client, port: flow.clientPort },
    frontend: { address: flow.frontend, port: flow.frontendPort },
    backend: { address: flow.backend, port: flow.backendPort },
    snat: seen.address === flow.client && seen.port === flow.clientPort ? undefined : seen,
    state: stateOf(entry),
    path: flow.flags & FlowFlag.VIA_CONNTRACK ? 'conntrack' : nameOf(FlowPath, flow.path),
    tunnel: tunnelOf(flow),
    declined: flow.flags & FlowFlag.DECLINED ? true : undefined,
    shortcut: (entry.state & FlowState.SHORTCUT) !== 0,
    bytesToBackend: Number(directions[Direction.REQUESTS]!.bytes),
    bytesFromBackend: Number(directions[Direction.REPLIES]!.bytes),
    ageSeconds: Math.max(0, mapSeconds() - flow.created),
    idleSeconds: entry.idleSeconds,
  };
}

function* flowsIn(
  tables: readonly BpfMap[],
  timeouts: readonly number[],
  names: ReadonlyMap<bigint, string>,
  filter: FlowFilter,
): Generator<Flow> {
  const isWanted = endMatcher(filter);
  for (const table of tables) {
    for (const chunk of scanFlows(table, timeouts)) {
      for (const entry of chunk.flows) {
        const service = names.get(entry.record.readBigUInt64LE(flowCodec.offsets.serviceId));
        if (!includesService(filter, service ?? '')) continue;
        if (filter.states?.includes(stateOf(entry)) === false) continue;
        if (isWanted(entry.record)) yield flowOf(entry, service);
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

export async function printFlows(pinDir: string, filter: FlowFilter, output: Format): Promise<void> {
  const dataplane = openPinned(pinDir);
  const names = serviceNamesIn(dataplane);
  const unknown = unknownServiceError(filter, names.values());
  if (unknown) throw unknown;
  const tables = openFlowTables(new PinDirectory(pinDir));
  const batches = inBatches(flowsIn(tables, readTimeouts(dataplane), names, filter), filter.limit);
  if (output === 'json') await writeJson(batches);
  else if (!(await writeTable(batches, HEADING, (flow) => [rowOf(flow)])))
    process.stderr.write('No flows found.\n');
}
