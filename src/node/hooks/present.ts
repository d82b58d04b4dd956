// Whether a device has veer's tc hooks, for commands that hold none of the programs.
import { codeOf } from '../../support/errors.js';
import { findSlot } from './clsact.js';
import { DIRECTIONS } from './hook.js';
import type { PinDirectory } from '../../dataplane/pins.js';
import { liveLink } from './tcx.js';

export function isHooked(pins: PinDirectory, ifindex: number): boolean {
  try {
    return DIRECTIONS.every(
      (direction) => liveLink(pins, ifindex, direction) ?? findSlot(ifindex, direction),
    );
  } catch (error) {
    // The device has no clsact qdisc, or has just gone.
    if (codeOf(error) === 'EINVAL' || codeOf(error) === 'ENODEV') return false;
    throw error;
  }
}
