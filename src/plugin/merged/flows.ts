// Lists the flows of several nodes, in constant memory.
import { UNTIL_INPUT_ENDS } from '../../cli/commands/until-input-ends.js';
import { HEADING, rowOf, type Flow } from '../../cli/monitor/flows-view.js';
import { writeJson, writeTable } from '../../cli/output/list.js';
import type { Agents } from '../agents.js';
import { Fleet, type FleetOptions } from '../fleet.js';
import { note } from '../notes.js';

const FLOWS_PER_WRITE = 500;

export interface FlowsOptions extends FleetOptions {
  readonly limit?: number;
}

type NodeFlow = Flow & { readonly node: string };

async function* inBatches(flows: AsyncIterable<NodeFlow>, limit = Infinity): AsyncGenerator<NodeFlow[]> {
  const batch: NodeFlow[] = [];
  const take = () => batch.splice(0).sort((a, b) => a.node.localeCompare(b.node));
  let taken = 0;
  for await (const flow of flows) {
    if (batch.push(flow) === FLOWS_PER_WRITE) yield take();
    if (++taken >= limit) break;
  }
  yield take();
}

/** `args` are for the nodes' command. */
export async function flows(agents: Agents, args: readonly string[], options: FlowsOptions): Promise<void> {
  const fleet = await Fleet.open(agents, options);

  async function* flowsOf(node: string): AsyncGenerator<NodeFlow> {
    const command = await agents.start(node, ['flows', '--output=json', UNTIL_INPUT_ENDS, ...args]);
    // The array has its brackets and each flow on a line of their own.
    for await (const line of command.linesWithin(options.timeout))
      if (line.startsWith('{')) yield { node, ...(await command.parse<Flow>(line.replace(/,$/, ''))) };
  }

  const batches = inBatches(fleet.merge(flowsOf), options.limit);
  if (options.output === 'json') await writeJson(batches);
  else {
    const hasRows = await writeTable(batches, ['NODE', ...HEADING], (flow) => [[flow.node, ...rowOf(flow)]]);
    if (!hasRows && fleet.gaps.failedNodes.length === 0) note('No flows found.');
  }
  fleet.reportFailures();
}
