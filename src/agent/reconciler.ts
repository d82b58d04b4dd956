// Keeps the maps in step with the Services, one Service at a time.

import { isDeepStrictEqual } from 'node:util';
import { compileInSteps, compileService, compileServiceCidrs, reasonTooLarge } from '../compile/compile.js';
import type { Owner, OwnedEntries } from '../compile/frontend-claims.js';
import { fullNameOf } from '../compile/ids.js';
import { MAGLEV_ROWS } from '../compile/maglev.js';
import { byTable, NO_ENTRIES, type Entries, type Table } from '../compile/rows.js';
import { closedToOutside } from '../compile/source-ranges.js';
import { SERVICE_CIDRS } from '../dataplane/dump.js';
import { NOTHING, type ServiceTables } from '../dataplane/service-tables.js';
import { SIZE_FLAGS } from '../dataplane/sizes.js';
import type { ChangeKind } from '../metrics/kube-proxy.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Annotations, ServiceRecord, SliceRecord } from '../kube/records.js';
import { hasAny } from '../model/annotations.js';
import type { PlanContext, PortPlan, ServicePlan } from '../model/plan.js';
import { rangePortsOf } from '../model/port-ranges.js';
import { planService } from '../model/service.js';
import { outsideRangesOf, type OutsideRanges } from '../model/source-ranges.js';
import { messageOf } from '../support/errors.js';
import { Backlog, type Queued } from './backlog.js';
import { addCounts, expectedEntries, KEEP_ENTRIES_FROM, type Counts } from './costs.js';
import { isEmpty, slicesIn, withoutSlice, withSlice, type SliceSet } from './slice-set.js';
import { SYSTEM_CLOCK, Throttle, type Clock } from './throttle.js';

/** The most Services waiting for capacity that are retried in one batch. */
const RETRIES_PER_BATCH = 64;
const FAILED_WRITE_RETRY_MS = 2000;

export interface Refusal {
  readonly reason: 'TableFull' | 'MemoryFull' | 'TooLarge' | 'CompileFailed' | 'WriteFailed';
  readonly message: string;
}

export interface ReconcilerListener {
  /** The plan is now in the maps. If `service` is undefined, the Service has been removed. */
  applied(fullName: string, service: ServiceRecord | undefined, plan: ServicePlan | undefined): void;
  /** The Service keeps its previous state. `plan`, the refused plan, is given only if there is a previous state. */
  refused(
    fullName: string,
    refusal: Refusal,
    service: ServiceRecord | undefined,
    plan: ServicePlan | undefined,
  ): void;
  /** The Service's previous state has been closed to outside clients, because its source ranges are not in force. */
  closed(fullName: string): void;
  /** Every change has been handled, except those in `moreQueued`. If any are left, another batch will follow. */
  batchDone(batch: { scope: 'full' | 'partial'; seconds: number; moreQueued: Queued | undefined }): void;
  /** The reconciler has stopped, and will write nothing more. */
  failed(error: unknown): void;
}

/** The reconciler's interface to the memory budget. */
export interface MemoryAccount {
  /** The message for a Service that does not fit. */
  readonly advice: string;
  /** Whether some of a Service's records were dropped. Its entries must then stay as they are. */
  lacksRecords(fullName: string): boolean;
  canCompile(counts: Counts): boolean;
  changeFitCheck(fullName: string, from: Entries, to: Entries): () => boolean;
  /** Called before the maps are adopted. `changed` is then called for each Service found in them. */
  adopting(): void;
  changed(fullName: string, from: Entries, to: Entries): void;
}

interface Tracked {
  service: ServiceRecord | undefined;
  slices: SliceSet;
  /** The state of the Service that is in the maps. */
  owner: Owner;
}

/**
 * Keeps a Service's records in place of its entries. Records are immutable, so they always compile to the same
 * entries.
 */
class Inputs implements Owner {
  constructor(
    readonly service: ServiceRecord,
    readonly slices: readonly SliceRecord[],
    private readonly context: PlanContext,
  ) {}

