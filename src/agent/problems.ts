// Tracks each Service's problems. A problem is logged and sent as an Event once, and stays listed while it lasts.

import { fullNameOf } from '../compile/ids.js';
import type { Conflict } from '../compile/port-lists.js';
import { readRow } from '../compile/rows.js';
import type { ServiceProblem } from '../control/status.js';
import { protocolName } from '../dataplane/service-counters.js';
import { frontend, FrontendKind, PortListSize } from '../layout/layout.generated.js';
import type { Subject } from '../kube/events.js';
import { formatPorts } from '../model/port-ranges.js';
import { MAX_PROBLEMS_PER_REASON, moreProblems } from '../model/problems.js';
import { formatHostPort } from '../support/address.js';
import type { Logger } from '../support/log.js';

export interface Problem {
  readonly reason: string;
  readonly message: string;
}

type Topic = 'plan' | 'write' | 'conflict' | 'tunnel';
type SendEvent = (subject: Subject, reason: string, message: string) => void;

function splitName(fullName: string): { namespace: string; name: string } {
  const slash = fullName.indexOf('/');
  return { namespace: fullName.slice(0, Math.max(slash, 0)), name: fullName.slice(slash + 1) };
}

function describe({ row, winner, overlap }: Conflict): Problem {
  const { key, kind } = readRow(frontend, row);
  const where = key.lastPort
    ? `the range ${formatPorts(overlap ?? key)}/${protocolName(key.protocol).toLowerCase()} at ${key.address}`
    : kind === FrontendKind.NODE_PORT
      ? `node port ${key.port}`
      : formatHostPort(key.address, key.port);
  const why = winner
    ? `it is taken by ${fullNameOf(winner)}`
    : `an address takes ${PortListSize.RANGES} ranges of a protocol, those of the oldest Services; use another address`;
  return { reason: 'FrontendConflict', message: `${where} is not served: ${why}` };
}

export class Problems {
  readonly #problems: Record<Topic, Map<string, readonly Problem[]>> = {
    plan: new Map(),
    write: new Map(),
    conflict: new Map(),
    tunnel: new Map(),
  };

  constructor(
    private readonly log: Logger,
    private readonly sendEvent: SendEvent,
    private readonly uidOf: (fullName: string) => string | undefined,
  ) {}

  /** Replaces a Service's problems on one topic, and reports the new ones. */
  set(topic: Topic, fullName: string, problems: readonly Problem[]): void {
    const known = this.#problems[topic];
    if (problems.length === 0) return void known.delete(fullName);
    const reported = new Set(known.get(fullName)?.map(({ message }) => message));
    known.set(fullName, problems);
    for (const problem of problems) if (!reported.has(problem.message)) this.report(fullName, problem);
  }

  setConflicts(conflicts: Iterable<Conflict>): void {
    const byLoser = new Map<string, Problem[]>([...this.#problems.conflict.keys()].map((name) => [name, []]));
    for (const conflict of conflicts) {
      const name = fullNameOf(conflict.loser);
      if (!byLoser.has(name)) byLoser.set(name, []);
      const problems = byLoser.get(name)!;
      if (problems.length < MAX_PROBLEMS_PER_REASON) problems.push(describe(conflict));
      else if (problems.length === MAX_PROBLEMS_PER_REASON) problems.push(moreProblems('FrontendConflict'));
    }
    for (const [name, problems] of byLoser) this.set('conflict', name, problems);
  }

  /** Logs a problem and sends its Event, without adding it to the list. */
  report(fullName: string, { reason, message }: Problem): void {
    this.log.warn({ service: fullName, reason }, message);
    const uid = this.uidOf(fullName);
    if (uid !== undefined) this.sendEvent({ kind: 'Service', ...splitName(fullName), uid }, reason, message);
  }

  first(count: number): ServiceProblem[] {
    const problems = [];
    for (const problem of this.list()) if (problems.push(problem) === count) break;
    return problems;
  }

  /** Lists first the Services that are not served as they are specified. */
  *list(): Generator<ServiceProblem> {
    for (const topic of ['write', 'conflict', 'plan', 'tunnel'] as const) {
      for (const [fullName, problems] of this.#problems[topic]) {
        for (const { reason, message } of problems) yield { ...splitName(fullName), reason, message };
      }
    }
  }
}
