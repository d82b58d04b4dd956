// One account of the memory that the agent's cgroup is charged for: the maps, the heap, and the peaks of a start.

import { byTable, NO_ENTRIES, type Entries } from '../compile/rows.js';
import type { Settings } from '../config/settings.js';
import type { BudgetStatus } from '../control/status.js';
import { formatMebibytes, MIB, type Limits } from '../dataplane/sizes.js';
import type { Survey } from '../dataplane/survey.js';
import { OperatorError } from '../support/errors.js';
import * as costs from './costs.js';
import type { Counts } from './costs.js';

/** A Service that is not served yet leaves this share of the room to those that are, so that they can grow. */
const GROWTH_SHARE = 1 / 16;
/** The room that the default sizes get even under a limit that is too small for them. */
const LEAST_ROOM = 4 * MIB;

/** The limit of the agent's cgroup, or 0. Node.js reports the lack of one as 0, nothing or a huge number. */
export function memoryLimit(): number {
  const bytes = process.constrainedMemory() ?? 0;
  return bytes < 2 ** 53 ? bytes : 0;
}

const countsOf = (entries: Entries) => byTable((table) => entries[table].length);

export class Budget {
  readonly #fixed: number;
  /** What the Services and the reserve may take. */
  readonly room: number;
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
    this.room = limit
      ? Math.max(limit - this.#fixed, costs.flowTableBytes(limits.maxFlows) + LEAST_ROOM)
      : Infinity;
  }

  /** Refuses sizes that leave no room, or none for the entries that the node holds. The defaults always pass. */
  requireRoom({ maxFlows, maxAffinity }: Pick<Settings, 'maxFlows' | 'maxAffinity'>): void {
    const given = Object.entries({ '--max-flows': maxFlows, '--max-affinity': maxAffinity }).filter(
      ([, size]) => size,
    );
    const { limit, limits, survey } = this;
    if (!limit || given.length === 0) return;
    const resizes = survey.maxFlows !== 0 && survey.maxFlows !== limits.maxFlows;
    const held = resizes ? costs.kernelBytes(survey.entries) : 0;
    const secondTable = costs.flowTableBytes(resizes ? survey.maxFlows : limits.maxFlows);
    const needed = this.#fixed + secondTable + Math.max(held, LEAST_ROOM);
    if (needed <= limit) return;
    throw new OperatorError(
      `with ${given.map((flag) => flag.join('=')).join(' and ')}, veer needs ${formatMebibytes(needed)}, and its memory limit is ${formatMebibytes(limit)}`,
      `raise the memory limit, or lower ${given.map(([flag]) => flag).join(' or ')}`,
    );
  }

  /** Counts heap that is taken, or with a negative number given back. */
  addHeap(bytes: number): void {
    this.#heap += bytes;
  }

  /** Counts one Service's entries in or out. */
  addEntries(entries: Entries, sign: 1 | -1): void {
    if (entries === NO_ENTRIES) return;
    const counts = countsOf(entries);
    costs.addCounts(this.#entries, counts, sign);
    this.#heap += sign * costs.entriesHeapBytes(entries, counts);
    this.#largestWork = Math.max(this.#largestWork, costs.workBytes(counts));
  }

  /** Call it before the adopted Services are counted in, one by one. */
  forgetSurvey(): void {
    costs.addCounts(this.#entries, this.survey.entries, -1);
  }

  /** What is left with `expected` more entries. Negative when that is too much. */
  free(forServed: boolean, expected?: Counts, work = 0): number {
    if (!this.limit) return Infinity;
    const entries = expected ? costs.addCounts({ ...this.#entries }, expected) : this.#entries;
    const { services, reserve } = this.#needs(entries, work);
    const left = this.room - services - reserve;
    return forServed ? left : left - this.#growthRoom;
  }

  /** Whether one Service of so many entries can be planned and compiled. */
  canCompile(counts: Counts): boolean {
    const work = costs.workBytes(counts);
    return work <= this.#largestWork || this.free(true, undefined, work) >= Math.min(0, this.free(true));
  }

  /** Gives a test of whether one Service may change so, which can be repeated. It may always shrink. */
  testOfChange(from: Entries, to: Entries, isServed: boolean): () => boolean {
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

  get #growthRoom(): number {
    return (this.room - costs.flowTableBytes(this.limits.maxFlows)) * GROWTH_SHARE;
  }

  #needs(entries: Counts, work: number): Pick<BudgetStatus, 'services' | 'reserve'> {
    const { buckets, copies } = costs.tableOverhead(entries, this.limits);
    // Two flow tables, the maps read back, and a growing table are peaks that do not overlap.
    const whileWriting = Math.max(costs.dumpBytes(entries), copies) + Math.max(work, this.#largestWork);
    return {
      services: this.#heap + costs.kernelBytes(entries) + buckets,
      reserve: Math.max(costs.flowTableBytes(this.limits.maxFlows), whileWriting),
    };
  }
}
