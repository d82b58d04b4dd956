// Keeps the maps in step with the Services, one Service at a time.

import { isDeepStrictEqual } from 'node:util';
import { compileInSteps, compileService, compileServiceCidrs, reasonTooLarge } from '../compile/compile.js';
import type { Owner, OwnedEntries } from '../compile/frontend-claims.js';
import { fullNameOf } from '../compile/ids.js';
import { MAGLEV_ROWS } from '../compile/maglev.js';
import { byTable, NO_ENTRIES, type Entries, type Table } from '../compile/rows.js';
import { SERVICE_CIDRS } from '../dataplane/dump.js';
import { NOTHING, type ServiceTables } from '../dataplane/service-tables.js';
import { SIZE_FLAGS } from '../dataplane/sizes.js';
import type { ChangeKind } from '../metrics/metrics.js';
import { pauseIfDue } from '../support/pacing.js';
import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import type { PlanContext, PortPlan, ServicePlan } from '../model/plan.js';
import { planService } from '../model/service.js';
import { messageOf } from '../support/errors.js';
import { Backlog, type Queued } from './backlog.js';
import { addCounts, expectedEntries, KEEP_ENTRIES_FROM, type Counts } from './costs.js';
import { isEmpty, slicesIn, withoutSlice, withSlice, type SliceSet } from './slice-set.js';
import { SYSTEM_CLOCK, Throttle, type Clock } from './throttle.js';

/** Of the Services that wait for room, so many are tried in one batch. */
const RETRIES_PER_BATCH = 64;
const FAILED_WRITE_RETRY_MS = 2000;

export interface Refusal {
  readonly reason: 'TableFull' | 'MemoryFull' | 'TooLarge' | 'CompileFailed' | 'WriteFailed';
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
  /** Every change has been dealt with, except those in `moreQueued`. With that, another batch will follow. */
  batchDone(batch: { scope: 'full' | 'partial'; seconds: number; moreQueued: Queued | undefined }): void;
  /** Nothing more will be written. */
  failed(error: unknown): void;
}

/** What the reconciler asks of the memory budget, and tells it. */
export interface Gate {
  /** The message for a Service that does not fit. */
  readonly advice: string;
  /** Whether some of a Service's records were dropped, so that it must stay as it is. */
  lacksRecords(fullName: string): boolean;
  canCompile(counts: Counts): boolean;
  testOfChange(fullName: string, from: Entries, to: Entries): () => boolean;
  /** `changed` follows for each Service that the maps hold. */
  adopting(): void;
  changed(fullName: string, from: Entries, to: Entries): void;
}

interface Tracked {
  service: ServiceRecord | undefined;
  slices: SliceSet;
  /** What the maps hold. */
  owner: Owner;
}

/** Records never change, so they stand for the entries that they compile to. */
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

function keeping(service: Owner['service'], entries: Entries): OwnedEntries {
  return { owner: { service, entries: () => entries }, entries };
}

function addExpected(sum: Record<Table, number>, { service, slices }: Tracked): Counts {
  if (!service) return sum;
  for (const slice of slices.values()) addCounts(sum, expectedEntries(slice));
  return addCounts(sum, expectedEntries(service));
}

