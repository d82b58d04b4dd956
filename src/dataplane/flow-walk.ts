// Runs the programs that visit every flow, a few pages at a time.

import type { BpfProgram } from '../native/addon.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Dataplane } from './dataplane.js';
import { flowWalk, type FlowWalk } from '../layout/layout.generated.js';

export interface FlowUsage {
  /** Closed flows do not count, because any new flow may take their slots. */
  readonly flows: number;
  readonly halfOpen: number;
}

/**
 * Precedes a program's argument. The kernel would otherwise read a protocol from the argument's bytes, and
 * validate them.
 */
const LINK_HEADER = Buffer.alloc(14);

export const frameOf = (argument: Buffer): Buffer => Buffer.concat([LINK_HEADER, argument]);

/** Runs a program over the whole flow table. `tasks` holds SweepTask bits. */
export async function finishWalk(program: BpfProgram, tasks = 0): Promise<FlowWalk> {
  let walk = flowWalk.encode({ tasks });
  do {
    await pauseIfDue();
    // The program may have reused the frame to send packets, and restores only its argument.
    const { data } = program.testRun({ data: frameOf(walk) });
    walk = data.subarray(LINK_HEADER.length, LINK_HEADER.length + flowWalk.size);
  } while (walk.readUInt32LE(flowWalk.offsets.nextPage) !== 0);
  return flowWalk.read(walk, 0);
}

export async function readFlowUsage(dataplane: Pick<Dataplane, 'program'>): Promise<FlowUsage> {
  const { open, halfOpen } = await finishWalk(dataplane.program('sweep_flows'));
  return { flows: open, halfOpen };
}
