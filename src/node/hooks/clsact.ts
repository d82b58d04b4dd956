import { addon, type Direction, type FilterSlot } from '../../native/addon.js';
import { codeOf, OperatorError } from '../../support/errors.js';
import type { Channel } from '../netlink/channel.js';
import { deleteClsact, filterHandles } from '../netlink/traffic-control.js';
import { SEAT, type Program, type Seat, type TcHooks } from './hook.js';
import type { Pins } from './pins.js';

/** BPF filters can share a priority, and the newest runs first. One of another kind keeps its priority to itself. */
const PRIORITIES = [1, 2, 3, 4];

const qdiscMark = (ifindex: number): string => `qdisc-${ifindex}`;

function slotsOf(ifindex: number, direction: Direction, { handle } = SEAT): FilterSlot[] {
  return PRIORITIES.map((priority) => ({ ifindex, direction, priority, handle }));
}

export function findSlot(ifindex: number, direction: Direction, seat?: Seat): FilterSlot | undefined {
  try {
    return slotsOf(ifindex, direction, seat).find((slot) => addon().queryFilter(slot) !== undefined);
  } catch (error) {
    if (codeOf(error) === 'ENODEV') return undefined;
    throw error;
  }
}

export class ClsactHooks implements TcHooks {
  readonly mode = 'clsact';

  constructor(
    private readonly pins: Pins,
    private readonly channel: Channel,
    /** The kind of qdisc in clsact's place, as far as netlink has told. */
    private readonly qdiscOf: (ifindex: number) => string | undefined,
  ) {}

  isAttached(ifindex: number, direction: Direction, program: Program): boolean {
    return slotsOf(ifindex, direction).some((slot) => addon().queryFilter(slot) === program.id);
  }

  ensure(ifindex: number, direction: Direction, program: Program): boolean {
    const slot = findSlot(ifindex, direction);
    if (slot) {
      if (addon().queryFilter(slot) !== program.id)
        addon().attachFilter(program.handle, slot, { replace: true });
      return false;
    }
    this.#ensureQdisc(ifindex);
    let refusal: unknown;
    for (const free of slotsOf(ifindex, direction)) {
      try {
        addon().attachFilter(program.handle, free);
        return true;
      } catch (error) {
        if (codeOf(error) !== 'EINVAL') throw error;
        refusal = error;
      }
    }
    throw new OperatorError(`tc priorities ${PRIORITIES.join(', ')} are all taken`, 'free one of them', {
      cause: refusal,
    });
  }

  remove(ifindex: number, direction: Direction, seat?: Seat): boolean {
    const slot = this.#mayHaveFilters(ifindex) ? findSlot(ifindex, direction, seat) : undefined;
    return slot !== undefined && addon().detachFilter(slot);
  }

  async hasForeignFilters(ifindex: number): Promise<boolean> {
    if (this.qdiscOf(ifindex) !== 'clsact') return false;
    return (await filterHandles(this.channel, ifindex)).some((handle) => handle !== SEAT.handle);
  }

  /** Removes the qdisc if veer added it and nobody else has come to use it. */
  async releaseQdisc(ifindex: number): Promise<void> {
    if (!this.pins.has(qdiscMark(ifindex))) return;
    if ((await filterHandles(this.channel, ifindex)).length === 0) await deleteClsact(this.channel, ifindex);
    this.pins.unmark(qdiscMark(ifindex));
  }

  #mayHaveFilters(ifindex: number): boolean {
    return this.qdiscOf(ifindex) === 'clsact' || this.pins.has(qdiscMark(ifindex));
  }

  #ensureQdisc(ifindex: number): void {
    const known = this.qdiscOf(ifindex);
    const mark = qdiscMark(ifindex);
    const wasOurs = this.pins.has(mark);
    // The mark goes first, so that a crash leaves no qdisc without one.
    if (known === undefined) this.pins.mark(mark);
    if (addon().ensureClsact(ifindex)) return this.pins.mark(mark);
    if (known === 'clsact' || (known === undefined && wasOurs)) return;
    this.pins.unmark(mark);
    // An ingress qdisc would accept the egress filter too, and run it on the wrong side.
    throw new OperatorError(
      'another qdisc has the place of clsact',
      'use tcx (Linux 6.6 or later), or remove the bandwidth limit or other tool that added it',
    );
  }
}
