// Keeps the maps in step with the Services, one Service at a time.

import { isDeepStrictEqual } from 'node:util';
import { compileInSteps, compileService, compileServiceCidrs, reasonTooLarge } from '../compile/compile.js';
import type { Holder, Holding } from '../compile/frontend-claims.js';
import { fullNameOf } from '../compile/ids.js';
import type { Entries, Table } from '../compile/rows.js';
import { SERVICE_CIDRS } from '../dataplane/dump.js';
import { NOTHING, type ServiceTables, type Shortage } from '../dataplane/service-tables.js';
import { SIZE_FLAGS } from '../dataplane/sizes.js';
import { pauseIfDue } from '../support/pacing.js';
import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import type { PlanContext, ServicePlan } from '../model/plan.js';
import { planService } from '../model/service.js';
import { messageOf } from '../support/errors.js';
import { slicesIn, withoutSlice, withSlice, type SliceSet } from './slice-set.js';

/** Below this many backends, compiling a Service again costs little, and keeping its entries much. */
const KEEP_ENTRIES_FROM = 256;
/** Of the Services that wait for room, so many are tried in one batch. */
const RETRIES_PER_BATCH = 64;
const FAILED_WRITE_RETRY_MS = 2000;

export interface Refusal {
  readonly reason: 'TableFull' | 'TooLarge' | 'CompileFailed' | 'WriteFailed';
  readonly message: string;
}

export interface ReconcilerListener {
  /** The plan is in force. Without a record, the Service is gone. */
  applied(fullName: string, service: ServiceRecord | undefined, plan: ServicePlan | undefined): void;
  /** The Service keeps the state that it had. The plan that it asks for is given only if it has such a state. */
  refused(
    fullName: string,
    refusal: Refusal,
    service: ServiceRecord | undefined,
    plan: ServicePlan | undefined,
  ): void;
  /** Every change that came before this batch began has been dealt with. */
  batchDone(batch: { scope: 'full' | 'partial'; seconds: number; moreQueued: boolean }): void;
  /** Nothing more will be written. */
  failed(error: unknown): void;
}

interface Tracked {
  service: ServiceRecord | undefined;
  slices: SliceSet;
  /** What the maps hold. */
  holder: Holder;
}

/** Records never change, so they stand for the entries that they compile to. */
class Inputs implements Holder {
  constructor(
    readonly service: ServiceRecord,
    private readonly slices: readonly SliceRecord[],
    private readonly context: PlanContext,
  ) {}

  entries(): Entries {
    return compileService(fullNameOf(this.service), planService(this.service, this.slices, this.context));
  }
}

function keeping(service: Holder['service'], entries: Entries): Holding {
  return { holder: { service, entries: () => entries }, entries };
}

const NO_SLICES: readonly SliceRecord[] = [];

export class Reconciler {
  readonly #listener: ReconcilerListener;
  readonly #tracked = new Map<string, Tracked>();
  readonly #waitingForRoom = new Map<string, Shortage>();
  /** One timer each, however often a Service changes while its writes fail. */
  readonly #waitingToRetry = new Set<string>();
  #dirty = new Set<string>();
  #everythingIsDirty = true;
  #context: PlanContext | undefined;
  #tables: ServiceTables | undefined;
  #working = true;
  /** The Service whose entries are being written. */
  #writing: string | undefined;
  #writeCount = 0;

  constructor(listener: ReconcilerListener) {
    this.#listener = listener;
  }

  /** The records that the agent has for a Service, which the maps may lag behind. */
  inputsOf(
    fullName: string,
  ): { service: ServiceRecord | undefined; slices: readonly SliceRecord[] } | undefined {
    const tracked = this.#tracked.get(fullName);
    return tracked && { service: tracked.service, slices: slicesIn(tracked.slices) };
  }

  get context(): PlanContext | undefined {
    return this.#context;
  }

