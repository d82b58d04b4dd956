// A million flows expire while Services change. Prints how long a change takes, and the agent's memory.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { median } from '../support/report.js';
import { memoryOf } from '../support/usage.js';
import { startLabWithOneAgent } from '../support/agent/one-agent.js';
import { until } from '../lab/index.js';

const HELPER = [process.execPath, fileURLToPath(new URL('helper.js', import.meta.url))];
const FLOWS = 1_000_000;
const NOWHERE = '10.244.9.9';
const QUIET_CHANGES = 100;

// One pod may take three quarters of the table.
const lab = await startLabWithOneAgent({ flags: [`--max-flows=${1.6 * FLOWS}`] });
const { n1, c1, b1, b2 } = lab;
// A blackhole route discards the datagrams before conntrack confirms an entry for them.
await n1.configure(`route add blackhole ${NOWHERE}`);
const sink = await lab.service('sink', { endpoints: [NOWHERE] });
const web = await lab.service('web', { endpoints: [b1] });
await lab.settled();

const expired = () => n1.metric('veer_events_total', { event: 'flow_expired' });
const unanswered = () => n1.metric('veer_half_open_flows');

let changes = 0;

/** Times changes, each from the write to the API server until a pod reaches the new backend. */
async function measure(name, goesOn) {
  const times = [];
  while (await goesOn(times.length)) {
    const backend = [b2, b1][changes++ % 2];
    const started = performance.now();
    await web.setEndpoints([backend]);
    const isServed = async () => (await c1.probe(web.clusterIP[4], 80)).backend === backend.name;
    await until('the change', isServed, { interval: 1 });
    times.push(performance.now() - started);
    await sleep(100);
  }
  const [typical, worst] = [median(times), Math.max(...times)].map((ms) => ms.toFixed(0));
  const memory = memoryOf(n1.proxy.pid).steadyMb.toFixed(1);
  console.log(
    `${name}: ${times.length} changes, median ${typical} ms, worst ${worst} ms; agent ${memory} MB`,
  );
}

await measure('Before', (done) => done < QUIET_CHANGES);
await c1.exec([...HELPER, 'flows', FLOWS, sink.clusterIP[4]], { timeout: 600_000 });
const [peak, before] = [await unanswered(), await expired()];
const evicted = await n1.metric('veer_events_total', { event: 'evicted_half_open' });
console.log(`${peak} flows in the table, and ${evicted} evicted`);
await until('the first to expire', async () => (await unanswered()) < peak, {
  timeout: 60_000,
  interval: 200,
});
const started = performance.now();
await measure('While they expire', async () => (await unanswered()) > 0);
console.log(
  `${(await expired()) - before} expired in ${((performance.now() - started) / 1000).toFixed(1)} s`,
);
await measure('After', (done) => done < QUIET_CHANGES);
await lab.close();
assert.ok(
  peak + evicted >= FLOWS,
  'the first flows expired before the last was made; run this on a machine that is less busy',
);
