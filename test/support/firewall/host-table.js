// A lab in which a test loads its own nftables table, inet host, on n1, and the helpers that such tests share.
import { after, afterEach, before, describe } from 'node:test';
import { startControlPlane, startLab } from '../../lab/index.js';
import { combinations, each } from '../concurrency.js';
import { droppedByRules } from '../../lab/drops.js';

export const PATIENT = { timeout: 10_000 };
export const EVERY_KIND = combinations([4, 6], ['tcp', 'udp']);
/** Rules that stop none of the tests' flows, but send them through conntrack. */
export const NEEDS_CONNTRACK = ['ct status dnat accept', 'udp dport 7 drop'];

let controlPlane;
before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane.close());

export const nft = (node, input) => node.exec(['nft', '-f', '-'], { input });
export const conntrack = (node, command) => node.exec(['conntrack', ...command.split(' ')]);
export const load = (node, ...chains) =>
  nft(node, `table inet host\ndelete table inet host\ntable inet host {\n${chains.join('\n')}\n}\n`);
/** The dropper for the rules of `load` that say `counter`. */
export const byHostTable = (node) => droppedByRules(node, 'inet host');
export const json = async (node, ...args) =>
  JSON.parse((await node.veer([...args, '-o', 'json'], { check: false })).stdout);

export function outcomes(client, addresses, port, options) {
  return each(EVERY_KIND, async ([family, protocol]) => {
    const result = await client.probe(addresses[family], port, { protocol, ...options });
    return result.backend
      ? `${result.backend} saw ${result.source === client.ip[family] ? 'it' : 'another'}`
      : result;
  }).then((all) => [...new Set(all)].join());
}

export async function whileAway(node, signal, action) {
  const pauses = signal === 'SIGSTOP';
  if (!pauses) await node.proxy.stop(signal);
  try {
    await (pauses ? node.proxy.whilePaused(action) : action());
  } finally {
    if (!pauses) await node.restartProxy();
    await node.lab.settled();
  }
}

/**
 * A suite with a lab of its own. `define` gets an object that will hold the lab, its hosts, and the Services `near`
 * (backed on n1) and `far` (on n2). Only n1 runs veer, because n2 only holds backends.
 */
export function inLab(title, { proxyOptions, ...options }, define) {
  describe(title, () => {
    const it = {};
    before(async () => {
      const lab = await startLab({ controlPlane, nodeCount: 2, proxy: 'none', ...options });
      const serve = (name, backend) => lab.service(name, { type: 'LoadBalancer', endpoints: [backend] });
      Object.assign(it, lab, { lab, near: await serve('near', lab.a1), far: await serve('far', lab.b1) });
      await lab.useProxy('veer', { nodes: [lab.n1], ...proxyOptions });
    });
    afterEach(() => load(it.n1).then(() => it.n1.rulesRead()));
    after(() => it.lab.close());
    define(it);
  });
}
