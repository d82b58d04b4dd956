// Scans the pages of a flow table. Records are not decoded, so the flows that the caller skips cost little.

import { addon, type BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import {
  FlowPhase,
  flowPage,
  flowRecord,
  FlowState,
  PageSize,
  StatusField,
} from '../layout/layout.generated.js';

const PAGES_PER_CHUNK = 64;
const STATUS_BYTES = 8;
/** The position of the last packet's second within the high half of the status word. */
const SECOND_SHIFT = StatusField.SECOND_SHIFT - 32;

export interface ScannedFlow {
  /** The index of the flow's page within its chunk. */
  readonly page: number;
  readonly phase: FlowPhase;
  /** FlowState bits. */
  readonly state: number;
  /** The tag by which the programs count a source's share of the table. */
  readonly source: number;
  readonly idleSeconds: number;
  /** A struct flow_record, valid until the next chunk. */
  readonly record: Buffer;
}

export const isClosed = ({ phase }: ScannedFlow): boolean => phase <= FlowPhase.TIME_WAIT;

/** The current second on the monotonic clock, which all times in the maps use. */
export function mapSeconds(): number {
  return Number(addon().monotonicNs() / 1_000_000_000n);
}

function* flowsIn(pages: Buffer, timeouts: readonly number[], now: number): Generator<ScannedFlow> {
  for (let page = 0; page < pages.length; page += flowPage.size) {
    for (let slot = 0; slot < PageSize.FLOWS; slot++) {
      const state = pages.readUInt32LE(page + slot * STATUS_BYTES);
      const phase = (state & StatusField.PHASE_MASK) as FlowPhase;
      if (phase === FlowPhase.FREE || state & FlowState.LOCKED) continue;
      const high = pages.readUInt32LE(page + slot * STATUS_BYTES + 4);
      const idleSeconds = Math.max(0, ((now - (high >>> SECOND_SHIFT)) << SECOND_SHIFT) >> SECOND_SHIFT);
      if (idleSeconds > timeouts[phase]!) continue;
      const source =
        ((state >>> StatusField.SOURCE_SHIFT) | (high << (32 - StatusField.SOURCE_SHIFT))) & 0xffff;
      const at = page + flowPage.offsets.records + slot * flowRecord.size;
      yield {
        page: page / flowPage.size,
        phase,
        state,
        source,
        idleSeconds,
        record: pages.subarray(at, at + flowRecord.size),
      };
    }
  }
}

/** Yields the flows that have not expired, in chunks between which the caller may pause. */
export function* scanFlows(
  table: BpfMap,
  timeouts: readonly number[],
): Generator<{ pages: number; flows: Generator<ScannedFlow> }> {
  for (const { count, values } of scanMap(table, PAGES_PER_CHUNK))
    yield { pages: count, flows: flowsIn(values, timeouts, mapSeconds()) };
}
