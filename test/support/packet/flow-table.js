// Reads a flow table from user space, and checks its records against its index.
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
  for (let position = 0; position < PageSize.FLOWS; position++) {
    const low = page.readUInt32LE(position * 8);
    if (!(low & (StatusField.PHASE_MASK | FlowState.LOCKED))) continue;
    const { flow, directions } = flowRecord.read(page, flowPage.offsets.records + position * flowRecord.size);
    const states = Object.keys(FlowState).filter((name) => low & FlowState[name]);
    yield {
      ...flow,
      requests: directions[0],
      replies: directions[1],
      slot: index * PageSize.FLOWS + position,
      phase: PHASES[low & StatusField.PHASE_MASK],
      states: states.map((name) => name.toLowerCase()),
    };
  }
}

/** Every flow that occupies a slot, even if it has expired. Phases and states are named in lower case. */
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

/**
 * Moves the time of a flow's last packet back by `silence` seconds, and its creation by `age` seconds.
 * No program may run meanwhile, because the whole page is rewritten.
 */
export function backdate(table, { slot }, silence, age = silence) {
  const [key, position] = [slotKey(Math.floor(slot / PageSize.FLOWS)), slot % PageSize.FLOWS];
  const page = table.lookup(key);
  const status = page.readBigUInt64LE(position * 8) - BigInt(silence) * SECOND;
  page.writeBigUInt64LE(BigInt.asUintN(64, status), position * 8);
  const createdAt = flowPage.offsets.records + position * flowRecord.size + layout.flow.offsets.created;
  page.writeUInt32LE((page.readUInt32LE(createdAt) - age) >>> 0, createdAt);
  table.update(key, page);
}

export function clearTable(table) {
  const { maxEntries } = table.info();
  const keys = Buffer.concat(Array.from({ length: maxEntries }, (_, index) => slotKey(index)));
  table.updateBatch(keys, Buffer.alloc(maxEntries * flowPage.size));
}

/**
 * Asserts that no flow is locked, that the index has exactly one entry for each tuple, and that no two flows
 * reach a backend with the same tuple. No program may change the table meanwhile.
 */
export function audit(table) {
  const slotMask = 2 ** Math.ceil(Math.log2(table.info().maxEntries * PageSize.FLOWS)) - 1;
  // Both maps count by slot.
  const [indexEntries, tuples, reserved] = [new Map(), new Map(), new Set()];
  const faults = [];
  let overflows = 0;
  for (const [index, page] of pagesOf(table)) {
    for (const flow of flowsIn(index, page)) {
      if (flow.states.includes('locked')) faults.push(`slot ${flow.slot} is locked`);
      tuples.set(flow.slot, TUPLES.filter((flag) => flow.flags & flag).length);
      const sources = [
        flow.flags & FlowFlag.HAS_INNER && `${flow.client} ${flow.innerPort}`,
        flow.flags & FlowFlag.HAS_MASQUERADE && `${flow.masquerade} ${flow.masqueradePort}`,
      ];
      for (const source of new Set(sources.filter(Boolean))) {
        const tuple = `${flow.protocol} ${source} ${flow.backend} ${flow.backendPort}`;
        if (reserved.has(tuple)) faults.push(`two flows have ${tuple}`);
        reserved.add(tuple);
      }
    }
    for (let at = flowPage.offsets.buckets; at < flowPage.size; at += flowBucket.size) {
      overflows += page.readUInt32LE(at + flowBucket.offsets.overflow);
      for (let entry = 0; entry < PageSize.BUCKET_ENTRIES; entry++) {
        const word = page.readUInt32LE(at + entry * 4);
        if (word) indexEntries.set(word & slotMask, (indexEntries.get(word & slotMask) ?? 0) + 1);
      }
    }
  }
  for (const slot of new Set([...indexEntries.keys(), ...tuples.keys()])) {
    if (indexEntries.get(slot) !== tuples.get(slot))
      faults.push(`slot ${slot} has ${tuples.get(slot)} tuples and ${indexEntries.get(slot)} index entries`);
  }
  if (tuples.size === 0 && overflows > 0) faults.push(`an empty index counts ${overflows} overflows`);
  assert.deepEqual(faults.slice(0, 3), []);
}
