// Reads a node's pinned maps and links directly, so it works with or without an agent.
import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { TABLE_NAMES } from '../../../dist/compile/rows.js';
import { openPinned } from '../../../dist/dataplane/dataplane.js';
import { openFlowTables } from '../../../dist/dataplane/flow-tables.js';
import { readFlowUsage } from '../../../dist/dataplane/flow-walk.js';
import { PinDirectory } from '../../../dist/dataplane/pins.js';
import { scanMap } from '../../../dist/native/scan.js';
import { exec, until } from '../../lab/index.js';

export async function untilFreed(mapIds) {
  for (const id of mapIds) {
    const show = () => exec(['bpftool', 'map', 'show', 'id', id], { check: false });
    await until(`the kernel to free map ${id}`, async () => /No such file/.test((await show()).stderr));
  }
}

/** Runs `action` on the table that takes the node's new flows. */
export function withFlowTable({ pinDir }, action) {
  const tables = openFlowTables(new PinDirectory(pinDir));
  try {
    return action(tables.at(-1));
  } finally {
    for (const table of tables) table.close();
  }
}

export async function flowUsageOf({ pinDir }) {
  const dataplane = openPinned(pinDir);
  return readFlowUsage(dataplane).finally(() => dataplane.close());
}

export function withMaps({ pinDir }, action) {
  const dataplane = openPinned(pinDir);
  try {
    return action(dataplane.map);
  } finally {
    dataplane.close();
  }
}

/** `[key, value]` for each entry, as copies. */
export function entriesOf(map) {
  const { keySize, valueBytes } = map.info();
  const part = (buffer, size, index) => Buffer.from(buffer.subarray(index * size, (index + 1) * size));
  const entries = [];
  for (const { count, keys, values } of scanMap(map)) {
    for (let at = 0; at < count; at++) entries.push([part(keys, keySize, at), part(values, valueBytes, at)]);
  }
  return entries;
}

export function tableCounts(node) {
  return withMaps(node, (map) =>
    Object.fromEntries(TABLE_NAMES.map((name) => [name, entriesOf(map(name)).length])),
  );
}

/** Waits for the sync to end, because a change takes effect before the entries that it replaces are freed. */
export async function countsAfterSync(node) {
  const time = (name) =>
    node.metric(`kubeproxy_sync_proxy_rules_${name}_timestamp_seconds`, { ip_family: 'IPv4' });
  await until('the last sync to end', async () => (await time('last')) >= (await time('last_queued')));
  return tableCounts(node);
}

export function pinsOf({ pinDir }, folder) {
  return existsSync(join(pinDir, folder)) ? readdirSync(join(pinDir, folder)).sort() : [];
}
