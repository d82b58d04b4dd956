// Reading a flow table from outside, and checking it against its budgets.
import assert from 'node:assert/strict';
import { flowKey, FlowRole, FlowState, flowUsage, flowValue } from '../../dist/dataplane/layout.generated.js';
import { FIRST_SLOT } from '../../dist/dataplane/pins.js';
import { scanMap } from '../../dist/native/scan.js';

/** Every entry, with its `key` and the names of its `states` in lower case. */
export function entriesOf(table) {
  const entries = [];
  for (const { count, keys, values } of scanMap(table)) {
    for (let index = 0; index < count; index++) {
      const { entry } = flowValue.read(values, index * flowValue.size);
      const states = Object.keys(FlowState).filter((name) => entry.status & BigInt(FlowState[name]));
      const key = flowKey.read(keys, index * flowKey.size);
      entries.push({ ...entry, key, states: states.map((name) => name.toLowerCase()) });
    }
  }
  return entries;
}

export const isHead = ({ role }) => role === FlowRole.HEAD;

export function countEntries(table) {
  let total = 0;
  for (const { count } of scanMap(table)) total += count;
  return total;
}

/** Unlike the agent's reading, this does not hide a budget that went below zero. */
export function usageOf(dataplane) {
  const { flows, halfOpen } = flowUsage.read(dataplane.map('flow_usage').lookup(FIRST_SLOT), 0);
  return { flows: Number(flows), halfOpen: Number(halfOpen) };
}

/** For a table at rest: each entry has its head, each head its reply, and both budgets count exactly the heads. */
export function audit(dataplane, entries) {
  const heads = entries.filter(isHead);
  const idsOf = (some) => new Set(some.map(({ id }) => id));
  const [headIds, replyIds] = [idsOf(heads), idsOf(entries.filter(({ role }) => role === FlowRole.REPLY))];
  const halfOpen = heads.filter(({ states }) => !states.includes('established') && !states.includes('reset'));
  assert.deepEqual(
    {
      ...usageOf(dataplane),
      orphans: entries.filter(({ id }) => !headIds.has(id) || !replyIds.has(id)).slice(0, 3),
    },
    { flows: heads.length, halfOpen: halfOpen.length, orphans: [] },
  );
}
