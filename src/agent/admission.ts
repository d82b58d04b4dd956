// Decides which Services fit the memory budget.
//
// Records take heap whether or not their Service is served, so refusing map entries is not enough. When the
// records outgrow the budget, all the records of one Service are dropped, and only its name is kept. Services
// that are not yet served are dropped first. A dropped Service returns through a new list, once it may fit.

import { fullNameOf } from '../compile/ids.js';
import { byTable, type Entries } from '../compile/rows.js';
import { formatMebibytes } from '../dataplane/sizes.js';
import type { Metadata } from '../kube/metadata.js';
import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import type { RecordHandler } from '../kube/store.js';
import type { Budget } from './budget.js';
import { addCounts, expectedEntries, recordBytes, REFUSED_SERVICE, type Counts } from './costs.js';
import type { MemoryAccount, Reconciler } from './reconciler.js';

/** Listing again is costly for the API server, so it waits until this share of the capacity has been freed. */
const FREED_SHARE = 1 / 64;
/** Even if nothing was freed, list again after this long, because a dropped Service may have shrunk. */
const RETRY_MS = 600_000;
/** The shorter wait, used after a dropped Service that is still served changes, or a deleted one is created again. */
const SERVED_RETRY_MS = 30_000;

type AnyRecord = ServiceRecord | SliceRecord;

export interface AdmissionOptions {
  readonly budget: Budget;
  /** The Services that were in the maps when the agent started. */
  readonly inherited: Set<string>;
  readonly reconciler: () => Reconciler;
  /** Removes a record from its store. The store then calls the handler's `remove`. */
  readonly forget: (record: AnyRecord) => void;
  /** Resolves when the Services and the slices have both been listed again. */
  readonly relist: () => Promise<unknown>;
  /** Reports whether a Service is now refused because its records were dropped. */
  readonly report: (fullName: string, isRefused: boolean) => void;
}

const ownerOf = (record: AnyRecord) =>
  'endpoints' in record ? `${record.namespace}/${record.serviceName}` : fullNameOf(record);

export class Admission implements MemoryAccount {
  readonly advice: string;
  readonly #budget: Budget;
  /** The Services that have records but are not yet served. */
  readonly #waiting = new Set<string>();
  /** An estimate of the map entries that the waiting Services will need. */
  readonly #expected = byTable(() => 0);
  /** The Services whose records were dropped. A deleted Service stays listed, because its slices may outlive it. */
  readonly #dropped = new Map<string, 'refused' | 'deleted' | 'listing'>();
  /** By Service, the bytes of dropped records that stay in memory because its served state refers to them. */
  readonly #retained = new Map<string, number>();
  /** The lowest free memory since the last drop. */
  #leastFree = Infinity;
  #listedAt = performance.now();
  #retryMs = RETRY_MS;
  #listing = false;

  constructor(private readonly options: AdmissionOptions) {
    this.#budget = options.budget;
    this.advice = `it does not fit the agent's memory limit of ${formatMebibytes(options.budget.limit)}; raise the memory limit`;
  }

