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

export async function finishWalk(program: BpfProgram, checksPods = false): Promise<FlowWalk> {
  let data = flowWalk.encode({ checksPods: Number(checksPods) });
  do {
    await pauseIfDue();
    ({ data } = program.testRun({ data }));
  } while (data.readUInt32LE(flowWalk.offsets.nextPage) !== 0);
  return flowWalk.read(data, 0);
}

export async function readFlowUsage(dataplane: Pick<Dataplane, 'program'>): Promise<FlowUsage> {
  const { open, halfOpen } = await finishWalk(dataplane.program('sweep_flows'));
  return { flows: open, halfOpen };
}
