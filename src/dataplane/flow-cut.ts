// Resets the connections to backends whose drain deadline has passed.

import { PROTOCOL_NUMBERS } from '../compile/compile.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Dataplane } from './dataplane.js';
import { isClosed, scanFlows } from './flow-scan.js';
import { readTimeouts } from './flow-tables.js';
import { frameOf } from './flow-walk.js';
import { flow, flowName, FlowPath, Side, type Flow } from '../layout/layout.generated.js';

/** Given a Service's id, returns a test of whether a backend is overdue, or undefined if none of its backends is. */
export type Overdue = (serviceId: bigint) => ((address: string, port: number) => boolean) | undefined;

function frameFor({ client, clientPort, frontend, frontendPort, protocol, path, created }: Flow): Buffer {
  const original = {
    source: client,
    sourcePort: clientPort,
    destination: frontend,
    destinationPort: frontendPort,
    protocol,
    side: path === FlowPath.NODE ? Side.EGRESS : Side.INGRESS,
  };
  return frameOf(flowName.encode({ original, created }));
}

/** Resets the open TCP connections to overdue backends, and returns how many. It reads the whole flow table. */
export async function cutFlows(dataplane: Dataplane, overdue: Overdue): Promise<number> {
  let cut = 0;
  for (const { flows } of scanFlows(dataplane.map('flow_table'), readTimeouts(dataplane))) {
    for (const scanned of flows) {
      if (isClosed(scanned) || scanned.record[flow.offsets.protocol] !== PROTOCOL_NUMBERS.TCP) continue;
      const isOverdue = overdue(scanned.record.readBigUInt64LE(flow.offsets.serviceId));
      if (!isOverdue) continue;
      const found = flow.read(scanned.record, 0);
      if (!isOverdue(found.backend, found.backendPort)) continue;
      if (dataplane.program('cut_flow').testRun({ data: frameFor(found) }).retval === 1) cut++;
      await pauseIfDue();
    }
    await pauseIfDue();
  }
  return cut;
}
