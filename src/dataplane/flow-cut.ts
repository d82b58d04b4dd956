import { PROTOCOL_NUMBERS } from '../compile/compile.js';
import { pauseIfDue } from '../support/pacing.js';
import { scanMap } from '../native/scan.js';
import { familyOf } from '../support/address.js';
import type { Dataplane } from './dataplane.js';
import { flowCut, flowEntry, flowKey, FlowRole, flowValue, type FlowKey } from './layout.generated.js';

/** Given a Service's id, a test of its backends; undefined for a Service that has none overdue. */
export type Overdue = (serviceId: bigint) => ((address: string, port: number) => boolean) | undefined;

/** The start of the resets that the program makes of it. Their source is a locally administered address. */
function frameFor(head: FlowKey, id: number): Buffer {
  const type = familyOf(head.source) === 'IPv4' ? '0800' : '86dd';
  return Buffer.concat([Buffer.from(`000000000000020000000001${type}`, 'hex'), flowCut.encode({ head, id })]);
}

/** Resets the open TCP connections to overdue backends, and returns how many. It reads the whole flow table. */
export async function cutFlows(dataplane: Dataplane, overdue: Overdue): Promise<number> {
  const { role, serviceId, to, id } = flowEntry.offsets;
  let cut = 0;
  for (const { count, keys, values } of scanMap(dataplane.map('flows'))) {
    for (let index = 0, at = 0; index < count; index++, at += flowValue.size) {
      if (
        values[at + role] !== FlowRole.HEAD ||
        values[at + to + flowKey.offsets.protocol] !== PROTOCOL_NUMBERS.TCP
      )
        continue;
      const isOverdue = overdue(values.readBigUInt64LE(at + serviceId));
      if (!isOverdue) continue;
      const { destination, destinationPort } = flowKey.read(values, at + to);
      if (!isOverdue(destination, destinationPort)) continue;
      const data = frameFor(flowKey.read(keys, index * flowKey.size), values.readUInt32LE(at + id));
      if (dataplane.program('cut_flow').testRun({ data }).retval === 1) cut++;
      await pauseIfDue();
    }
    await pauseIfDue();
  }
  return cut;
}
