// Types and constants that both methods of attaching a tc hook share: tcx and clsact.
import type { BpfProgram, Direction } from '../../native/addon.js';

/** Egress comes first: it reverses the translation of ingress, so it must be attached before any flow starts. */
export const DIRECTIONS: readonly Direction[] = ['egress', 'ingress'];

/** Identifies one layout's hooks. An upgrade attaches the new hooks beside the old, and switches all at once. */
export interface AttachPoint {
  /** The prefix of the tcx links' pin names. */
  readonly prefix: string;
  /** The handle of the clsact filters. Other tools take handle 1, or let the kernel count up from there. */
  readonly handle: number;
}

/** The handles are "VEER" and "veer" in ASCII. */
export const ATTACH_POINT: AttachPoint = { prefix: 'tc', handle: 0x56454552 };
export const LAYOUT_1_ATTACH_POINT: AttachPoint = { prefix: 'tcx', handle: 0x76656572 };

/** Another tool's program that runs before a hook, and may keep packets from it. */
export interface Conflict {
  readonly problem: string;
  readonly fix: string;
}

/** A program with its id, which the checks compare with that of the attached program. */
export interface Program {
  readonly handle: BpfProgram;
  readonly id: number;
}

export function identify(handle: BpfProgram): Program {
  return { handle, id: handle.info().id };
}

/** One method of attaching a tc program. */
export interface TcHooks {
  readonly mode: 'tcx' | 'clsact';
  isAttached(ifindex: number, direction: Direction, program: Program): boolean;
  /** Attaches the program, or replaces an older one in place. Returns true if there was no hook. */
  ensure(ifindex: number, direction: Direction, program: Program): boolean;
  /** Returns true if there was a hook. */
  remove(ifindex: number, direction: Direction, attachPoint?: AttachPoint): boolean;
}
