// Evidence that a probe was dropped. A slow answer or a broken route is silent too, so a test names the dropper whose
// counters must rise.
//
// A dropper is `{ counters(flow) }`, where a flow is `{ family, protocol, service }`. A counter is `{ name, read() }`,
// and its name is unique in the lab.
import assert from 'node:assert/strict';
import { readDrops } from '../../dist/dataplane/counters.js';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import { readUsedPorts } from '../../dist/dataplane/service-counters.js';
import { outcomeOf } from './client.js';
import { until } from './wait.js';

/** A packet may wait for a neighbour's address before it reaches its dropper. */
const COUNTER_TIMEOUT = 3000;

/** By counter name, the probes in flight and those that overlapped with them: `{ before, inFlight, silent }`. */
const batches = new Map();

async function fromPins(node, read) {
  const pinned = openPinned(node.pinDir);
  try {
    return await read(pinned);
  } finally {
    pinned.close();
  }
}

export const reasonCounter = (node, reason) => ({
  name: `veer's ${reason} drops on ${node.name}`,
  read: () => fromPins(node, (pinned) => Number(readDrops(pinned).get(reason))),
});

const serviceCounter = (node, { service, family, protocol }) => ({
  name: `veer's ${protocol} drops for ${service} over IPv${family} on ${node.name}`,
  async read() {
    const ports = [...(await fromPins(node, readUsedPorts)).values()];
    return ports
      .filter((port) => port.service === service && port.family === `IPv${family}`)
      .filter((port) => port.protocol.toLowerCase() === protocol)
      .reduce((sum, port) => sum + port.turnedAway, 0);
  },
});

export const ruleCounter = (host, name, kind = 'table') => ({
  name: `the counters of ${name} on ${host.name}`,
  async read() {
    const { stdout } = await host.exec(['nft', `list ${kind} ${name}`]);
    return [...stdout.matchAll(/counter packets (\d+)/g)].reduce((sum, [, count]) => sum + Number(count), 0);
  },
});

/** These packets belong to no Service, so only the node counts them. */
const WITHOUT_SERVICE = ['unallocated_address', 'undefined_port'];

/**
 * veer on `node`, with a `reason` of veer_drops_total. The counter of the flow's `service` (namespace/name) must rise
 * too, if the flow names one, because other Services' drops may have the same reason.
 */
export const droppedByVeer = (node, reason) => ({
  counters: (flow) => [
    reasonCounter(node, reason),
    ...(flow.service && !WITHOUT_SERVICE.includes(reason) ? [serviceCounter(node, flow)] : []),
  ],
});

/** Any other dropper: `read(flow)` gives its count of the packets of that flow's family. */
export const countedBy = (name, read) => ({
  counters: (flow) => [{ name: `${name} over IPv${flow.family}`, read: () => read(flow) }],
});

/**
 * The rules of an nftables table, such as "inet policy", that say `counter`. For a table that is too long to list, name
 * one of its chains and give the `kind` "chain".
 */
export const droppedByRules = (host, name, kind) => ({ counters: () => [ruleCounter(host, name, kind)] });

/** The rules of a table, or else veer on that node, which drops a flow that it cannot show to such rules. */
export function droppedByRulesOrVeer(node, table) {
  const [rules, veer] = [ruleCounter(node, table), reasonCounter(node, 'firewall')];
  const read = async () => (await rules.read()) + (await veer.read());
  return { counters: () => [{ name: `${rules.name} or ${veer.name}`, read }] };
}

function join({ name, read }) {
  if (!batches.has(name)) batches.set(name, { name, read, before: read(), inFlight: 0, silent: 0 });
  batches.get(name).inFlight++;
  return batches.get(name);
}

function leave(batch) {
  if (--batch.inFlight === 0) batches.delete(batch.name);
}

/** Each silent probe of a batch needs a packet of its own, so that one drop cannot account for them all. */
async function requireRise(label, batch) {
  const [wanted, before] = [++batch.silent, await batch.before];
  const hasRisen = async () => {
    // A read may start a process, so the probes that end together share one.
    batch.reading ??= Promise.resolve(batch.read()).finally(() => (batch.reading = undefined));
    const rise = (await batch.reading) - before;
    assert.ok(rise >= wanted, `${rise} packets were counted for ${wanted} silent probes`);
    return true;
  };
  await until(`${batch.name} to rise`, hasRisen, { timeout: COUNTER_TIMEOUT }).catch((cause) => {
    throw new Error(`${label}: silent, but not dropped where expected: ${cause.message}`, { cause });
  });
}

/** Fails unless `probe()` gets no answer and the dropper's counters account for it. */
export async function assertDropped(label, dropper, flow, probe) {
  const joined = dropper.counters(flow).map(join);
  try {
    await Promise.all(joined.map(({ before }) => before));
    const outcome = outcomeOf(await probe());
    assert.ok(outcome === 'dropped', `${label}: ${outcome}, wanted dropped`);
    await Promise.all(joined.map((batch) => requireRise(label, batch)));
  } finally {
    joined.forEach(leave);
  }
}
