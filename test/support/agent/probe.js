// Runs `veer probe` in the lab, with no more capabilities than the chart gives.
import assert from 'node:assert/strict';
import { randomInt } from 'node:crypto';
import { withListeners } from '../../../dist/cli/probe/diagnose.js';
import { bracketed, until, VEER } from '../../lab/index.js';

const AS_IN_THE_CHART = ['setpriv', '--bounding-set=-all,+bpf,+net_admin,+perfmon', '--inh-caps=-all'];

export const commandOn = (node, args) => [...AS_IN_THE_CHART, ...VEER, ...args, `--pin-dir=${node.pinDir}`];

/** The arguments for a probe from a pod, a node or an outside host to a Service, or to one of its addresses. */
export function argumentsOf(from, to, { family = 4, protocol = 'tcp', port = 80 } = {}) {
  const address = (to.clusterIP ?? to)[family];
  return [
    'probe',
    '--from',
    from.uplink ? 'node' : from.ip[family],
    `${bracketed(address)}:${port}/${protocol}`,
  ];
}

/** The JSON report. With `listenOn`, that node listens as it does for `kubectl veer probe`. */
export async function probe(node, from, to, { listenOn, flags = [], ...options } = {}) {
  const ticket = `--ticket=${randomInt(2 ** 32)}`;
  const listener = listenOn?.spawn(commandOn(listenOn, ['probe-listen', ticket]), { stdio: 'pipe' });
  await listener?.logged(/listening/);
  const args = [...argumentsOf(from, to, options), ...flags, ticket, '-o', 'json'];
  const { stdout, stderr, code } = await node.exec(commandOn(node, args), { check: false });
  assert.equal(stderr, '');
  const report = JSON.parse(stdout);
  assert.equal(code, report.ok ? 0 : 1);
  if (!listener) return report;
  listener.child.stdin.end();
  await listener.exited;
  const heard = JSON.parse(listener.logs.trim().split('\n').at(-1));
  return { ...withListeners(report, new Map([[listenOn.name, heard]])), alone: report };
}

/** The part of a report that is about this host. */
export const about = (report, host) =>
  report.backends.find(({ address }) => Object.values(host.ip).includes(address));

export function assertCause(backend, result, cause, message, fix) {
  const context = [
    backend.message,
    ...backend.observations.map((each) => JSON.stringify(Object.values(each)).replaceAll('"', '')),
  ].join('\n');
  assert.deepEqual([backend.result, backend.cause], [result, cause], context);
  if (message) assert.match(backend.message, message, context);
  if (fix) assert.match(backend.fix, fix);
}

/** The backend would repeat its SYN-ACK after a second, which gets a reset too, so this must hold sooner. */
export async function assertNothingOpen(...hosts) {
  for (const host of hosts) {
    const open = async () => (await host.exec(['ss', '-Htn', 'state', 'connected', 'sport = :8080'])).stdout;
    await until(`${host.name} to have no connection`, async () => (await open()) === '', { timeout: 5000 });
  }
}

/** Runs `action` while the host has these nftables chains, in a table of their own. */
export async function withChains(host, chains, action, family = 'inet') {
  await host.exec(['nft', '-f', '-'], { input: `table ${family} fault {\n${chains}\n}\n` });
  try {
    await host.rulesRead?.();
    return await action();
  } finally {
    await host.exec(['nft', 'delete', 'table', family, 'fault']);
    await host.rulesRead?.();
  }
}

/** How many packets the rule with a counter in withChains' table has matched. */
export async function countedOn(host) {
  const { stdout } = await host.exec(['nft', 'list', 'table', 'inet', 'fault']);
  return Number(/counter packets (\d+)/.exec(stdout)[1]);
}