  entries(): Entries {
    return compileService(fullNameOf(this.service), planService(this.service, this.slices, this.context));
  }
}

/** An earlier state of a Service, less the outside clients that its newer source ranges may bar. */
class Closed implements Owner {
  readonly service: Owner['service'];

  constructor(
    readonly earlier: Owner,
    private readonly wanted: OutsideRanges,
  ) {
    this.service = earlier.service;
  }

  entries(): Entries {
    const entries = this.earlier.entries();
    return closedToOutside(entries, this.wanted) ?? entries;
  }
}

function withKeptEntries(service: Owner['service'], entries: Entries): OwnedEntries {
  return { owner: { service, entries: () => entries }, entries };
}

function addExpected(sum: Record<Table, number>, { service, slices }: Tracked): Counts {
  if (!service) return sum;
  const rangePorts = rangePortsOf(service).length;
  for (const slice of slices.values()) addCounts(sum, expectedEntries(slice, rangePorts));
  return addCounts(sum, expectedEntries(service));
}

/**
 * Counts Maglev rows, which an estimate from the records misses. Each of a port's two backend sets can have a
 * table.
 */
function maglevRowsIn({ ports }: ServicePlan): number {
  const tablesOf = ({ cluster, local }: PortPlan) => Math.sign(cluster.length) + Math.sign(local.length);
  return ports.reduce(
    (sum, port) => sum + (port.balancing.algorithm === 'maglev' ? tablesOf(port) * MAGLEV_ROWS : 0),
    0,
  );
}

const NO_SLICES: readonly SliceRecord[] = [];

export class Reconciler {
  readonly #listener: ReconcilerListener;
  readonly #memory: MemoryAccount;
  readonly #tracked = new Map<string, Tracked>();
  /** The Services that did not fit, each with a check of whether it fits now. */
  readonly #waitingForCapacity = new Map<string, () => boolean>();
  /** The Services with a retry timer. Each has one timer, however often it changes while its writes fail. */
  readonly #waitingToRetry = new Set<string>();
  /** The annotations of Services whose records were dropped, until their source ranges have been compared. */
  readonly #dropped = new Map<string, Annotations>();
  readonly #backlog = new Backlog();
  readonly #throttle: Throttle;
  #dirty = new Set<string>();
  #everythingIsDirty = true;
  #context: PlanContext | undefined;
  #tables: ServiceTables | undefined;
  #working = true;
  /** The Service that is being reconciled. */
  #current: string | undefined;
  /** The Service whose entries are being written. */
  #writing: string | undefined;
  #writeCount = 0;

