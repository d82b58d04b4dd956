// What is wrong with which Service. Each problem is told once, in the log and an Event, and stays listed.

import type { Conflict } from '../compile/frontend-claims.js';
import { fullNameOf } from '../compile/ids.js';
import { readRow } from '../compile/rows.js';
import type { ServiceProblem } from '../control/status.js';
import { frontend, FrontendKind } from '../layout/layout.generated.js';
import type { Subject } from '../kube/events.js';
import { MAX_PROBLEMS_PER_REASON, moreProblems } from '../model/problems.js';
import { formatHostPort } from '../support/address.js';
import type { Logger } from '../support/log.js';

export interface Finding {
  readonly reason: string;
  readonly message: string;
}

type Topic = 'plan' | 'write' | 'conflict';
type SendEvent = (subject: Subject, reason: string, message: string) => void;

function splitName(fullName: string): { namespace: string; name: string } {
  const slash = fullName.indexOf('/');
  return { namespace: fullName.slice(0, Math.max(slash, 0)), name: fullName.slice(slash + 1) };
}

function describe({ row, winner }: Conflict): Finding {
  const { key, kind } = readRow(frontend, row);
  const where =
    kind === FrontendKind.NODE_PORT ? `node port ${key.port}` : formatHostPort(key.address, key.port);
  return {
    reason: 'FrontendConflict',
    message: `${where} is not served: it is taken by ${fullNameOf(winner)}`,
  };
}

export class Problems {
  readonly #findings: Record<Topic, Map<string, readonly Finding[]>> = {
    plan: new Map(),
    write: new Map(),
    conflict: new Map(),
  };

  constructor(
    private readonly log: Logger,
    private readonly sendEvent: SendEvent,
    private readonly uidOf: (fullName: string) => string | undefined,
  ) {}

  /** Replaces a Service's findings on one topic. */
  set(topic: Topic, fullName: string, findings: readonly Finding[]): void {
    const known = this.#findings[topic];
    if (findings.length === 0) return void known.delete(fullName);
    const told = new Set(known.get(fullName)?.map(({ message }) => message));
    known.set(fullName, findings);
    for (const finding of findings) if (!told.has(finding.message)) this.tell(fullName, finding);
  }

  setConflicts(conflicts: Iterable<Conflict>): void {
    const byLoser = new Map<string, Finding[]>([...this.#findings.conflict.keys()].map((name) => [name, []]));
    for (const conflict of conflicts) {
      const name = fullNameOf(conflict.loser);
      if (!byLoser.has(name)) byLoser.set(name, []);
      const findings = byLoser.get(name)!;
      if (findings.length < MAX_PROBLEMS_PER_REASON) findings.push(describe(conflict));
      else if (findings.length === MAX_PROBLEMS_PER_REASON) findings.push(moreProblems('FrontendConflict'));
    }
    for (const [name, findings] of byLoser) this.set('conflict', name, findings);
  }

  /** Reports without listing. */
  tell(fullName: string, { reason, message }: Finding): void {
    this.log.warn({ service: fullName, reason }, message);
    const uid = this.uidOf(fullName);
    if (uid !== undefined) this.sendEvent({ kind: 'Service', ...splitName(fullName), uid }, reason, message);
  }

  first(count: number): ServiceProblem[] {
    const problems = [];
    for (const problem of this.list()) if (problems.push(problem) === count) break;
    return problems;
  }

  /** Services that are not in the state they ask for come first. */
  *list(): Generator<ServiceProblem> {
    for (const topic of ['write', 'conflict', 'plan'] as const) {
      for (const [fullName, findings] of this.#findings[topic]) {
        for (const { reason, message } of findings) yield { ...splitName(fullName), reason, message };
      }
    }
  }
}
