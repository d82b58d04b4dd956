// Moves a hook in front of other tools' programs without a gap (see bpf/hooks/move_to_front.h).
import type { MapName } from '../../dataplane/dataplane.js';
import type { BpfMap, BpfProgram } from '../../native/addon.js';

const FIRST = Buffer.alloc(4);

/** The steps that differ between tcx and clsact. */
export interface Move {
  /** Replaces the program at the hook's current position. */
  replace(program: BpfProgram): void;
  /** Attaches the program at the front, makes that the hook's position, and then detaches the old position. */
  putInFront(program: BpfProgram): void;
}

export class MoveToFront {
  constructor(
    private readonly map: (name: MapName) => BpfMap,
    private readonly program: (name: string) => BpfProgram,
  ) {}

  /** The hook works after each step, so the agent may die at any point. */
  run(hook: BpfProgram, move: Move): void {
    const met = this.map('overtake_met');
    met.update(FIRST, Buffer.alloc(met.info().valueBytes));
    this.map('overtake_hook').update(FIRST, Buffer.from(Uint32Array.of(hook.fd).buffer));
    move.replace(this.program('overtake_behind'));
    try {
      move.putInFront(this.program('overtake_front'));
    } finally {
      move.replace(hook);
    }
  }

  /** Releases an earlier agent's program, and so its maps. Call it only once every hook has been replaced. */
  releaseOldHook(): void {
    this.map('overtake_hook').delete(FIRST);
  }
}
