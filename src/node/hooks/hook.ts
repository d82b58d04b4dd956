import type { BpfProgram, Direction } from '../../native/addon.js';

/** Egress comes first: it undoes what ingress does, so it must be there before the first flow is. */
export const DIRECTIONS: readonly Direction[] = ['egress', 'ingress'];

/** Where a layout's hooks sit. An upgrade attaches the new ones beside the old, and switches all at once. */
export interface AttachPoint {
  /** Of its tcx links' pins. */
  readonly prefix: string;
  /** Of its clsact filters. Other tools take handle 1, or let the kernel count up from there. */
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

/** A program with its id, which every check compares. */
export interface Program {
  readonly handle: BpfProgram;
  readonly id: number;
}

export function identify(handle: BpfProgram): Program {
  return { handle, id: handle.info().id };
}

/** One way to attach a tc program. */
export interface TcHooks {
  readonly mode: 'tcx' | 'clsact';
  isAttached(ifindex: number, direction: Direction, program: Program): boolean;
  /** Replaces an older program in place. True if there was no hook. */
  ensure(ifindex: number, direction: Direction, program: Program): boolean;
  /** True if there was a hook. */
  remove(ifindex: number, direction: Direction, seat?: AttachPoint): boolean;
}
