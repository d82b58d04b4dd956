import type { BpfProgram, Direction } from '../../native/addon.js';

/** Egress comes first: it undoes what ingress does, so it must be there before the first flow is. */
export const DIRECTIONS: readonly Direction[] = ['egress', 'ingress'];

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
  remove(ifindex: number, direction: Direction): boolean;
}
