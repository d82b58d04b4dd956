// Runs the programs that visit every flow, a few pages at a time.

import type { BpfProgram } from '../native/addon.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Dataplane } from './dataplane.js';
import { flowWalk, type FlowWalk } from '../layout/layout.generated.js';

export interface FlowUsage {
  /** Closed flows do not count: their places are anyone's. */
  readonly flows: number;
  readonly halfOpen: number;
}

/** Goes before a program's argument, whose bytes the kernel would otherwise take for a protocol, and check. */
const LINK_HEADER = Buffer.alloc(14);

export const frameOf = (argument: Buffer): Buffer => Buffer.concat([LINK_HEADER, argument]);

/** `chores` are SweepTask bits. */
export async function finishWalk(program: BpfProgram, tasks = 0): Promise<FlowWalk> {
  let walk = flowWalk.encode({ tasks });
  do {
    await pauseIfDue();
    // The program may have made packets of the frame, and puts back only its argument.
    const { data } = program.testRun({ data: frameOf(walk) });
    walk = data.subarray(LINK_HEADER.length, LINK_HEADER.length + flowWalk.size);
  } while (walk.readUInt32LE(flowWalk.offsets.nextPage) !== 0);
  return flowWalk.read(walk, 0);
}

export async function readFlowUsage(dataplane: Pick<Dataplane, 'program'>): Promise<FlowUsage> {
  const { open, halfOpen } = await finishWalk(dataplane.program('sweep_flows'));
  return { flows: open, halfOpen };
}
