// Compares the control planes of veer and kube-proxy at scale, one at a time on one node of the lab.
import { Command, InvalidArgumentError } from 'commander';
import { join } from 'node:path';
import { REPOSITORY, startLab } from '../test/lab/index.js';
import { describeMachine, writeResults } from '../test/support/report.js';
import { measureRolling, measureSize } from './scale/measure.js';
import { chartOf, tablesOf } from './scale/present.js';
import { RECORDED_SERVICES, startReplay } from './scale/replay.js';
import { createFlipper, createRollingService, createServices, MAX_SERVICES } from './scale/workload.js';

const PROXIES = ['veer', 'nftables', 'iptables'];

function count(text) {
  if (/^\d+$/.test(text) && Number(text) <= MAX_SERVICES) return Number(text);
  throw new InvalidArgumentError(`Give a whole number up to ${MAX_SERVICES}.`);
}

function contender(text) {
  const [name, limit] = text.split(':');
  if (!PROXIES.includes(name)) throw new InvalidArgumentError(`Choose from ${PROXIES.join(', ')}.`);
  return { name, limitSeconds: limit && count(limit) };
}

const listOf = (parse) => (text) => (text === 'none' ? [] : text.split(',').map(parse));

const options = new Command('npm run bench:scale --')
  .option('--sizes <list>', 'Services on the real API server, or none', listOf(count), [2000, 10_000])
  .option('--replay <list>', 'Services replayed to veer alone, or none', listOf(count), [10_000, 100_000])
  .option('--proxies <list>', 'each as NAME, or NAME:SECONDS for a limit of its own', listOf(contender))
  .option('--limit <seconds>', 'time that a proxy gets to start, or to apply a change', count, 150)
  .option('--changes <count>', 'endpoint changes, of which the median is reported', count, 21)
  .option('--settle <seconds>', 'rest before idle CPU and steady memory are read', count, 10)
  .option('--idle <seconds>', 'time over which idle CPU is measured', count, 5)
  .option('--rolling <endpoints>', 'size of the rolling Service, or 0', count, 5000)
  .option('--rate <updates>', 'its slice updates a second', count, 100)
  .option('--rolling-seconds <seconds>', 'how long it rolls', count, 20)
  .option('--out <directory>', 'where scale.md, scale.json and scale.svg go', join(REPOSITORY, 'out/bench'))
  .parse()
  .opts();

const contenders = (options.proxies ?? PROXIES.map(contender)).map(({ name, limitSeconds }) => ({
  name,
  limitSeconds: limitSeconds || options.limit,
}));
const veer = contenders.find(({ name }) => name === 'veer');
const results = { machine: describeMachine(), options, sizes: [], rolling: [] };

/** Saves after each result, so that an interrupted run keeps what it has. */
function keep(list, row) {
  list.push(row);
  console.error(JSON.stringify({ ...row, changeSamplesMs: undefined }));
  writeResults(options.out, {
    'scale.json': results,
    'scale.md': tablesOf(results),
    'scale.svg': chartOf(results),
  });
}

const lab = await startLab({ proxy: 'none', families: [4] });
try {
  const flipper = await createFlipper(lab, 'flipper');
  const { changes, settle: settleSeconds, idle: idleSeconds } = options;
  const measure = (proxy, services, extra) =>
    measureSize(lab, proxy, { services, flipper, changes, settleSeconds, idleSeconds, ...extra });

  if (options.rolling > 0) {
    const rolling = await createRollingService(lab, options.rolling);
    const pace = { rolling, rate: options.rate, seconds: options.rollingSeconds };
    for (const proxy of contenders) keep(results.rolling, await measureRolling(lab, proxy, pace));
    await rolling.remove();
  }

  if (veer) keep(results.sizes, { services: 0, ...(await measure(veer, 0)) });

  await createServices(lab, 0, RECORDED_SERVICES);
  for (const services of veer ? options.replay : []) {
    const { kubeconfig, close } = await startReplay(lab, services);
    keep(results.sizes, {
      services,
      replayed: true,
      ...(await measure(veer, services, { kubeconfig }).finally(close)),
    });
  }

  let created = RECORDED_SERVICES;
  for (const services of options.sizes.toSorted((a, b) => a - b)) {
    console.error(`creating ${services} Services`);
    await createServices(lab, created, services);
    created = Math.max(created, services);
    for (const proxy of contenders) keep(results.sizes, { services, ...(await measure(proxy, services)) });
  }
  console.log(tablesOf(results));
} finally {
  await lab.close();
}
