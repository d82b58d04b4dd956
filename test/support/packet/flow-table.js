// Reading a flow table from outside, and checking its records against its index.
import assert from 'node:assert/strict';
import { slotKey } from '../../../dist/dataplane/counters.js';
import * as layout from '../../../dist/layout/layout.generated.js';
import { scanMap } from '../../../dist/native/scan.js';

const { flowBucket, FlowFlag, flowPage, FlowPhase, flowRecord, FlowState, PageSize, StatusField } = layout;
const PHASES = Object.keys(FlowPhase).map((name) => name.toLowerCase());
const TUPLES = [FlowFlag.HAS_ORIGINAL, FlowFlag.HAS_INNER, FlowFlag.HAS_MASQUERADE, FlowFlag.HAS_SOCKET];
const SECOND = 1n << BigInt(StatusField.SECOND_SHIFT);

function* pagesOf(table) {
  let index = 0;
  for (const { count, values } of scanMap(table, 64)) {
    for (let at = 0; at < count; at++)
      yield [index++, values.subarray(at * flowPage.size, (at + 1) * flowPage.size)];
  }
}

function* flowsIn(index, page) {
  for (let row = 0; row < PageSize.FLOWS; row++) {
    const low = page.readUInt32LE(row * 8);
    if (!(low & (StatusField.PHASE_MASK | FlowState.LOCKED))) continue;
    const { flow, directions } = flowRecord.read(page, flowPage.offsets.records + row * flowRecord.size);
    const states = Object.keys(FlowState).filter((name) => low & FlowState[name]);
    yield {
      ...flow,
      requests: directions[0],
      replies: directions[1],
      place: index * PageSize.FLOWS + row,
      phase: PHASES[low & StatusField.PHASE_MASK],
      states: states.map((name) => name.toLowerCase()),
    };
  }
}

/** Every flow that has a place, also if its time is up. Phases and states are named in lower case. */
export function flowsOf(table) {
  const flows = [];
  for (const [index, page] of pagesOf(table)) flows.push(...flowsIn(index, page));
  return flows;
}

/** The flow that a client's packet matches, if any. */
export function flowOf(flows, { source, sourcePort, destination }) {
  return flows.find(
    (flow) =>
      flow.flags & FlowFlag.HAS_ORIGINAL &&
      flow.client === source &&
      flow.clientPort === sourcePort &&
      flow.frontend === destination,
  );
}

/** Moves a flow's last packet and its first into the past. For a table at rest. */
export function backdate(table, { place }, silence, age = silence) {
  const [key, row] = [slotKey(Math.floor(place / PageSize.FLOWS)), place % PageSize.FLOWS];
  const page = table.lookup(key);
  const status = page.readBigUInt64LE(row * 8) - BigInt(silence) * SECOND;
  page.writeBigUInt64LE(BigInt.asUintN(64, status), row * 8);
  const createdAt = flowPage.offsets.records + row * flowRecord.size + layout.flow.offsets.created;
  page.writeUInt32LE((page.readUInt32LE(createdAt) - age) >>> 0, createdAt);
  table.update(key, page);
}

export function clearTable(table) {
  const { maxEntries } = table.info();
  const keys = Buffer.concat(Array.from({ length: maxEntries }, (_, index) => slotKey(index)));
  table.updateBatch(keys, Buffer.alloc(maxEntries * flowPage.size));
}

/**
 * For a table at rest: no flow is locked, the index has one slot for each tuple and no other, and no two flows
 * send to a backend with the same tuple.
 */
export function audit(table) {
  const slotMask = 2 ** Math.ceil(Math.log2(table.info().maxEntries * PageSize.FLOWS)) - 1;
  const [slots, tuples, claimed] = [new Map(), new Map(), new Set()];
  const faults = [];
  let overflows = 0;
  for (const [index, page] of pagesOf(table)) {
    for (const flow of flowsIn(index, page)) {
      if (flow.states.includes('locked')) faults.push(`place ${flow.place} is locked`);
      tuples.set(flow.place, TUPLES.filter((flag) => flow.flags & flag).length);
      const sources = [
        flow.flags & FlowFlag.HAS_INNER && `${flow.client} ${flow.innerPort}`,
        flow.flags & FlowFlag.HAS_MASQUERADE && `${flow.masquerade} ${flow.masqueradePort}`,
      ];
      for (const source of new Set(sources.filter(Boolean))) {
        const tuple = `${flow.protocol} ${source} ${flow.backend} ${flow.backendPort}`;
        if (claimed.has(tuple)) faults.push(`two flows have ${tuple}`);
        claimed.add(tuple);
      }
    }
    for (let at = flowPage.offsets.buckets; at < flowPage.size; at += flowBucket.size) {
      overflows += page.readUInt32LE(at + flowBucket.offsets.overflow);
      for (let slot = 0; slot < PageSize.BUCKET_ENTRIES; slot++) {
        const word = page.readUInt32LE(at + slot * 4);
        if (word) slots.set(word & slotMask, (slots.get(word & slotMask) ?? 0) + 1);
      }
    }
  }
  for (const place of new Set([...slots.keys(), ...tuples.keys()])) {
    if (slots.get(place) !== tuples.get(place))
      faults.push(`place ${place} has ${tuples.get(place)} tuples and ${slots.get(place)} slots`);
  }
  if (tuples.size === 0 && overflows > 0) faults.push(`an empty index counts ${overflows} overflows`);
  assert.deepEqual(faults.slice(0, 3), []);
}
