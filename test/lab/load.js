// Steady traffic that reports every failure, to run while something else changes.
import { setTimeout as sleep } from 'node:timers/promises';
import { outcomeOf } from './client.js';
import { until } from './wait.js';

const MAX_IN_FLIGHT = 64;

function count(counts, key) {
  counts[key] = (counts[key] ?? 0) + 1;
}

/**
 * Keeps `held` connections busy and opens a new one every `interval` ms, until `stop()` or for `duration` ms.
 * The other options are a probe's.
 */
export async function startLoad(host, address, port, options = {}) {
  const { held = 4, interval = 20, duration = 300_000, ...probeOptions } = options;
  const report = { opened: 0, exchanges: 0, backends: {}, failures: {} };
  let deadline = performance.now() + duration;
  const running = () => performance.now() < deadline && !host.closed;

  async function openOne() {
    const result = await host
      .probe(address, port, probeOptions)
      .catch((error) => error.code ?? error.message);
    report.opened++;
    if (result.backend) count(report.backends, result.backend);
    else count(report.failures, `new ${result}`);
  }

  async function keepOpening() {
    const inFlight = new Set();
    while (running()) {
      const opening = openOne().then(() => inFlight.delete(opening));
      inFlight.add(opening);
      if (inFlight.size >= MAX_IN_FLIGHT) await Promise.race(inFlight);
      await sleep(interval);
    }
    await Promise.all(inFlight);
  }

  async function keepBusy(connection) {
    let result = connection.first;
    // The last exchange follows stop(), so a connection broken just before is noticed.
    for (let last = false; result.backend && !last && !host.closed; report.exchanges++) {
      last = !running();
      const previous = result.backend;
      result = await connection.check();
      if (result.backend && result.backend !== previous) count(report.failures, 'held moved');
      if (!last) await sleep(interval * held);
    }
    if (!result.backend) count(report.failures, `held ${outcomeOf(result)}`);
    await connection.close();
  }

  const opening = Array.from({ length: held }, () => host.connect(address, port, probeOptions));
  const work = Promise.all([keepOpening(), ...(await Promise.all(opening)).map(keepBusy)]);

  return {
    report,
    /** Waits until this many more new connections have been tried. */
    advance(connections) {
      const goal = report.opened + connections;
      return until(`${connections} more connections from ${host.name}`, () => report.opened >= goal);
    },
    async stop() {
      deadline = 0;
      await work;
      return report;
    },
  };
}