  constructor(listener: ReconcilerListener, memory: MemoryAccount, clock: Clock = SYSTEM_CLOCK) {
    this.#memory = memory;
    this.#listener = listener;
    this.#throttle = new Throttle(clock, (name) => {
      if (this.#backlog.has(name)) this.#touch(name);
    });
  }

  /** A Service's latest records. The maps may lag behind them. */
  inputsOf(
    fullName: string,
  ): { service: ServiceRecord | undefined; slices: readonly SliceRecord[] } | undefined {
    const tracked = this.#tracked.get(fullName);
    return tracked && { service: tracked.service, slices: slicesIn(tracked.slices) };
  }

  hasRecords(fullName: string): boolean {
    const tracked = this.#tracked.get(fullName);
    return tracked !== undefined && (tracked.service !== undefined || !isEmpty(tracked.slices));
  }

  isServed(fullName: string): boolean {
    return (this.#tracked.get(fullName)?.owner ?? NOTHING.owner) !== NOTHING.owner;
  }

  /** The records that stay in memory because the Service's state in the maps refers to them. */
  recordsHeldBy(fullName: string): (ServiceRecord | SliceRecord)[] {
    let owner = this.#tracked.get(fullName)?.owner;
    while (owner instanceof Closed) owner = owner.earlier;
    return owner instanceof Inputs ? [owner.service, ...owner.slices] : [];
  }

  recheck(fullName: string): void {
    this.#touch(fullName);
  }

  /** Takes the newest annotations of a served Service whose records are not kept. */
  noteDropped(fullName: string, annotations: Annotations): void {
    if (!hasAny(annotations)) return void this.#dropped.delete(fullName);
    this.#dropped.set(fullName, annotations);
    this.#touch(fullName);
  }

  /** Forgets a Service that has neither records nor entries, without waiting for its batch. */
  forgetIfUnused(fullName: string): void {
    if (fullName === this.#current || this.hasRecords(fullName) || this.isServed(fullName)) return;
    this.#tracked.delete(fullName);
    this.#waitingForCapacity.delete(fullName);
  }

  get context(): PlanContext | undefined {
    return this.#context;
  }

  get queued(): Queued {
    return this.#backlog.summary();
  }

  names(): string[] {
    return [...this.#tracked.keys()];
  }

  /** The state of a Service that is in the maps. Undefined while the Service is being written. */
  settledOwnerOf(fullName: string): Owner | undefined {
    return this.#writing === fullName ? undefined : this.#tracked.get(fullName)?.owner;
  }

  /** How many writes there have been. Undefined during a write. */
  get writeCount(): number | undefined {
    return this.#writing === undefined ? this.#writeCount : undefined;
  }

  upsertService(service: ServiceRecord): void {
    this.#change(fullNameOf(service), 'service').service = service;
  }

  removeService(service: ServiceRecord): void {
    this.#change(fullNameOf(service), 'service').service = undefined;
  }

  upsertSlice(slice: SliceRecord, previous: SliceRecord | undefined): void {
    if (previous) this.#removeSlice(previous, undefined);
    if (slice.serviceName === '') return;
    const tracked = this.#change(`${slice.namespace}/${slice.serviceName}`, 'endpoint');
    tracked.slices = withSlice(tracked.slices, slice);
  }

  removeSlice(slice: SliceRecord): void {
    this.#removeSlice(slice, 'endpoint');
  }

  setContext(context: PlanContext): void {
    if (isDeepStrictEqual(context, this.#context)) return;
    this.#context = context;
    this.#everythingIsDirty = true;
    this.#schedule();
  }

  /** Adopts the maps and prunes them, so call it only after `setContext`, once every watch has synced. */
  start(tables: ServiceTables): void {
    this.#tables = tables;
    void this.#adopt(tables)
      .then(() => this.#work(tables))
      .catch((error) => this.#listener.failed(error));
  }

  #removeSlice(slice: SliceRecord, kind: 'endpoint' | undefined): void {
    if (slice.serviceName === '') return;
    const tracked = this.#change(`${slice.namespace}/${slice.serviceName}`, kind);
    tracked.slices = withoutSlice(tracked.slices, slice.name);
  }

  #change(fullName: string, kind: ChangeKind | undefined): Tracked {
    // Changes from before `start` need no backlog entry, because the first batch covers every Service.
    if (this.#tables) this.#backlog.add(fullName, kind);
    return this.#defer(fullName) ? this.#track(fullName) : this.#touch(fullName);
  }

  /**
   * Only slice changes are throttled. A change to the Service itself may free a frontend that another Service
   * claims.
   */
  #defer(fullName: string): boolean {
    return this.#backlog.hasOnlySlices(fullName) && this.#throttle.defer(fullName);
  }

  #track(fullName: string): Tracked {
    let tracked = this.#tracked.get(fullName);
    if (!tracked) {
      tracked = { service: undefined, slices: NO_SLICES, owner: NOTHING.owner };
      this.#tracked.set(fullName, tracked);
    }
    return tracked;
  }

  #touch(fullName: string): Tracked {
    if (!this.#everythingIsDirty) this.#dirty.add(fullName);
    this.#schedule();
    return this.#track(fullName);
  }

  /** All changes that arrive in one turn of the event loop, or during a batch, form one batch. */
  #schedule(): void {
    if (this.#working) return;
    this.#working = true;
    setImmediate(() => void this.#work(this.#tables!).catch((error) => this.#listener.failed(error)));
  }

  async #adopt(tables: ServiceTables): Promise<void> {
    // A Service deleted while the agent was down gets the oldest possible identity, so it wins every conflict
    // until it is reconciled. Each of its frontends then passes straight to its final owner.
    const identify = (name: string) => this.#tracked.get(name)?.service ?? NOTHING.owner.service;
    this.#memory.adopting();
    await tables.adopt(identify, (name, { owner, entries }) => {
      this.#touch(name).owner = owner;
      this.#memory.changed(name, NO_ENTRIES, entries);
    });
    if (tables.used.frontends > 0) return;
    const expected = byTable(() => 0);
    for (const tracked of this.#tracked.values()) addExpected(expected, tracked);
    // Reserving only avoids growing the maps in steps. If it fails, each Service that needs the capacity tries
    // again and reports the failure.
    await tables.reserve(expected, false).catch(() => {});
  }

  async #work(tables: ServiceTables): Promise<void> {
    while (this.#everythingIsDirty || this.#dirty.size > 0) {
      const started = performance.now();
      const scope = this.#everythingIsDirty ? 'full' : 'partial';
      const names = this.#everythingIsDirty ? this.#allNames() : this.#dirty;
      this.#dirty = new Set();
      this.#everythingIsDirty = false;
      if (scope === 'full') this.#backlog.takeAll();
      for (const name of names) {
        this.#current = name;
        if (scope === 'full') await this.#reconcile(name, tables);
        else await this.#throttle.charge(name, () => this.#reconcile(name, tables));
        this.#current = undefined;
        // Slice changes that arrived during the write must wait for the back-off that this write caused.
        if (this.#defer(name)) this.#dirty.delete(name);
        else if (this.#backlog.has(name)) this.#dirty.add(name);
        await pauseIfDue();
      }
      this.#retryThoseThatFit();
      this.#throttle.prune();
      const isLast = !this.#everythingIsDirty && this.#dirty.size === 0 && this.#backlog.isEmpty;
      const moreQueued = isLast ? undefined : this.queued;
      this.#listener.batchDone({ scope, seconds: (performance.now() - started) / 1000, moreQueued });
      if (scope === 'full') await tables.trim();
    }
    this.#working = false;
  }

  /** The ServiceCIDRs come last: once they are written, packets to a cluster IP that is not yet written are dropped. */
  *#allNames(): Generator<string> {
    for (const name of this.#tracked.keys()) if (name !== SERVICE_CIDRS) yield name;
    yield SERVICE_CIDRS;
  }

  #retryThoseThatFit(): void {
    let retries = 0;
    for (const [name, hasCapacity] of this.#waitingForCapacity) {
      if (!hasCapacity()) continue;
      this.#dirty.add(name);
      if (++retries === RETRIES_PER_BATCH) return;
    }
  }

  /**
   * This is a separate method because a closure made in #reconcile would keep the whole plan alive while its
   * Service waits.
   */
  #compileFitCheck(counts: Counts): () => boolean {
    return () => this.#memory.canCompile(counts);
  }

  #retryLater(name: string): void {
    if (this.#waitingToRetry.has(name)) return;
    this.#waitingToRetry.add(name);
    setTimeout(() => {
      this.#waitingToRetry.delete(name);
      this.#touch(name);
    }, FAILED_WRITE_RETRY_MS).unref();
  }

  /**
   * Call this with no await after making the plan. It captures the inputs before its first pause, so they match
   * the plan.
   */
  async #compile(
    name: string,
    { service, slices }: Tracked,
    plan: ServicePlan | undefined,
  ): Promise<OwnedEntries> {
    const context = this.#context!;
    if (name === SERVICE_CIDRS)
      return withKeptEntries(NOTHING.owner.service, compileServiceCidrs(context.serviceCidrs));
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
    if (entries.members.length >= KEEP_ENTRIES_FROM) return withKeptEntries(service, entries);
    return { owner: new Inputs(service, inputs, context), entries };
  }

  async #reconcile(name: string, tables: ServiceTables): Promise<void> {
    this.#waitingForCapacity.delete(name);
    this.#dirty.delete(name);
    this.#backlog.take(name);
    const tracked = this.#tracked.get(name);
    if (!tracked) return;
    const { owner } = tracked;
    const annotations = tracked.service?.annotations ?? this.#dropped.get(name);
    this.#dropped.delete(name);
    if (!this.#memory.lacksRecords(name)) await this.#update(name, tracked, tables);
    if (annotations && tracked.owner === owner && owner !== NOTHING.owner)
      await this.#closeIfTooOpen(name, tracked, annotations, tables);
  }

  /** A Service that keeps its last state must not go on admitting clients whom veer.io/source-ranges now bars. */
  async #closeIfTooOpen(
    name: string,
    tracked: Tracked,
    annotations: Annotations,
    tables: ServiceTables,
  ): Promise<void> {
    const wanted = outsideRangesOf(annotations, () => {});
    if (!wanted) return;
    const from = { owner: tracked.owner, entries: tracked.owner.entries() };
    const entries = closedToOutside(from.entries, wanted);
    if (!entries) return;
    const owner = new Closed(from.owner, wanted);
    if ((await this.#write(name, tables, from, { owner, entries })).kind !== 'applied') {
      if (!tracked.service && !this.#dropped.has(name)) this.#dropped.set(name, annotations);
      return this.#retryLater(name);
    }
    tracked.owner = owner;
    this.#listener.closed(name);
  }

  async #write(name: string, tables: ServiceTables, from: OwnedEntries, to: OwnedEntries) {
    this.#writing = name;
    this.#writeCount++;
    const result = await tables.replace(from, to);
    this.#writing = undefined;
    return result;
  }

  async #update(name: string, tracked: Tracked, tables: ServiceTables): Promise<void> {
    const { service, owner } = tracked;
    let plan: ServicePlan | undefined;
    const refuse = (reason: Refusal['reason'], message: string) =>
      this.#listener.refused(name, { reason, message }, service, owner === NOTHING.owner ? undefined : plan);

    const waitForMemory = (hasCapacity: () => boolean) => {
      this.#waitingForCapacity.set(name, hasCapacity);
      refuse('MemoryFull', this.#memory.advice);
    };

    let wanted;
    try {
      const expected = addExpected(
        byTable(() => 0),
        tracked,
      );
      if (!this.#memory.canCompile(expected)) return waitForMemory(this.#compileFitCheck(expected));
      plan = service && planService(service, slicesIn(tracked.slices), this.#context!);
      const excess = plan && reasonTooLarge(plan, tables.sizes);
      if (excess !== undefined) return refuse('TooLarge', excess);
      const toCompile = { ...expected, backends: expected.backends + (plan ? maglevRowsIn(plan) : 0) };
      if (!this.#memory.canCompile(toCompile)) return waitForMemory(this.#compileFitCheck(toCompile));
      wanted = await this.#compile(name, tracked, plan);
    } catch (error) {
      return refuse('CompileFailed', messageOf(error));
    }
    await pauseIfDue();
    const entries = owner.entries();
    const fits = this.#memory.changeFitCheck(name, entries, wanted.entries);
    if (!fits()) return waitForMemory(fits);
    const result = await this.#write(name, tables, { owner, entries }, wanted);
    if (result.kind === 'full') {
      const { table } = result.shortage;
      this.#waitingForCapacity.set(name, tables.hasCapacity.bind(tables, result.shortage));
      const flag = SIZE_FLAGS[table];
      return refuse('TableFull', `the ${table} table is full${flag ? `; raise ${flag}` : ''}`);
    }
    if (result.kind === 'failed') {
      this.#retryLater(name);
      return refuse('WriteFailed', messageOf(result.error));
    }
    tracked.owner = wanted.owner;
    this.#memory.changed(name, entries, wanted.entries);
    if (wanted === NOTHING && !this.hasRecords(name)) this.#tracked.delete(name);
    this.#listener.applied(name, service, plan);
  }
}
