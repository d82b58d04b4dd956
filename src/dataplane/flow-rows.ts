// Reads flows from a table's pages, without decoding those that the caller passes over.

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
/** Of the second in the status word's high half. */
const SECOND_SHIFT = StatusField.SECOND_SHIFT - 32;

export interface FlowRow {
  /** Counted from the start of its chunk. */
  readonly page: number;
  readonly phase: FlowPhase;
  /** FlowState bits. */
  readonly state: number;
  /** Tells sources apart, as the programs do for their shares. */
  readonly source: number;
  readonly idleSeconds: number;
  /** A struct flow_record, valid until the next chunk. */
  readonly record: Buffer;
}

export const isClosed = ({ phase }: FlowRow): boolean => phase <= FlowPhase.TIME_WAIT;

/** The clock of every time in a map. */
export function mapSeconds(): number {
  return Number(addon().monotonicNs() / 1_000_000_000n);
}

function* rowsIn(pages: Buffer, timeouts: readonly number[], now: number): Generator<FlowRow> {
  for (let page = 0; page < pages.length; page += flowPage.size) {
    for (let row = 0; row < PageSize.FLOWS; row++) {
      const state = pages.readUInt32LE(page + row * STATUS_BYTES);
      const phase = (state & StatusField.PHASE_MASK) as FlowPhase;
      if (phase === FlowPhase.FREE || state & FlowState.LOCKED) continue;
      const high = pages.readUInt32LE(page + row * STATUS_BYTES + 4);
      const idleSeconds = Math.max(0, ((now - (high >>> SECOND_SHIFT)) << SECOND_SHIFT) >> SECOND_SHIFT);
      if (idleSeconds > timeouts[phase]!) continue;
      const source =
        ((state >>> StatusField.SOURCE_SHIFT) | (high << (32 - StatusField.SOURCE_SHIFT))) & 0xffff;
      const at = page + flowPage.offsets.records + row * flowRecord.size;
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

/** The flows whose time is not up, in chunks between which the caller may pause. */
export function* scanFlows(
  table: BpfMap,
  timeouts: readonly number[],
): Generator<{ pages: number; rows: Generator<FlowRow> }> {
  for (const { count, values } of scanMap(table, PAGES_PER_CHUNK))
    yield { pages: count, rows: rowsIn(values, timeouts, mapSeconds()) };
}
