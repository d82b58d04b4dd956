// Reads and drops capabilities. The agent needs CAP_SYS_ADMIN only while its programs load, to find conntrack's
// functions in a kernel module. Capabilities belong to threads, so each thread must drop its own.

import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { addon } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';

const CAPABILITY_BITS = { NET_ADMIN: 12n, SYS_ADMIN: 21n, PERFMON: 38n, BPF: 39n };
const THREADS = '/proc/self/task';
const DROP_TIMEOUT_MS = 30_000;

type CapabilityName = keyof typeof CAPABILITY_BITS;

function inSet(status: string, set: 'CapEff' | 'CapPrm' | 'CapInh', name: CapabilityName): boolean {
  const [, mask = '0'] = new RegExp(`^${set}:\\s*(\\w+)$`, 'm').exec(status) ?? [];
  return ((BigInt(`0x${mask}`) >> CAPABILITY_BITS[name]) & 1n) === 1n;
}

export function hasCapability(name: CapabilityName): boolean {
  return inSet(readFileSync('/proc/self/status', 'utf8'), 'CapEff', name);
}

/** If the thread still has CAP_SYS_ADMIN, returns its id in this PID namespace, which may differ from that of /proc. */
function threadWithSysAdmin(entry: string): number | undefined {
  let status;
  try {
    status = readFileSync(`${THREADS}/${entry}/status`, 'utf8');
  } catch (error) {
    if (codeOf(error) === 'ENOENT' || codeOf(error) === 'ESRCH') return undefined;
    throw error;
  }
  // The kernel's io_uring workers cannot be signalled, and run none of the agent's code.
  if (/^Name:\s*iou-/.test(status)) return undefined;
  if (!inSet(status, 'CapPrm', 'SYS_ADMIN') && !inSet(status, 'CapInh', 'SYS_ADMIN')) return undefined;
  return Number(/^NSpid:.*\s(\d+)$/m.exec(status)?.[1] ?? entry);
}

/** After this no thread has CAP_SYS_ADMIN, and no program that the agent starts can get it. */
export async function dropSysAdmin(log: Logger): Promise<void> {
  if (!hasCapability('BPF') || !hasCapability('PERFMON')) {
    log.warn('keeping CAP_SYS_ADMIN, which stands in for CAP_BPF and CAP_PERFMON; grant those two as well');
    return;
  }
  const deadline = performance.now() + DROP_TIMEOUT_MS;
  const [asked, done] = [new Set<number>(), new Set<string>()];
  // A thread may start another before it gets the signal, so loop until a listing shows no thread left to handle.
  for (;;) {
    const entries = readdirSync(THREADS).filter((entry) => !done.has(entry));
    if (entries.length === 0) return;
    for (const entry of entries) {
      const thread = threadWithSysAdmin(entry);
      if (thread === undefined) {
        done.add(entry);
      } else if (!asked.has(thread)) {
        asked.add(thread);
        addon().askToDropSysAdmin(thread);
      } else if (performance.now() > deadline) {
        throw new OperatorError(
          `thread ${thread} does not give up CAP_SYS_ADMIN`,
          'allow the capset and prctl system calls in the seccomp or SELinux profile',
        );
      }
    }
    await sleep(1);
  }
}
