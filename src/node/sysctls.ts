// kube-proxy's side duties. veer keeps its own flows, but the CNI's masquerading and NetworkPolicy live on conntrack.
import { constants, readFileSync, statSync, writeFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { join } from 'node:path';
import type { Settings } from '../config/settings.js';
import { codeOf, messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';

export interface Machine {
  /** The directory that holds proc and sys. */
  readonly root: string;
  readonly cpuCount: number;
}

interface Tunable {
  readonly path: string;
  readonly value: number;
  /** A limit that someone has set higher stays. */
  readonly onlyRaise?: boolean;
}

const NETFILTER = 'proc/sys/net/netfilter';
const LIMIT = `${NETFILTER}/nf_conntrack_max`;
const HASH_SIZE = 'sys/module/nf_conntrack/parameters/hashsize';
const ENTRIES_PER_BUCKET = 4;
const LARGEST_LIMIT = 2 ** 31 - 1;

/** The machine's CPUs count, not the few that the container may be given. */
function thisMachine(): Machine {
  return { root: '/', cpuCount: cpus().length || availableParallelism() };
}

function isWritable(file: string): boolean {
  return (statSync(file).mode & constants.S_IWUSR) !== 0;
}

/** Undefined once the file holds the value, else the error. A right value is not written, so it may be read-only. */
function apply({ path, value, onlyRaise }: Tunable, machine: Machine, log: Logger): string | undefined {
  const file = join(machine.root, path);
  try {
    const current = Number(readFileSync(file, 'utf8'));
    if (current === value || (onlyRaise && current > value)) return undefined;
    if (!isWritable(file)) return 'read-only';
    writeFileSync(file, `${value}\n`);
    log.info(`set ${file} to ${value}; it was ${current}`);
    return undefined;
  } catch (error) {
    return codeOf(error) ?? messageOf(error);
  }
}

function perNamespaceTunables(settings: Settings): Tunable[] {
  const values = {
    nf_conntrack_tcp_timeout_established: settings.conntrackTcpEstablishedMs / 1000,
    nf_conntrack_tcp_timeout_close_wait: settings.conntrackTcpCloseWaitMs / 1000,
    nf_conntrack_tcp_be_liberal: Number(settings.conntrackTcpBeLiberal),
    nf_conntrack_udp_timeout: settings.conntrackUdpMs / 1000,
    nf_conntrack_udp_timeout_stream: settings.conntrackUdpStreamMs / 1000,
  };
  return Object.entries(values)
    .filter(([, value]) => value > 0)
    .map(([name, value]) => ({ path: `${NETFILTER}/${name}`, value: Math.ceil(value) }));
}

/** Applies the conntrack limit and timeouts that the settings ask for, and warns once about those it cannot. */
export function tuneConntrack(settings: Settings, log: Logger, machine = thisMachine()): void {
  const failures: string[] = [];
  const set = (tunable: Tunable): boolean => {
    const error = apply(tunable, machine, log);
    if (error) failures.push(`${tunable.path.split('/').at(-1)}=${tunable.value} (${error})`);
    return error === undefined;
  };
  if (settings.conntrackMaxPerCore > 0) {
    const wanted = Math.max(settings.conntrackMaxPerCore * machine.cpuCount, settings.conntrackMin);
    const limit = Math.min(wanted, LARGEST_LIMIT);
    // Outside the first network namespace the kernel makes the limit read-only, but not the hash size.
    // That is just as machine-wide, so a node that is only a namespace, as in kind, leaves it alone.
    if (set({ path: LIMIT, value: limit, onlyRaise: true }) && isWritable(join(machine.root, LIMIT))) {
      set({ path: HASH_SIZE, value: Math.floor(limit / ENTRIES_PER_BUCKET), onlyRaise: true });
    }
  }
  perNamespaceTunables(settings).forEach(set);
  if (failures.length > 0) {
    log.warn(
      `cannot set ${failures.join(', ')}; veer does not need conntrack, but the CNI may: set these on the host ` +
        'with nf_conntrack loaded, or run "veer run --init-only" in a privileged init container',
    );
  }
}

/** All of the side duties. None of them can stop the agent. */
export function tuneNode(settings: Settings, log: Logger, machine = thisMachine()): void {
  tuneConntrack(settings, log, machine);
  const error = apply({ path: 'proc/self/oom_score_adj', value: settings.oomScoreAdj }, machine, log);
  if (error) {
    log.warn(
      `cannot set oom_score_adj to ${settings.oomScoreAdj} (${error}); ` +
        'grant CAP_SYS_RESOURCE, or set --oom-score-adj to the value that the agent starts with',
    );
  }
}
