// Services that ask for the tunnel, and what the tests of it check again and again.
import assert from 'node:assert/strict';
import { readDrops, readEvents } from '../../../dist/dataplane/counters.js';
import { openPinned } from '../../../dist/dataplane/dataplane.js';
import { PeerMaps } from '../../../dist/dataplane/peer-maps.js';
import { readUsedPorts } from '../../../dist/dataplane/service-counters.js';
import { until } from '../../lab/wait.js';
import { combinations } from '../concurrency.js';

export const TUNNEL_PORT = 8337;
export const MODES = ['tunnel', 'direct'];
export const KINDS = combinations([4, 6], ['tcp', 'udp']);
/** On a busy machine, a packet may wait this long. */
export const PATIENT = { timeout: 10_000 };

function fromPins(node, read) {
  const pinned = openPinned(node.pinDir);
  try {
    return read(pinned);
  } finally {
    pinned.close();
  }
}

export const events = (node, name) => Number(fromPins(node, readEvents).get(name));
export const drops = (node) =>
  Object.fromEntries([...fromPins(node, readDrops)].map(([name, count]) => [name, Number(count)]));

export async function usedPorts(node) {
  const pinned = openPinned(node.pinDir);
  try {
    return [...(await readUsedPorts(pinned)).values()];
  } finally {
    pinned.close();
  }
}

/** The node's entries for another node, one for each family. */
export const peersOf = (node, other) =>
  fromPins(node, (pinned) => new PeerMaps(pinned).all()).filter(({ key }) =>
    Object.values(other.ip).includes(key.address),
  );

/** Waits until `node` would send new flows to `other` through the tunnel, or with `usable` false, would not. */
export const tunnelTo = (node, other, { usable = true } = {}) =>
  until(`${node.name} to find ${other.name} ${usable ? 'usable' : 'silent'}`, () => {
    const peers = peersOf(node, other);
    return (
      peers.length === node.lab.families.length &&
      peers.every(({ usableUntil }) => usableUntil > 0 === usable)
    );
  });

export const forwarded = (lab, name, forwarding, endpoints, { annotations, ...fields } = {}) =>
  lab.service(name, {
    type: 'LoadBalancer',
    annotations: { 'veer.io/forwarding': forwarding, ...annotations },
    endpoints,
    ...fields,
  });

/** Opens a connection from ext, and checks that the backend sees ext itself. */
export async function connectAsItself(lab, address, port, options) {
  const connection = await lab.ext.connect(address, port, { ...PATIENT, ...options });
  const { first } = connection;
  const what = `${options?.protocol ?? 'tcp'} to ${address}`;
  assert.ok(first.backend, `${what} was ${first}`);
  assert.equal(first.source, lab.ext.ip[address.includes(':') ? 6 : 4], `the source of ${what}`);
  return connection;
}

export async function assertEchoes(connection, size) {
  const result = await connection.check({ size });
  const { protocol = 'tcp' } = connection.options;
  assert.ok(result.backend, `${size} bytes of ${protocol} to ${connection.first.peer} were ${result}`);
}

/** Loads a table of the test's own, until the test ends. Returns a function that sums a chain's counters. */
export async function withRules(t, host, name, chains) {
  const nft = (input) => host.exec(['nft', '-f', '-'], { input });
  const remove = `table inet ${name}\ndelete table inet ${name}\n`;
  await nft(`${remove}table inet ${name} {\n${chains}\n}\n`);
  t.after(() => nft(remove).then(() => host.rulesRead?.()));
  await host.rulesRead?.();
  return async () => {
    const { stdout } = await host.exec(['nft', 'list', 'table', 'inet', name]);
    return [...stdout.matchAll(/counter packets (\d+)/g)].map(([, count]) => Number(count));
  };
}

export const chain = (hook, rules, priority = 0) =>
  `chain ${hook} {\ntype filter hook ${hook} priority ${priority};\n${rules.join('\n')}\n}`;
