// Reads the privileges of a process's threads.
import { readdirSync, readFileSync } from 'node:fs';

const BITS = { NET_ADMIN: 12n, SYS_ADMIN: 21n, PERFMON: 38n, BPF: 39n };

/** What the agent keeps of the chart's capabilities, in the form of `privilegesIn`. */
export const AFTER_LOADING = [
  'CapInh: none, CapPrm: NET_ADMIN PERFMON BPF, CapEff: NET_ADMIN PERFMON BPF, CapAmb: none, NoNewPrivs: 1',
];

function namesIn(mask) {
  const names = Object.keys(BITS).filter((name) => (mask >> BITS[name]) & 1n);
  const others = names.reduce((rest, name) => rest ^ (1n << BITS[name]), mask);
  return [...names, ...(others ? ['others'] : [])].join(' ') || 'none';
}

/** One line for each distinct state among these texts of /proc/PID/status. */
export function privilegesIn(statuses) {
  const describe = (status) =>
    [...status.matchAll(/^(Cap(?:Inh|Prm|Eff|Amb)|NoNewPrivs):\s(\w+)$/gm)]
      .map(([, set, value]) => `${set}: ${set === 'NoNewPrivs' ? value : namesIn(BigInt(`0x${value}`))}`)
      .join(', ');
  return [...new Set(statuses.map(describe))];
}

export function privilegesOfThreads(pid) {
  const threads = readdirSync(`/proc/${pid}/task`);
  return privilegesIn(threads.map((thread) => readFileSync(`/proc/${pid}/task/${thread}/status`, 'utf8')));
}