/** The records do not show these rows. A port can have a table for each of its two sets. */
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
  readonly #gate: Gate;
  readonly #tracked = new Map<string, Tracked>();
  /** With the test of whether there is room now. */
  readonly #waitingForRoom = new Map<string, () => boolean>();
  /** One timer each, however often a Service changes while its writes fail. */
  readonly #waitingToRetry = new Set<string>();
  readonly #backlog = new Backlog();
  readonly #throttle: Throttle;
  #dirty = new Set<string>();
  #everythingIsDirty = true;
  #context: PlanContext | undefined;
  #tables: ServiceTables | undefined;
  #working = true;
  /** The Service whose turn it is. */
  #current: string | undefined;
  /** The Service whose entries are being written. */
  #writing: string | undefined;
  #writeCount = 0;

  constructor(listener: ReconcilerListener, gate: Gate, clock: Clock = SYSTEM_CLOCK) {
    this.#gate = gate;
    this.#listener = listener;
    this.#throttle = new Throttle(clock, (name) => {
      if (this.#backlog.has(name)) this.#touch(name);
    });
  }

  /** The records that the agent has for a Service, which the maps may lag behind. */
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

  /** The records that the state in the maps keeps alive. */
  recordsHeldBy(fullName: string): (ServiceRecord | SliceRecord)[] {
    const owner = this.#tracked.get(fullName)?.owner;
    return owner instanceof Inputs ? [owner.service, ...owner.slices] : [];
  }

  recheck(fullName: string): void {
    this.#touch(fullName);
  }

  /** Frees what is kept of a Service without records or entries, ahead of its turn. */
  forgetIfUnused(fullName: string): void {
    if (fullName === this.#current || this.hasRecords(fullName) || this.isServed(fullName)) return;
    this.#tracked.delete(fullName);
    this.#waitingForRoom.delete(fullName);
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

  /** What the maps hold for a Service. Undefined while that is changing. */
  settledOwnerOf(fullName: string): Owner | undefined {
    return this.#writing === fullName ? undefined : this.#tracked.get(fullName)?.owner;
  }

  /** Undefined during a write. */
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

  /** Adopts the maps and prunes them, so call it only with a context and once every watch has synced. */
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
    // The first batch covers all that comes before the start.
    if (this.#tables) this.#backlog.add(fullName, kind);
    return this.#defer(fullName) ? this.#track(fullName) : this.#touch(fullName);
  }

  /** A change to the Service itself never waits, because it may free a frontend that another Service claims. */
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

  /** What arrives in one turn of the event loop, or during a batch, makes one batch. */
  #schedule(): void {
    if (this.#working) return;
    this.#working = true;
    setImmediate(() => void this.#work(this.#tables!).catch((error) => this.#listener.failed(error)));
  }

  async #adopt(tables: ServiceTables): Promise<void> {
    // A Service that is gone outranks all others until its turn, which hands each frontend to its final owner.
    const identify = (name: string) => this.#tracked.get(name)?.service ?? NOTHING.owner.service;
    this.#gate.adopting();
    await tables.adopt(identify, (name, { owner, entries }) => {
      this.#touch(name).owner = owner;
      this.#gate.changed(name, NO_ENTRIES, entries);
    });
    if (tables.used.frontends > 0) return;
    const expected = byTable(() => 0);
    for (const tracked of this.#tracked.values()) addExpected(expected, tracked);
    // This only saves growing in steps. If it fails, each Service that needs the room tries again and reports it.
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
        // Slices that changed during the write wait for the rest that it has just earned.
        if (this.#defer(name)) this.#dirty.delete(name);
        else if (this.#backlog.has(name)) this.#dirty.add(name);
        await pauseIfDue();
      }
      this.#retryWhereThereIsRoom();
      this.#throttle.prune();
      const isLast = !this.#everythingIsDirty && this.#dirty.size === 0 && this.#backlog.isEmpty;
      const moreQueued = isLast ? undefined : this.queued;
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

  #retryWhereThereIsRoom(): void {
    let retries = 0;
    for (const [name, hasRoom] of this.#waitingForRoom) {
      if (!hasRoom()) continue;
      this.#dirty.add(name);
      if (++retries === RETRIES_PER_BATCH) return;
    }
  }

  /** A closure made in #reconcile would keep the whole plan alive while its Service waits. */
  #testOfCompiling(counts: Counts): () => boolean {
    return () => this.#gate.canCompile(counts);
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
  ): Promise<OwnedEntries> {
    const context = this.#context!;
    if (name === SERVICE_CIDRS)
      return keeping(NOTHING.owner.service, compileServiceCidrs(context.serviceCidrs));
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
    return { owner: new Inputs(service, inputs, context), entries };
  }

  async #reconcile(name: string, tables: ServiceTables): Promise<void> {
    this.#waitingForRoom.delete(name);
    this.#dirty.delete(name);
    this.#backlog.take(name);
    const tracked = this.#tracked.get(name);
    if (!tracked) return;
    if (this.#gate.lacksRecords(name)) return;
    const { service, owner } = tracked;
    let plan: ServicePlan | undefined;
    const refuse = (reason: Refusal['reason'], message: string) =>
      this.#listener.refused(name, { reason, message }, service, owner === NOTHING.owner ? undefined : plan);

    const waitForMemory = (hasRoom: () => boolean) => {
      this.#waitingForRoom.set(name, hasRoom);
      refuse('MemoryFull', this.#gate.advice);
    };

    let wanted;
    try {
      const expected = addExpected(
        byTable(() => 0),
        tracked,
      );
      if (!this.#gate.canCompile(expected)) return waitForMemory(this.#testOfCompiling(expected));
      plan = service && planService(service, slicesIn(tracked.slices), this.#context!);
      const excess = plan && reasonTooLarge(plan, tables.sizes);
      if (excess !== undefined) return refuse('TooLarge', excess);
      const toCompile = { ...expected, backends: expected.backends + (plan ? maglevRowsIn(plan) : 0) };
      if (!this.#gate.canCompile(toCompile)) return waitForMemory(this.#testOfCompiling(toCompile));
      wanted = await this.#compile(name, tracked, plan);
    } catch (error) {
      return refuse('CompileFailed', messageOf(error));
    }
    await pauseIfDue();
    const entries = owner.entries();
    const fits = this.#gate.testOfChange(name, entries, wanted.entries);
    if (!fits()) return waitForMemory(fits);
    this.#writing = name;
    this.#writeCount++;
    const outcome = await tables.replace({ owner, entries }, wanted);
    this.#writing = undefined;
    if (outcome.kind === 'no room') {
      const { table } = outcome.shortage;
      this.#waitingForRoom.set(name, tables.hasRoom.bind(tables, outcome.shortage));
      const flag = SIZE_FLAGS[table];
      return refuse('TableFull', `the ${table} table is full${flag ? `; raise ${flag}` : ''}`);
    }
    if (outcome.kind === 'failed') {
      this.#retryLater(name);
      return refuse('WriteFailed', messageOf(outcome.error));
    }
    tracked.owner = wanted.owner;
    this.#gate.changed(name, entries, wanted.entries);
    if (wanted === NOTHING && !this.hasRecords(name)) this.#tracked.delete(name);
    this.#listener.applied(name, service, plan);
  }
}
