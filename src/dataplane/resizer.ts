// Grows and shrinks the resizable maps under traffic.
//
// A resize copies the map, pins the copy as NAME_next, swaps the copy into the slot, merges what the programs
// wrote meanwhile, and renames the pin to NAME. After a kill, the slot shows which of the two pins is in use.

import { addon, type BpfMap } from '../native/addon.js';
import { copyEntries, mergeLateWrites, type Snapshot } from './copy.js';
import type { PinDirectory } from './pins.js';
import { definitionOf, isInSlot, RESIZABLE, RESIZABLE_NAMES, type Resizable } from './resizable-maps.js';
import { capacityFor, GROWTH_FACTOR, limitOf, type Limits } from './sizes.js';

/** One call at a time for each table, and no write to that table during it. */
export class MapResizer {
  /** How many entries the programs' map can hold. 0 while the slot is empty. */
  readonly #capacities = new Map<Resizable, number>();

  /** `maps` has the outer and inner maps by name. A resize replaces the inner one there, and closes it. */
  constructor(
    private readonly maps: Map<string, BpfMap>,
    private readonly pins: PinDirectory,
    private readonly limits: Limits,
  ) {}

  limit(name: Resizable): number {
    return limitOf(name, this.limits);
  }

  capacity(name: Resizable): number {
    return this.#capacities.get(name) ?? 0;
  }

  /**
   * Ends a resize that was cut short, and puts the pinned maps into their slots as they are. Those of a node that
   * was never `programmed` wait for their first entries, because every write to a slot takes milliseconds.
   */
  async adopt(programmed: boolean): Promise<void> {
    await Promise.all(
      RESIZABLE_NAMES.map(async (name) => {
        const next = this.pins.openNextMap(name);
        if (next && isInSlot(this.#outer(name), next)) return this.#finishResize(name, next, undefined);
        next?.close();
        this.pins.unpinNextMap(name);
        if (programmed) await this.#place(name);
      }),
    );
  }

  /** Makes room for so many entries in all. */
  async grow(name: Resizable, entries: number): Promise<void> {
    if (entries <= this.capacity(name)) return;
    const capacity = capacityFor(entries, this.limit(name));
    await (capacity > this.#inner(name).info().maxEntries ? this.#resize(name, capacity) : this.#place(name));
  }

  /** Leaves room for twice the entries. Layout 1's programs do not use the slots, so switch the hooks first. */
  async shrink(name: Resizable, entries: number): Promise<void> {
    const capacity = capacityFor(2 * entries, this.limit(name));
    const { maxEntries } = this.#inner(name).info();
    // The copy of a well-filled hash map would take more memory than the empty places that it frees.
    const isWorthIt = name === 'affinities' || entries * GROWTH_FACTOR <= maxEntries;
    if (capacity < maxEntries && isWorthIt) await this.#resize(name, capacity);
  }

  #outer(name: Resizable): BpfMap {
    return this.maps.get(RESIZABLE[name].outer)!;
  }

  #inner(name: Resizable): BpfMap {
    return this.maps.get(name)!;
  }

  async #place(name: Resizable): Promise<void> {
    const map = this.#inner(name);
    if (!isInSlot(this.#outer(name), map)) await this.#outer(name).setInnerMap(0, map);
    this.#capacities.set(name, map.info().maxEntries);
  }

  async #resize(name: Resizable, capacity: number): Promise<void> {
    const next = addon().createMap(definitionOf(name, capacity));
    let snapshot;
    try {
      snapshot = await copyEntries(name, this.#inner(name), next);
      this.pins.pinNextMap(name, next);
      await this.#outer(name).setInnerMap(0, next);
    } catch (error) {
      next.close();
      this.pins.unpinNextMap(name);
      throw error;
    }
    await this.#finishResize(name, next, snapshot);
  }

  /** Readers keep to the old map until the merge is done, so they never see a counter go back. */
  async #finishResize(name: Resizable, next: BpfMap, snapshot: Snapshot | undefined): Promise<void> {
    const old = this.#inner(name);
    try {
      await mergeLateWrites(name, old, next, snapshot);
    } finally {
      this.maps.set(name, next);
      this.#capacities.set(name, next.info().maxEntries);
      old.close();
      this.pins.promoteNextMap(name);
    }
  }
}
