import assert from 'node:assert/strict';
import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { TABLE_NAMES } from '../../../dist/compile/rows.js';
import { openPinned } from '../../../dist/dataplane/dataplane.js';
import { openFlowTables } from '../../../dist/dataplane/flow-tables.js';
import { readFlowUsage } from '../../../dist/dataplane/flow-walk.js';
import { PinDirectory } from '../../../dist/dataplane/pins.js';
import { scanMap } from '../../../dist/native/scan.js';
import { exec, startLab, until } from '../../lab/index.js';

/** Only n1 runs veer. The pods of n2 are backends, which need no proxy. */
export async function startLabWithOneAgent(options) {
  const lab = await startLab({ proxy: 'none' });
  if (options) await lab.useProxy('veer', { nodes: [lab.n1], ...options });
  return lab;
}

/** The environment of an agent that runs with these variables of agent-faults.js. */
export function withFaults(variables) {
  return { NODE_OPTIONS: `--import=${new URL('faults.js', import.meta.url)}`, ...variables };
}

/** A busy machine must not pass for a drop, nor a long series of kills outlast the traffic. */
export const PATIENT = { timeout: 10_000, duration: 1_800_000 };

/** Open and new connections to a Service with a node port, from a pod of n1, n1 itself and outside. */
export async function startTraffic({ c1, n1, ext }, service) {
  const paths = {
    'pod, TCP': [c1, service.clusterIP[4], 80],
    'pod, UDP': [c1, service.clusterIP[6], 80, 'udp'],
    'node, TCP': [n1, service.clusterIP[6], 80],
    'node, UDP': [n1, service.clusterIP[4], 80, 'udp'],
    'outside, TCP': [ext, n1.ip[4], service.nodePort],
    'outside, UDP': [ext, n1.ip[6], service.nodePort, 'udp'],
  };
  const loads = await Promise.all(
    Object.values(paths).map(([host, address, port, protocol]) =>
      host.load(address, port, { protocol, held: 2, interval: 40, ...PATIENT }),
    ),
  );
  const stop = () => Promise.all(loads.map((load) => load.stop()));
  return {
    stop,
    advance: (connections = 3) => Promise.all(loads.map((load) => load.advance(connections))),
    async assertUnharmed() {
      await this.advance();
      const reports = await stop();
      const failures = Object.keys(paths).map((path, index) => [path, reports[index].failures]);
      assert.deepEqual(
        failures.filter(([, counts]) => Object.keys(counts).length > 0),
        [],
      );
    },
  };
}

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

/** A change serves before the entries that it replaces are freed. */
export async function countsAfterSync(node) {
  const time = (name) =>
    node.metric(`kubeproxy_sync_proxy_rules_${name}_timestamp_seconds`, { ip_family: 'IPv4' });
  await until('the last sync to end', async () => (await time('last')) >= (await time('last_queued')));
  return tableCounts(node);
}

export function pinsOf({ pinDir }, folder) {
  return existsSync(join(pinDir, folder)) ? readdirSync(join(pinDir, folder)).sort() : [];
}

export async function eventsAbout(lab, name) {
  return (await lab.api.list('v1', 'Event')).filter(({ involvedObject }) => involvedObject.name === name);
}