  /** Wraps the handler of Services or of slices, so that each record is counted against the budget. */
  guard<T extends AnyRecord>(kind: 'service' | 'slice', handler: RecordHandler<T>): RecordHandler<T> {
    return {
      ignores: (metadata, isDeleted) => this.#ignores(kind, metadata, isDeleted),
      upsert: (record, previous) => {
        const name = ownerOf(record);
        const formerOwner = previous && ownerOf(previous);
        const freed = previous ? this.#count(formerOwner!, previous, -1) : 0;
        if (!this.#isServed(name)) this.#waiting.add(name);
        const taken = this.#count(name, record, 1);
        handler.upsert(record, previous);
        if (previous && formerOwner !== name) this.#forgetIfEmpty(formerOwner!);
        this.#dropUntilWithinBudget(name, taken > freed);
      },
      remove: (record) => {
        const name = ownerOf(record);
        this.#count(name, record, -1);
        handler.remove(record);
        this.#forgetIfEmpty(name);
      },
    };
  }

  /** Lists Services and slices again if a dropped Service may fit now. Call it every few seconds. */
  async retryIfDue(now = performance.now()): Promise<void> {
    if (this.#dropped.size === 0 || this.#listing) return;
    const free = this.#budget.free(false, this.#expected);
    this.#leastFree = Math.min(this.#leastFree, free);
    const hasCapacity = free - this.#leastFree >= this.#budget.capacity * FREED_SHARE;
    if (!hasCapacity && now - this.#listedAt < this.#retryMs) return;

    this.#listing = true;
    this.#retryMs = RETRY_MS;
    this.#leastFree = Infinity;
    for (const name of this.#dropped.keys()) this.#dropped.set(name, 'listing');
    await this.options.relist();
    for (const [name, state] of this.#dropped) {
      if (state !== 'listing') continue;
      this.#dropped.delete(name);
      this.#budget.addHeap(-REFUSED_SERVICE);
      this.options.reconciler().recheck(name);
    }
    this.#listedAt = performance.now();
    this.#listing = false;
  }

  lacksRecords(name: string): boolean {
    const state = this.#dropped.get(name);
    return state === 'refused' || state === 'listing';
  }

  canCompile(counts: Counts): boolean {
    return this.#budget.canCompile(counts);
  }

  changeFitCheck(name: string, from: Entries, to: Entries): () => boolean {
    return this.#budget.changeFitCheck(from, to, !this.#waiting.has(name));
  }

  adopting(): void {
    this.#budget.forgetSurvey();
  }

  changed(name: string, from: Entries, to: Entries): void {
    this.#budget.addEntries(from, -1);
    this.#budget.addEntries(to, 1);
    this.options.inherited.delete(name);
    this.#budget.addHeap(-(this.#retained.get(name) ?? 0));
    this.#retained.delete(name);
    // Slices that outlive their Service count as waiting, like the slices of a new Service.
    const waits = !this.#isServed(name) && this.options.reconciler().hasRecords(name);
    if (waits === this.#waiting.has(name)) return;
    if (waits) this.#waiting.add(name);
    else this.#waiting.delete(name);
    for (const record of this.#recordsOf(name))
      addCounts(this.#expected, expectedEntries(record), waits ? 1 : -1);
  }

  #isServed(name: string): boolean {
    return this.options.inherited.has(name) || this.options.reconciler().isServed(name);
  }

  #recordsOf(name: string): AnyRecord[] {
    const { service, slices = [] } = this.options.reconciler().inputsOf(name) ?? {};
    return service ? [service, ...slices] : [...slices];
  }

  #forgetIfEmpty(name: string): void {
    if (!this.options.reconciler().hasRecords(name)) this.#waiting.delete(name);
  }

  /** Adds the record to the budget, or subtracts it, and returns its size in bytes. */
  #count(name: string, record: AnyRecord, sign: 1 | -1): number {
    const bytes = recordBytes(record);
    this.#budget.addHeap(sign * bytes);
    if (this.#waiting.has(name)) addCounts(this.#expected, expectedEntries(record), sign);
    return bytes;
  }

  #ignores(kind: 'service' | 'slice', metadata: Metadata, isDeleted: boolean): boolean {
    // A slice without a Service is useless, and could never be dropped, since records are dropped by Service.
    if (kind === 'slice' && metadata.serviceName === '') return true;
    if (this.#dropped.size === 0) return false;
    const name = `${metadata.namespace}/${kind === 'slice' ? metadata.serviceName : metadata.name}`;
    const state = this.#dropped.get(name);
    if (state === undefined || state === 'listing') return false;
    if (this.#isServed(name)) this.#retryMs = SERVED_RETRY_MS;
    if (kind === 'service' && !isDeleted && this.#isServed(name))
      this.options.reconciler().noteDropped(name, metadata.annotations);
    if (kind === 'service' && isDeleted !== (state === 'deleted')) {
      this.#dropped.set(name, isDeleted ? 'deleted' : 'refused');
      this.options.report(name, !isDeleted);
      if (isDeleted) this.options.reconciler().recheck(name);
      else this.#retryMs = SERVED_RETRY_MS;
    }
    return true;
  }

  #dropUntilWithinBudget(changed: string, hasGrown: boolean): void {
    const isOver = (forServed: boolean) => this.#budget.free(forServed, this.#expected) < 0;
    if (!isOver(false)) return;
    if (this.#waiting.has(changed)) return this.#drop(changed);
    for (const name of this.#waiting) {
      this.#drop(name);
      if (!isOver(false)) return;
    }
    if (hasGrown && isOver(true)) this.#drop(changed);
  }

  #drop(name: string): void {
    const reconciler = this.options.reconciler();
    const records = this.#recordsOf(name);
    if (!this.#dropped.has(name)) this.#budget.addHeap(REFUSED_SERVICE);
    this.#dropped.set(name, 'refused');
    this.options.report(name, true);
    if (reconciler.isServed(name) && !this.#retained.has(name)) {
      const bytes = reconciler.recordsHeldBy(name).reduce((sum, record) => sum + recordBytes(record), 0);
      this.#retained.set(name, bytes);
      this.#budget.addHeap(bytes);
    }
    const service = reconciler.inputsOf(name)?.service;
    if (service && this.#isServed(name)) reconciler.noteDropped(name, service.annotations);
    for (const record of records) this.options.forget(record);
    reconciler.forgetIfUnused(name);
    this.#leastFree = this.#budget.free(false, this.#expected);
  }
}
