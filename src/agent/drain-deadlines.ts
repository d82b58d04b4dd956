// Tracks the drain deadline of each removed endpoint. When one passes, the flow table is searched for the
// endpoint's connections, which are reset.

import { serviceIdOf } from '../compile/ids.js';
import type { Overdue } from '../dataplane/flow-cut.js';
import type { Backend, ServicePlan } from '../model/plan.js';
import { isRangePort } from '../model/port-ranges.js';
import { SAME_PORT } from '../model/targets.js';
import { messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';

/** After a search, wait this many times its duration. This bounds the searches' share of a core. */
const BACK_OFF_FACTOR = 9;
const MIN_BACK_OFF_MS = 250;
/**
 * These bound memory: a deadline can be a day away, and each change can remove all of a Service's backends or
 * ports.
 */
const MAX_REMOVED_BACKENDS = 65_536;
const MAX_DELETED_PORTS = 16_384;

interface Port {
  /** The port stands for port ranges, so a connection to a backend may have any port. */
  readonly isRange: boolean;
  listed: readonly Backend[];
  deadlineMs: number;
  /** The deadline of removed backends that are not in `due`: they left before a restart, or while `due` was full. */
  unknownBackendsDue: number;
  /** The deadline of each removed backend, by address and port. */
  readonly due: Map<string, number>;
}

const nameOf = (address: string, port: number): string => `${address} ${port}`;
const namesOf = (backends: readonly Backend[]) =>
  new Set(backends.map(({ address, port }) => nameOf(address, port)));

export class DrainDeadlines {
  readonly #idsByService = new Map<string, bigint[]>();
  readonly #ports = new Map<bigint, Port>();
  /** The earliest deadline of each port that still has one to come. */
  readonly #pending = new Map<bigint, number>();
  readonly #deleted = new Set<bigint>();
  /** The total size of all ports' `due` maps. */
  #removedBackends = 0;
  #timer: NodeJS.Timeout | undefined;
  #timerAt = Infinity;
  #backOffUntil = 0;

  constructor(
    private readonly cutFlows: (overdue: Overdue) => Promise<number>,
    private readonly log: Logger,
  ) {}

  /** Call it for each applied plan. An undefined plan means that the Service is gone, and with it all its endpoints. */
  follow(fullName: string, plan: ServicePlan | undefined): void {
    const before = this.#idsByService.get(fullName) ?? [];
    const ports = plan?.ports ?? [];
    if (before.length === 0 && ports.every(({ balancing }) => balancing.drainDeadlineSeconds === 0)) return;

    const present = new Set<bigint>();
    for (const port of ports) {
      const id = serviceIdOf(fullName, port);
      present.add(id);
      this.#deleted.delete(id);
      if (port.balancing.drainDeadlineSeconds > 0)
        this.#update(id, port.listed, port.balancing.drainDeadlineSeconds * 1000, isRangePort(port));
      else this.#forget(id);
    }
    for (const id of before.filter((each) => !present.has(each))) {
      this.#deleted.add(id);
      this.#update(id, [], this.#ports.get(id)!.deadlineMs);
    }
    for (const oldest of this.#deleted) {
      if (this.#deleted.size <= MAX_DELETED_PORTS) break;
      this.#forget(oldest);
    }
    const ids = [...present].filter((id) => this.#ports.has(id));
    if (ids.length > 0) this.#idsByService.set(fullName, ids);
    else this.#idsByService.delete(fullName);
  }

  #update(id: bigint, listed: readonly Backend[], deadlineMs: number, isRange = false): void {
    const due = performance.now() + deadlineMs;
    const port = this.#ports.get(id);
    if (!port) {
      this.#ports.set(id, { isRange, listed, deadlineMs, unknownBackendsDue: due, due: new Map() });
      return this.#expect(id, due);
    }
    const remaining = namesOf(listed);
    const removed = [...namesOf(port.listed)].filter((name) => !remaining.has(name));
    for (const name of removed) {
      if (port.due.delete(name)) this.#removedBackends--;
      if (this.#removedBackends < MAX_REMOVED_BACKENDS) {
        port.due.set(name, due);
        this.#removedBackends++;
      } else {
        // Backends beyond the limit share the latest deadline, so a reset may come late but never early.
        port.unknownBackendsDue = Math.max(port.unknownBackendsDue, due);
      }
    }
    if (removed.length > 0 || this.#deleted.has(id)) this.#expect(id, due);
    Object.assign(port, { listed, deadlineMs });
  }

  #forget(id: bigint): void {
    this.#removedBackends -= this.#ports.get(id)?.due.size ?? 0;
    this.#ports.delete(id);
    this.#pending.delete(id);
    this.#deleted.delete(id);
  }

  #expect(id: bigint, due: number): void {
    this.#pending.set(id, Math.min(due, this.#pending.get(id) ?? Infinity));
    this.#wakeAt(due);
  }

  #wakeAt(due: number): void {
    const at = Math.max(due, this.#backOffUntil);
    if (at >= this.#timerAt) return;
    clearTimeout(this.#timer);
    this.#timerAt = at;
    this.#timer = setTimeout(() => void this.#search(), Math.ceil(at - performance.now()) + 1).unref();
  }

  /** The returned test looks the port up at each call, since an endpoint may come back during a search. */
  #overdueTest(id: bigint, now: number): ReturnType<Overdue> {
    let listed: { of: readonly Backend[]; names: Set<string> } | undefined;
    return (address, number) => {
      const port = this.#ports.get(id);
      if (!port) return false;
      if (listed?.of !== port.listed) listed = { of: port.listed, names: namesOf(port.listed) };
      const name = nameOf(address, port.isRange ? SAME_PORT : number);
      return !listed.names.has(name) && (port.due.get(name) ?? port.unknownBackendsDue) <= now;
    };
  }

  async #search(): Promise<void> {
    const now = performance.now();
    this.#timerAt = this.#backOffUntil = Infinity;
    const ids = [...this.#pending].flatMap(([id, due]) => (due <= now ? [id] : []));
    const tests = new Map(ids.map((id) => [id, this.#overdueTest(id, now)]));
    try {
      const connections = ids.length > 0 ? await this.cutFlows((id) => tests.get(id)) : 0;
      if (connections > 0) this.log.info({ connections }, 'reset connections past their drain deadline');
      for (const id of ids) this.#settle(id, now);
    } catch (error) {
      this.log.warn(
        { reason: messageOf(error) },
        'cannot search the flows for drain deadlines; trying again',
      );
    }
    this.#backOffUntil =
      performance.now() + Math.max(MIN_BACK_OFF_MS, (performance.now() - now) * BACK_OFF_FACTOR);
    for (const due of this.#pending.values()) this.#wakeAt(due);
  }

  #settle(id: bigint, now: number): void {
    const port = this.#ports.get(id);
    if (!port) return;
    let next = port.unknownBackendsDue > now ? port.unknownBackendsDue : Infinity;
    for (const [name, due] of port.due) {
      if (due > now) next = Math.min(next, due);
      else if (port.unknownBackendsDue <= now) {
        port.due.delete(name);
        this.#removedBackends--;
      }
    }
    if (next < Infinity) this.#pending.set(id, next);
    else if (this.#deleted.has(id)) this.#forget(id);
    else this.#pending.delete(id);
  }
}
