// Accounts for all memory charged to the agent's cgroup: the maps, the heap, and the temporary peaks of a start.

import { byTable, NO_ENTRIES, type Entries } from '../compile/rows.js';
import type { Settings } from '../config/settings.js';
import type { BudgetStatus } from '../control/status.js';
import { formatMebibytes, MIB, type Limits } from '../dataplane/sizes.js';
import type { Survey } from '../dataplane/survey.js';
import { OperatorError } from '../support/errors.js';
import * as costs from './costs.js';
import type { Counts } from './costs.js';

/** New Services must leave this share of the capacity free, so that the Services already served can grow. */
const GROWTH_SHARE = 1 / 16;
/** The capacity that Services get even if the memory limit is too small for the default table sizes. */
const MIN_CAPACITY = 4 * MIB;

/** The memory limit of the agent's cgroup, or 0 for none. Node.js reports none as 0, undefined or a huge number. */
export function memoryLimit(): number {
  const bytes = process.constrainedMemory() ?? 0;
  return bytes < 2 ** 53 ? bytes : 0;
}

const countsOf = (entries: Entries) => byTable((table) => entries[table].length);

export class Budget {
  readonly #fixed: number;
  /** The bytes that the Services and the reserve may take. */
  readonly capacity: number;
  #entries: Record<keyof Counts, number>;
  #heap = 0;
  #largestWork = 0;

  /** `limit` is 0 for none. */
  constructor(
    readonly limit: number,
    readonly limits: Limits,
    private readonly survey: Pick<Survey, 'entries' | 'maxFlows'>,
  ) {
    this.#fixed = costs.fixedBytes(limits);
    this.#entries = { ...survey.entries };
    this.capacity = limit
      ? Math.max(limit - this.#fixed, costs.flowTableBytes(limits.maxFlows) + MIN_CAPACITY)
      : Infinity;
  }

  /**
   * Throws if the sizes given by flags leave too little memory for Services, or for the entries already on the
   * node. The default sizes always pass.
   */
  requireCapacity({ maxFlows, maxAffinity }: Pick<Settings, 'maxFlows' | 'maxAffinity'>): void {
    const given = Object.entries({ '--max-flows': maxFlows, '--max-affinity': maxAffinity }).filter(
      ([, size]) => size,
    );
    const { limit, limits, survey } = this;
    if (!limit || given.length === 0) return;
    const resizes = survey.maxFlows !== 0 && survey.maxFlows !== limits.maxFlows;
    const held = resizes ? costs.kernelBytes(survey.entries) : 0;
    const secondTable = costs.flowTableBytes(resizes ? survey.maxFlows : limits.maxFlows);
    const needed = this.#fixed + secondTable + Math.max(held, MIN_CAPACITY);
    if (needed <= limit) return;
    throw new OperatorError(
      `with ${given.map((flag) => flag.join('=')).join(' and ')}, veer needs ${formatMebibytes(needed)}, and its memory limit is ${formatMebibytes(limit)}`,
      `raise the memory limit, or lower ${given.map(([flag]) => flag).join(' or ')}`,
    );
  }

  /** Counts newly used heap, or freed heap if `bytes` is negative. */
  addHeap(bytes: number): void {
    this.#heap += bytes;
  }

  /** Adds one Service's entries to the account, or subtracts them. */
  addEntries(entries: Entries, sign: 1 | -1): void {
    if (entries === NO_ENTRIES) return;
    const counts = countsOf(entries);
    costs.addCounts(this.#entries, counts, sign);
    this.#heap += sign * costs.entriesHeapBytes(entries, counts);
    this.#largestWork = Math.max(this.#largestWork, costs.workBytes(counts));
  }

  /** Subtracts the entries found at the start. Call it before the adopted Services are added one by one. */
  forgetSurvey(): void {
    costs.addCounts(this.#entries, this.survey.entries, -1);
  }

  /** The bytes left if `expected` more entries were added. Negative if they do not fit. */
  free(forServed: boolean, expected?: Counts, work = 0): number {
    if (!this.limit) return Infinity;
    const entries = expected ? costs.addCounts({ ...this.#entries }, expected) : this.#entries;
    const { services, reserve } = this.#needs(entries, work);
    const left = this.capacity - services - reserve;
    return forServed ? left : left - this.#growthReserve;
  }

  /** Whether there is enough memory to plan and compile a Service with this many entries. */
  canCompile(counts: Counts): boolean {
    const work = costs.workBytes(counts);
    return work <= this.#largestWork || this.free(true, undefined, work) >= Math.min(0, this.free(true));
  }

  /** Returns a repeatable check of whether this change to a Service fits. A Service may always shrink. */
  changeFitCheck(from: Entries, to: Entries, isServed: boolean): () => boolean {
    const [before, after] = [countsOf(from), countsOf(to)];
    const heap = costs.entriesHeapBytes(to, after) - costs.entriesHeapBytes(from, before);
    const growth = costs.addCounts({ ...after }, before, -1);
    const work = costs.workBytes(after);
    return () => costs.kernelBytes(growth) + heap <= 0 || this.free(isServed, growth, work) >= heap;
  }

  status(): BudgetStatus {
    const { services, reserve } = this.#needs(this.#entries, 0);
    const fixed = this.#fixed;
    return { limit: this.limit || undefined, used: fixed + services + reserve, fixed, services, reserve };
  }

  get #growthReserve(): number {
    return (this.capacity - costs.flowTableBytes(this.limits.maxFlows)) * GROWTH_SHARE;
  }

  #needs(entries: Counts, work: number): Pick<BudgetStatus, 'services' | 'reserve'> {
    const { buckets, copies } = costs.tableOverhead(entries, this.limits);
    // The reserve covers the largest of three peaks that do not overlap: a second flow table, the maps being read
    // back, and a map being copied as it grows.
    const whileWriting = Math.max(costs.dumpBytes(entries), copies) + Math.max(work, this.#largestWork);
    return {
      services: this.#heap + costs.kernelBytes(entries) + buckets,
      reserve: Math.max(costs.flowTableBytes(this.limits.maxFlows), whileWriting),
    };
  }
}
