// Decides which Services the memory budget has room for.
//
// Records take heap whether or not their Service is served, so it is not enough to refuse map entries. When the
// records outgrow the budget, all those of one Service are dropped, and only its name is kept. Services that are
// not served yet go first. A dropped Service comes back through a new list, once there may be room.

import { fullNameOf } from '../compile/ids.js';
import { byTable, type Entries } from '../compile/rows.js';
import { formatMebibytes } from '../dataplane/sizes.js';
import type { Metadata } from '../kube/metadata.js';
import type { ServiceRecord, SliceRecord } from '../kube/records.js';
import type { RecordHandler } from '../kube/store.js';
import type { Budget } from './budget.js';
import { addCounts, expectedEntries, recordBytes, REFUSED_SERVICE, type Counts } from './costs.js';
import type { Gate, Reconciler } from './reconciler.js';

/** A new list is worth its cost to the API server once this share of the room has become free. */
const FREED_SHARE = 1 / 64;
/** Otherwise a dropped Service may have shrunk. One that is served gets the shorter wait after each change. */
const RETRY_MS = 600_000;
const SERVED_RETRY_MS = 30_000;

type AnyRecord = ServiceRecord | SliceRecord;

export interface AdmissionOptions {
  readonly budget: Budget;
  /** The Services in the maps at the start. */
  readonly inherited: Set<string>;
  readonly reconciler: () => Reconciler;
  /** Removes a record from its store, which tells its handler. */
  readonly forget: (record: AnyRecord) => void;
  /** Resolves when the Services and the slices have both been listed anew. */
  readonly relist: () => Promise<unknown>;
  /** Whether a Service is now refused because its records were dropped. */
  readonly report: (fullName: string, isRefused: boolean) => void;
}

const ownerOf = (record: AnyRecord) =>
  'endpoints' in record ? `${record.namespace}/${record.serviceName}` : fullNameOf(record);

export class Admission implements Gate {
  readonly advice: string;
  readonly #budget: Budget;
  /** The Services that have records and are not served, and the entries that those records promise. */
  readonly #waiting = new Set<string>();
  readonly #expected = byTable(() => 0);
  /** A deleted Service stays here, because its slices may outlive it. */
  readonly #dropped = new Map<string, 'refused' | 'deleted' | 'listing'>();
  /** The bytes of dropped records that the last state of a served Service still refers to. */
  readonly #retained = new Map<string, number>();
  /** The least free room since the last drop. */
  #leastFree = Infinity;
  #listedAt = performance.now();
  #retryMs = RETRY_MS;
  #listing = false;

  constructor(private readonly options: AdmissionOptions) {
    this.#budget = options.budget;
    this.advice = `it does not fit the agent's memory limit of ${formatMebibytes(options.budget.limit)}; raise the memory limit`;
  }

  /** Wraps the handler of the Services or of the slices. */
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
        this.#makeRoom(name, taken > freed);
      },
      remove: (record) => {
        const name = ownerOf(record);
        this.#count(name, record, -1);
        handler.remove(record);
        this.#forgetIfEmpty(name);
      },
    };
  }

  /** Call it every few seconds. */
  async retryIfDue(now = performance.now()): Promise<void> {
    if (this.#dropped.size === 0 || this.#listing) return;
    const free = this.#budget.free(false, this.#expected);
    this.#leastFree = Math.min(this.#leastFree, free);
    const hasRoom = free - this.#leastFree >= this.#budget.room * FREED_SHARE;
    if (!hasRoom && now - this.#listedAt < this.#retryMs) return;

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

  testOfChange(name: string, from: Entries, to: Entries): () => boolean {
    return this.#budget.testOfChange(from, to, !this.#waiting.has(name));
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
    // Slices that outlive their Service wait like those of a new one.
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

  /** Gives the record's bytes. */
  #count(name: string, record: AnyRecord, sign: 1 | -1): number {
    const bytes = recordBytes(record);
    this.#budget.addHeap(sign * bytes);
    if (this.#waiting.has(name)) addCounts(this.#expected, expectedEntries(record), sign);
    return bytes;
  }

  #ignores(kind: 'service' | 'slice', metadata: Metadata, isDeleted: boolean): boolean {
    // A slice of no Service has no use, and nothing could drop it later.
    if (kind === 'slice' && metadata.serviceName === '') return true;
    if (this.#dropped.size === 0) return false;
    const name = `${metadata.namespace}/${kind === 'slice' ? metadata.serviceName : metadata.name}`;
    const state = this.#dropped.get(name);
    if (state === undefined || state === 'listing') return false;
    if (this.#isServed(name)) this.#retryMs = SERVED_RETRY_MS;
    if (kind === 'service' && isDeleted !== (state === 'deleted')) {
      this.#dropped.set(name, isDeleted ? 'deleted' : 'refused');
      this.options.report(name, !isDeleted);
      if (isDeleted) this.options.reconciler().recheck(name);
      else this.#retryMs = SERVED_RETRY_MS;
    }
    return true;
  }

  #makeRoom(changed: string, hasGrown: boolean): void {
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
    for (const record of records) this.options.forget(record);
    reconciler.forgetIfUnused(name);
    this.#leastFree = this.#budget.free(false, this.#expected);
  }
}
