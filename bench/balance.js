// Measures each balancing option, off and on, in the situation that it is meant for.
import { setTimeout as sleep } from 'node:timers/promises';
import {
  annotateSlice,
  balancedService,
  manyBackends,
  mixLongAndShort,
  repeat,
  silence,
  tally,
} from '../test/lab/balancing.js';
import { startLab } from '../test/lab/index.js';
import { describeMachine, markdownTable, median } from '../test/support/report.js';

const percent = (part, whole) => `${((100 * part) / whole).toFixed(1)} %`;
const lab = await startLab({ families: [4] });
const three = [lab.a1, lab.b1, lab.b2];
const shareOf = async (pod, service, count) =>
  percent(tally(await repeat(count, 20, () => lab.c1.probe(service.clusterIP[4], 80)))[pod.name] ?? 0, count);

async function sideline(name, on) {
  const web = await balancedService(lab, name, { sideline: on }, { endpoints: three });
  const restore = await silence(lab.b2);
  // 100 new connections a second for 10 s, each given 3 s.
  const stream = async (client, address, port) => {
    const pending = [];
    for (let count = 0; count < 1000; count++, await sleep(10)) {
      const started = performance.now();
      pending.push(client.probe(address, port).then((result) => [result, performance.now() - started]));
    }
    const results = await Promise.all(pending);
    const failed = results.filter(([result]) => !result.backend).length;
    const slow = results.filter(([result, ms]) => result.backend && ms > 900).length;
    return `${percent(failed, 1000)} fail, ${percent(slow, 1000)} take a second`;
  };
  const [pod, outside, node] = await Promise.all([
    stream(lab.c1, web.clusterIP[4], 80),
    stream(lab.ext, lab.n3.ip[4], web.nodePort),
    stream(lab.n2, web.clusterIP[4], 80),
  ]).finally(restore);
  return {
    'One of three backends silent: connections from a pod': pod,
    'The same, from outside': outside,
    'The same, from the node': node,
  };
}

async function maglev(name, on) {
  const flows = 10_000;
  const service = await manyBackends(lab, name, { algorithm: on ? 'maglev' : 'random' }, 100);
  const first = await service.choices(lab.n1, flows);
  const second = await service.choices(lab.n2, flows);
  const removed = await service.removeFirst();
  const third = await service.choices(lab.n3, flows);
  service.close();
  const others = first.filter((port) => port !== removed).length;
  return {
    '100 backends: flows for which two nodes choose alike': percent(
      first.filter((port, at) => port === second[at]).length,
      flows,
    ),
    'One of them removed: other flows that a new node sends elsewhere': percent(
      first.filter((port, at) => port !== removed && port !== third[at]).length,
      others,
    ),
  };
}

async function leastConnections(name, on) {
  const options = { algorithm: on ? 'least-connections' : 'random' };
  const web = await balancedService(lab, name, options, { endpoints: [lab.a2, ...three] });
  const gaps = await repeat(9, 1, async () => {
    const held = Object.values(await mixLongAndShort(lab.c1, web.clusterIP[4], 200));
    return Math.max(...held) - Math.min(...held);
  });
  return {
    '200 long among 600 short connections, 4 backends: most less fewest held, median of 9': String(
      median(gaps),
    ),
  };
}

async function weights(name, on) {
  const web = await balancedService(lab, name, { weights: on });
  await annotateSlice(lab, web, [lab.a1, lab.b1], { 'endpoint-weights': `${lab.b1.ip[4]}=900` });
  return { 'Weights 100 and 900: the share of the first': await shareOf(lab.a1, web, 3000) };
}

async function slowStart(name, on) {
  const web = await balancedService(lab, name, { 'slow-start': on ? '10s' : '0' }, { endpoints: [lab.a1] });
  await lab.c1.probe(web.clusterIP[4], 80);
  await sleep(on ? 11_000 : 0);
  await web.setEndpoints([lab.a1, lab.b1]);
  await lab.settled();
  const shares = [];
  for (const pause of [0, 5000, 5000])
    shares.push(await sleep(on ? pause : 0).then(() => shareOf(lab.b1, web, 600)));
  return {
    'A second backend, slow start 10 s: its share at once, after 5 s and after 10 s': shares.join(', '),
  };
}

async function drainDeadline(name, on) {
  const web = await balancedService(
    lab,
    name,
    { 'drain-deadline': on ? '2s' : '0' },
    { endpoints: [lab.b2] },
  );
  const connection = await lab.c1.connect(web.clusterIP[4], 80);
  const restore = await silence(lab.b2);
  const started = performance.now();
  await web.setEndpoints([lab.b1]);
  const outcome = await connection.check({ timeout: 10_000 });
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  await restore();
  return {
    'A dead endpoint is removed, deadline 2 s: its client': `${outcome === 'dropped' ? 'still waits' : outcome} after ${seconds} s`,
  };
}

const rows = [];
for (const scenario of [sideline, maglev, leastConnections, weights, slowStart, drainDeadline]) {
  console.error(scenario.name);
  const off = await scenario(`${scenario.name.toLowerCase()}-off`, false);
  const on = await scenario(`${scenario.name.toLowerCase()}-on`, true);
  rows.push(...Object.keys(off).map((measure) => [measure, off[measure], on[measure]]));
}
await lab.close();
console.log(`${describeMachine()}\n\n${markdownTable(['Situation and measure', 'Off', 'On'], rows)}`);