  names(): string[] {
    return [...this.#tracked.keys()];
  }

  /** What the maps hold for a Service. Undefined while that is changing. */
  settledHolderOf(fullName: string): Holder | undefined {
    return this.#writing === fullName ? undefined : this.#tracked.get(fullName)?.holder;
  }

  /** Undefined during a write. */
  get writeCount(): number | undefined {
    return this.#writing === undefined ? this.#writeCount : undefined;
  }

  upsertService(service: ServiceRecord): void {
    this.#touch(fullNameOf(service)).service = service;
  }

  removeService(service: ServiceRecord): void {
    this.#touch(fullNameOf(service)).service = undefined;
  }

  upsertSlice(slice: SliceRecord, previous: SliceRecord | undefined): void {
    if (previous) this.removeSlice(previous);
    if (slice.serviceName === '') return;
    const tracked = this.#touch(`${slice.namespace}/${slice.serviceName}`);
    tracked.slices = withSlice(tracked.slices, slice);
  }

  removeSlice(slice: SliceRecord): void {
    if (slice.serviceName === '') return;
    const tracked = this.#touch(`${slice.namespace}/${slice.serviceName}`);
    tracked.slices = withoutSlice(tracked.slices, slice.name);
  }

  setContext(context: PlanContext): void {
    if (isDeepStrictEqual(context, this.#context)) return;
    this.#context = context;
    this.#everythingIsDirty = true;
    this.#schedule();
  }

  /** Adopts the maps and prunes them, so call it only with a context and once every watch has synced. */
  start(tables: ServiceTables): void {
    this.#tables = tables;
    void this.#adopt(tables)
      .then(() => this.#work(tables))
      .catch((error) => this.#listener.failed(error));
  }

  #touch(fullName: string): Tracked {
    let tracked = this.#tracked.get(fullName);
    if (!tracked) {
      tracked = { service: undefined, slices: NO_SLICES, holder: NOTHING.holder };
      this.#tracked.set(fullName, tracked);
    }
    if (!this.#everythingIsDirty) this.#dirty.add(fullName);
    this.#schedule();
    return tracked;
  }

  /** What arrives in one turn of the event loop, or during a batch, makes one batch. */
  #schedule(): void {
    if (this.#working) return;
    this.#working = true;
    setImmediate(() => void this.#work(this.#tables!).catch((error) => this.#listener.failed(error)));
  }

  async #adopt(tables: ServiceTables): Promise<void> {
    // A Service that is gone outranks all others until its turn, which hands each frontend to its final owner.
    const identify = (name: string) => this.#tracked.get(name)?.service ?? NOTHING.holder.service;
    for (const [name, holder] of await tables.adopt(identify)) this.#touch(name).holder = holder;
    // This only saves growing in steps. If it fails, each Service that needs the room tries again and reports it.
    await tables.reserve(this.#expectedEntries(), false).catch(() => {});
  }

  /** About what the records will compile to, without planning them. */
  #expectedEntries(): Record<Table, number> {
    let [ports, frontends, backends] = [0, 0, 0];
    for (const { service, slices } of this.#tracked.values()) {
      if (!service?.clusterIPs.length) continue;
      ports += service.clusterIPs.length * service.ports.length;
      frontends += service.clusterIPs.length * (service.ports.length + 1);
      for (const slice of slices.values()) backends += slice.ports.length * slice.endpoints.length;
    }
    return { services: ports, ranges: 0, backends, members: backends, frontends };
  }

  async #work(tables: ServiceTables): Promise<void> {
    while (this.#everythingIsDirty || this.#dirty.size > 0) {
      const started = performance.now();
      const scope = this.#everythingIsDirty ? 'full' : 'partial';
      const names = this.#everythingIsDirty ? this.#allNames() : this.#dirty;
      this.#dirty = new Set();
      this.#everythingIsDirty = false;
      for (const name of names) {
        await this.#reconcile(name, tables);
        await pauseIfDue();
      }
      this.#retryWhereThereIsRoom(tables);
      const moreQueued = this.#everythingIsDirty || this.#dirty.size > 0;
      this.#listener.batchDone({ scope, seconds: (performance.now() - started) / 1000, moreQueued });
      if (scope === 'full') await tables.trim();
    }
    this.#working = false;
  }

  /** The ServiceCIDRs come last, because they drop what goes to a cluster IP that is not written yet. */
  *#allNames(): Generator<string> {
    for (const name of this.#tracked.keys()) if (name !== SERVICE_CIDRS) yield name;
    yield SERVICE_CIDRS;
  }

  #retryWhereThereIsRoom(tables: ServiceTables): void {
    let retries = 0;
    for (const [name, shortage] of this.#waitingForRoom) {
      if (!tables.hasRoom(shortage)) continue;
      this.#dirty.add(name);
      if (++retries === RETRIES_PER_BATCH) return;
    }
  }

  #retryLater(name: string): void {
    if (this.#waitingToRetry.has(name)) return;
    this.#waitingToRetry.add(name);
    setTimeout(() => {
      this.#waitingToRetry.delete(name);
      this.#touch(name);
    }, FAILED_WRITE_RETRY_MS).unref();
  }

  /** Call it in the turn that made the plan: it takes its inputs before it first pauses. */
  async #compile(
    name: string,
    { service, slices }: Tracked,
    plan: ServicePlan | undefined,
  ): Promise<Holding> {
    const context = this.#context!;
    if (name === SERVICE_CIDRS)
      return keeping(NOTHING.holder.service, compileServiceCidrs(context.serviceCidrs));
    if (!service || !plan) return NOTHING;
    const inputs = slicesIn(slices);
    const steps = compileInSteps(name, plan);
    let step;
    do {
      const pause = pauseIfDue();
      if (pause) await pause;
      step = steps.next();
    } while (!step.done);
    const entries = step.value;
    if (entries.members.length >= KEEP_ENTRIES_FROM) return keeping(service, entries);
    return { holder: new Inputs(service, inputs, context), entries };
  }

  async #reconcile(name: string, tables: ServiceTables): Promise<void> {
    this.#waitingForRoom.delete(name);
    this.#dirty.delete(name);
    const tracked = this.#tracked.get(name);
    if (!tracked) return;
    const { service, holder } = tracked;
    let plan: ServicePlan | undefined;
    const refuse = (reason: Refusal['reason'], message: string) =>
      this.#listener.refused(
        name,
        { reason, message },
        service,
        holder === NOTHING.holder ? undefined : plan,
      );

    let wanted;
    try {
      plan = service && planService(service, slicesIn(tracked.slices), this.#context!);
      const excess = plan && reasonTooLarge(plan, tables.sizes);
      if (excess !== undefined) return refuse('TooLarge', excess);
      wanted = await this.#compile(name, tracked, plan);
    } catch (error) {
      return refuse('CompileFailed', messageOf(error));
    }
    await pauseIfDue();
    this.#writing = name;
    this.#writeCount++;
    const outcome = await tables.replace({ holder, entries: holder.entries() }, wanted);
    this.#writing = undefined;
    if (outcome.kind === 'no room') {
      const { table } = outcome.shortage;
      this.#waitingForRoom.set(name, outcome.shortage);
      const flag = SIZE_FLAGS[table];
      return refuse('TableFull', `the ${table} table is full${flag ? `; raise ${flag}` : ''}`);
    }
    if (outcome.kind === 'failed') {
      this.#retryLater(name);
      return refuse('WriteFailed', messageOf(outcome.error));
    }
    tracked.holder = wanted.holder;
    if (wanted === NOTHING && !tracked.service && slicesIn(tracked.slices).length === 0)
      this.#tracked.delete(name);
    this.#listener.applied(name, service, plan);
  }
}
