// Runs the programs that visit every flow, a few pages at a time.

import type { BpfProgram } from '../native/addon.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Dataplane } from './dataplane.js';
import { flowWalk, type FlowWalk } from './layout.generated.js';

export interface FlowUsage {
  /** Closed flows do not count: their places are anyone's. */
  readonly flows: number;
  readonly halfOpen: number;
}

/** Goes before a program's argument, whose bytes the kernel would otherwise take for a protocol, and check. */
const LINK_HEADER = Buffer.alloc(14);

export const frameOf = (argument: Buffer): Buffer => Buffer.concat([LINK_HEADER, argument]);

export async function finishWalk(program: BpfProgram, checksPods = false): Promise<FlowWalk> {
  let data = frameOf(flowWalk.encode({ checksPods: Number(checksPods) }));
  do {
    await pauseIfDue();
    ({ data } = program.testRun({ data }));
  } while (data.readUInt32LE(LINK_HEADER.length + flowWalk.offsets.nextPage) !== 0);
  return flowWalk.read(data, LINK_HEADER.length);
}

export async function readFlowUsage(dataplane: Pick<Dataplane, 'program'>): Promise<FlowUsage> {
  const { open, halfOpen } = await finishWalk(dataplane.program('sweep_flows'));
  return { flows: open, halfOpen };
}
