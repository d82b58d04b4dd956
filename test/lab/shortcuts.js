// Getting a connection its shortcut.
import assert from 'node:assert/strict';
import { until } from './wait.js';

export const CHUNK = 100_000;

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
