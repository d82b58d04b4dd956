// Grows and shrinks the resizable maps under traffic.
//
// A resize copies the map, pins the copy as NAME_next, swaps the copy into the slot, merges what the programs
// wrote meanwhile, and renames the pin to NAME. After a kill, the slot shows which of the two pins is in use.

import { addon, type BpfMap } from '../native/addon.js';
import { copyEntries, mergeLateWrites, type Snapshot } from './copy.js';
import type { PinDirectory } from './pins.js';
import { definitionOf, isInSlot, RESIZABLE, RESIZABLE_NAMES, type Resizable } from './resizable-maps.js';
import { capacityFor, GROWTH_FACTOR, limitOf, type Limits } from './sizes.js';

/** Make only one call at a time for each map, and do not write to that map during the call. */
export class MapResizer {
  /** How many entries the programs' map can hold. 0 while the slot is empty. */
  readonly #capacities = new Map<Resizable, number>();

  /** `maps` holds the outer and inner maps by name. A resize replaces the inner map there, and closes the old one. */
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
   * Finishes an interrupted resize, and puts the pinned maps into their slots. On a node that was never
   * `programmed`, a map gets into its slot only with its first entries, because each write to a slot takes
   * milliseconds.
   */
  async adopt(programmed: boolean): Promise<void> {
    await Promise.all(
      RESIZABLE_NAMES.map(async (name) => {
        const next = this.pins.openNextMap(name);
        if (next && isInSlot(this.#outer(name), next)) return this.#finishResize(name, next, undefined);
        next?.close();
        this.pins.unpinNextMap(name);
        if (programmed) await this.#putInSlot(name);
      }),
    );
  }

  /** Ensures that the map can hold this many entries in total. */
  async grow(name: Resizable, entries: number): Promise<void> {
    if (entries <= this.capacity(name)) return;
    const capacity = capacityFor(entries, this.limit(name));
    await (capacity > this.#inner(name).info().maxEntries
      ? this.#resize(name, capacity)
      : this.#putInSlot(name));
  }

  /**
   * Shrinks a map, keeping capacity for twice its entries. Switch the hooks first: layout 1's programs do not use
   * the slots.
   */
  async shrink(name: Resizable, entries: number): Promise<void> {
    const capacity = capacityFor(2 * entries, this.limit(name));
    const { maxEntries } = this.#inner(name).info();
    // Copying a well-filled hash map would take more memory than shrinking it frees.
    const isWorthIt = name === 'affinities' || entries * GROWTH_FACTOR <= maxEntries;
    if (capacity < maxEntries && isWorthIt) await this.#resize(name, capacity);
  }

  #outer(name: Resizable): BpfMap {
    return this.maps.get(RESIZABLE[name].outer)!;
  }

  #inner(name: Resizable): BpfMap {
    return this.maps.get(name)!;
  }

  async #putInSlot(name: Resizable): Promise<void> {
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

  /** Readers use the old map until the merge is done, so they never see a counter fall. */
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
