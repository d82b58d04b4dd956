// Shows the nodes' answers to `veer status` as one row each.
import { describeHooks, describeStatus, PRESSURE, type NodeStatus } from '../../cli/monitor/status-view.js';
import { formatAge } from '../../cli/output/format.js';
import { table, type Cell } from '../../cli/output/output.js';
import { counted } from '../../support/words.js';
import type { Gaps } from '../fleet.js';

const HEADING = ['NODE', 'STATE', 'VERSION', 'SERVICES', 'FLOWS', 'FULLEST', 'DROPS', 'HOOKS', 'NOTE'];

export interface ClusterStatus extends Gaps {
  readonly nodes: readonly (NodeStatus & { readonly node: string })[];
}

function stateOf({ agent, programmed, features, otherProxy }: NodeStatus): Cell {
  if (agent.state !== 'running') return { text: agent.state, style: 'red' };
  if (features.includes('draining')) return { text: 'draining', style: 'yellow' };
  if (otherProxy?.yielded) return { text: 'yielded', style: 'yellow' };
  return programmed && agent.unready.length === 0
    ? { text: 'ready', style: 'green' }
    : { text: 'not ready', style: 'red' };
}

function fullestOf({ tables }: NodeStatus): Cell {
  const shares = Object.entries(tables).map(([name, { used, size }]) => ({
    name,
    share: used / Math.max(size, 1),
  }));
  const { name, share } = shares.reduce((fullest, each) => (each.share > fullest.share ? each : fullest));
  const text = `${name} ${Math.floor(100 * share)}%`;
  return share >= PRESSURE ? { text, style: 'red' } : text;
}

function notesOn({ agent, firewall, sidelinedBackends }: NodeStatus): string[] {
  if (agent.state !== 'running') return agent.state === 'not answering' ? [agent.error] : [];
  const stale = Math.max(0, ...Object.values(agent.stalenessSeconds));
  const broken = agent.devices.filter(({ error }) => error !== undefined).length;
  return [
    ...agent.unready,
    stale >= 1 && `no news from the API server for ${formatAge(stale)}`,
    broken > 0 && `${counted(broken, 'device')} with an error`,
    agent.problems.length > 0 && counted(agent.problems.length, 'Service problem'),
    Boolean(agent.tunnel?.problems.length) && 'some flows are masqueraded, not tunnelled',
    sidelinedBackends > 0 && `${counted(sidelinedBackends, 'backend')} sidelined`,
    !firewall.current && 'the firewall is not followed just now',
  ].filter((text) => text !== false);
}

function rowOf(status: ClusterStatus['nodes'][number]): Cell[] {
  const { node, agent, services, tables, drops, hooks } = status;
  return [
    node,
    stateOf(status),
    agent.state === 'running' ? agent.version : '',
    services,
    tables.flows?.used ?? '',
    fullestOf(status),
    Object.values(drops).reduce((sum, packets) => sum + Number(packets), 0),
    describeHooks(hooks),
    notesOn(status).join('; '),
  ];
}

/** A single node is also shown in full. */
export function describeCluster({ nodes, failedNodes, nodesWithoutVeer }: ClusterStatus): string[] {
  const rows: Cell[][] = [
    ...nodes.map(rowOf),
    ...failedNodes.map(({ node }): Cell[] => [node, { text: 'no answer', style: 'red' }]),
    ...nodesWithoutVeer.map((node) => [node, 'without veer']),
  ];
  const [only] = rows.length === 1 ? nodes : [];
  return [...table([HEADING, ...rows]), ...(only ? ['', ...describeStatus(only)] : [])];
}
