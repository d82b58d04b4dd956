// Helpers that get a connection onto a shortcut or under a cached verdict.
import assert from 'node:assert/strict';
import { readEvent } from '../../dist/dataplane/counters.js';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import { Event } from '../../dist/layout/layout.generated.js';
import { until } from './wait.js';

export const CHUNK = 100_000;
/** Longer than any cached next hop lasts. */
export const OUTLAST_MS = 260;

export const eventCount = (node, event) => node.metric('veer_events_total', { event });

export async function exchange(connection, size = CHUNK) {
  assert.equal(typeof (await connection.check({ size, timeout: 10_000 })), 'object');
}

/** Keeps a connection busy until `node` has sent a few hundred of its packets by the shortcut. */
export async function speedUp(connection, node, size) {
  const before = await eventCount(node, 'shortcut_taken');
  await until('packets take the shortcut', async () => {
    for (let round = 0; round < 10; round++) await exchange(connection, size);
    return (await eventCount(node, 'shortcut_taken')) > before + 200;
  });
}

/** How many untracked flows have opened on a node. The count comes from the pins, so it is quick and needs no agent. */
export function untrackedFlows(node) {
  const pinned = openPinned(node.pinDir);
  try {
    return Number(readEvent(pinned, Event.UNTRACKED_FLOW_OPENED));
  } finally {
    pinned.close();
  }
}

/** Opens connections until one begins under a cached verdict, and gives that one. Nothing else may open any. */
export function connectUntracked(node, client, address, port, options) {
  const attempt = async () => {
    const before = untrackedFlows(node);
    const connection = await client.connect(address, port, options);
    assert.ok(connection.first.backend, `${client.name} to ${address} was ${connection.first}`);
    if (untrackedFlows(node) > before) return connection;
    await connection.close();
    return undefined;
  };
  return until(`an untracked flow from ${client.name} to ${address}`, attempt, { interval: 1 });
}
