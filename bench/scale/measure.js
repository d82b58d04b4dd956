// Runs one proxy on n1, and times it by real connections from a pod on that node.
import { setTimeout as sleep } from 'node:timers/promises';
import { median } from '../../test/support/report.js';
import { cpuPercentDuring, mapMegabytesOf, memoryOf } from '../../test/support/usage.js';
import { ENDPOINTS_PER_SERVICE, PORT, sampleAddresses } from './workload.js';

const STALL_PROBE = new URL('stall-probe.js', import.meta.url);
const CHANGE_GAP_MS = 100;
/** A slow proxy gets fewer changes than asked, but no fewer than three. */
const CHANGE_BUDGET_MS = 10_000;

class OverLimit extends Error {}

/**
 * Milliseconds from `started` until a new connection reaches `backend`, or any backend if none is given. The
 * pause between attempts is 2 % of the time so far, and attempts may overlap, so that neither a lost attempt nor
 * the cost of the attempts distorts the result.
 */
async function timeToAnswer(lab, { address, backend, started, limitMs }) {
  let elapsed;
  while (elapsed === undefined) {
    const waited = performance.now() - started;
    if (waited > limitMs) throw new OverLimit();
    if (!lab.n1.proxy.running) throw new Error(`the proxy ended:\n${lab.n1.proxy.logs.slice(-2000)}`);
    const attempt = lab.c1.probe(address, PORT, { timeout: 200, reset: true }).then((result) => {
      if (result.backend && result.backend === (backend ?? result.backend))
        elapsed ??= performance.now() - started;
    });
    const pause = sleep(Math.max(1, waited / 50));
    await Promise.race([attempt, pause]);
    if (elapsed === undefined) await pause;
  }
  return elapsed;
}

async function timeChange(lab, flipper, limitMs) {
  const started = performance.now();
  const { backend, written } = flipper.flip();
  const [elapsed] = await Promise.all([
    timeToAnswer(lab, { address: flipper.address, backend, started, limitMs }),
    written,
  ]);
  return elapsed;
}

/** Starts the proxy on a clean node, and gives `measure` the milliseconds until every address answers. */
async function withProxy(lab, { name, limitSeconds }, { addresses, ...options }, measure) {
  const limitMs = limitSeconds * 1000;
  // The machine's extra CA certificates would slow every start of Node.js, and a pod has none.
  const env = { NODE_OPTIONS: `--import=${STALL_PROBE}`, NODE_EXTRA_CA_CERTS: undefined };
  const started = performance.now();
  // setsid gives the proxy its own process group, so that a slow nft or iptables-restore is killed with it.
  await lab.useProxy(name, { nodes: [lab.n1], ready: false, wrapper: ['setsid'], env, ...options });
  const { proxy } = lab.n1;
  try {
    for (const address of addresses) await timeToAnswer(lab, { address, started, limitMs });
    await lab.n1.ready({ timeout: limitMs, interval: 5 });
    return { proxy: name, ...(await measure(proxy, performance.now() - started, limitMs)) };
  } catch (error) {
    if (error instanceof OverLimit) return { proxy: name, overLimitSeconds: limitSeconds };
    throw error;
  } finally {
    if (proxy.running) process.kill(-proxy.pid, 'SIGKILL');
    await lab.n1.removeProxy();
  }
}

async function longestStall(proxy) {
  proxy.child.kill('SIGUSR2');
  return Number((await proxy.logged(/longest stall: ([\d.]+)/))[1]);
}

/** Above this size, veer's default tables are too small. */
const DEFAULT_TABLES_HOLD = 80_000;

function tableFlags(services) {
  if (services <= DEFAULT_TABLES_HOLD) return [];
  return [`--max-frontends=${services * 3}`, `--max-backends=${services * (ENDPOINTS_PER_SERVICE + 2)}`];
}

/** Start-up, changes, memory and idle CPU with `services` Services. */
export function measureSize(
  lab,
  contender,
  { services, flipper, changes, settleSeconds, idleSeconds, ...options },
) {
  const addresses = [flipper.address, ...sampleAddresses(services)];
  const isVeer = contender.name === 'veer';
  const flags = isVeer ? tableFlags(services) : [];
  return withProxy(lab, contender, { addresses, flags, ...options }, async (proxy, startMs, limitMs) => {
    const changeSamplesMs = [];
    const deadline = performance.now() + CHANGE_BUDGET_MS;
    while (changeSamplesMs.length < (performance.now() < deadline ? changes : Math.min(changes, 3))) {
      await sleep(CHANGE_GAP_MS);
      changeSamplesMs.push(await timeChange(lab, flipper, limitMs));
    }
    const stallMs = isVeer ? await longestStall(proxy) : undefined;
    await sleep(settleSeconds * 1000);
    return {
      startSeconds: startMs / 1000,
      changeMs: median(changeSamplesMs),
      changeSamplesMs,
      stallMs,
      idleCpuPercent: await cpuPercentDuring(proxy.pid, () => sleep(idleSeconds * 1000)),
      ...memoryOf(proxy.pid),
      mapsMb: isVeer ? mapMegabytesOf(proxy.pid) : undefined,
    };
  });
}

/** Updates slices at `rate` a second. The backlog is how long one more change to that Service then takes. */
export function measureRolling(lab, contender, { rolling, rate, seconds }) {
  return withProxy(lab, contender, { addresses: [rolling.address] }, async (proxy, _, limitMs) => {
    const started = performance.now();
    const writes = [];
    const cpuPercent = await cpuPercentDuring(proxy.pid, async () => {
      for (let step = 0; step < rate * seconds; step++) {
        const early = started + (step * 1000) / rate - performance.now();
        if (early > 0) await sleep(early);
        writes.push(rolling.roll(step));
      }
      await Promise.all(writes);
    });
    const updatesPerSecond = writes.length / ((performance.now() - started) / 1000);
    return { updatesPerSecond, cpuPercent, backlogMs: await timeChange(lab, rolling, limitMs) };
  });
}
