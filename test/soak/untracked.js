// Flows that begin under a cached verdict on n1, so with no conntrack entry, and then stay open through a fault.
import { setTimeout as sleep } from 'node:timers/promises';
import { PATIENT } from '../support/agent/traffic.js';
import { outcomeOf, until } from '../lab/index.js';
import { untrackedFlows } from '../lab/shortcuts.js';
import { combinations } from '../support/concurrency.js';

/** No other traffic goes to this port of a backend, so none shares these verdicts or counts as untracked. */
export const OWN_PORT = 8081;
const INTERVAL_MS = 100;
/** How many connections to open in a row in search of an untracked one. None is untracked while the agent is down. */
const MOST_TRIES = 8;
/** The pause between exchanges varies, so that a packet gives some flows their conntrack entry, and a sweep others. */
const LONGEST_SILENCE_MS = 3000;
/** One flow in so many stays open to the end. */
const KEPT_ONE_IN = 101;

export function startUntracked({ c1, n1, ext, families }, { clusterIP, nodePort }, random) {
  const paths = combinations(
    [
      ['pod', c1, clusterIP, 80],
      ['outside', ext, n1.ip, nodePort],
    ],
    families,
    ['tcp', 'udp'],
  );
  const report = { opened: 0, untracked: 0, throughFault: 0, toTheEnd: 0, failures: {}, byFault: {} };
  /** The names of the faults that have begun so far. */
  const faults = [];
  let faultsEnded = 0;
  let isRunning = true;
  const held = new Set();

  const count = (counts, key) => (counts[key] = (counts[key] ?? 0) + 1);

  /** Keeps using a connection until it has made an exchange after the end of the next fault. */
  async function hold(name, connection, isKept) {
    const next = faults.length;
    for (let isLast = false; !isLast;) {
      await sleep(random.int(LONGEST_SILENCE_MS));
      const hasOutlived = faultsEnded > next;
      isLast = !isRunning || (hasOutlived && !isKept);
      const result = await connection.check();
      if (result.backend !== connection.first.backend) {
        count(report.failures, `${name}: untracked ${result.backend ? 'moved' : outcomeOf(result)}`);
        break;
      }
      if (!isLast || !hasOutlived) continue;
      count(report.byFault, faults[next]);
      report.throughFault++;
      if (isKept) report.toTheEnd++;
    }
    await connection.close();
  }

  async function openUntilUntracked([[from, host, addresses, port], family, protocol]) {
    const name = `${from}, ${protocol}${family}`;
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      const before = untrackedFlows(n1);
      const connection = await host.connect(addresses[family], port, { ...PATIENT, protocol });
      report.opened++;
      if (!connection.first.backend) count(report.failures, `${name}: new ${connection.first}`);
      else if (untrackedFlows(n1) > before) {
        const holding = hold(name, connection, report.untracked++ % KEPT_ONE_IN === 0);
        held.add(holding);
        return void holding.then(() => held.delete(holding));
      }
      await connection.close();
    }
  }

  async function keepOpening() {
    for (let turn = 0; isRunning; turn++) {
      await openUntilUntracked(paths[turn % paths.length]);
      await sleep(INTERVAL_MS);
    }
  }

  const opening = keepOpening();
  return {
    report,
    /** Starts a fault just after an untracked flow has begun, while that flow still has no conntrack entry. */
    async during(name, fault) {
      const before = report.untracked;
      await until('a flow to begin under a cached verdict', () => report.untracked > before, { interval: 1 });
      faults.push(name);
      await fault();
      faultsEnded++;
    },
    async stop() {
      isRunning = false;
      await opening;
      await Promise.all(held);
    },
  };
}
