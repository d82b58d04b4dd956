// What `status` prints. The plugin uses this too, so nothing here may load the addon.
import { PEER_STATES, type BudgetStatus, type TunnelStatus } from '../../control/status.js';
import type { OtherProxy } from '../../dataplane/presence-map.js';
import { formatMebibytes, MIB } from '../../dataplane/sizes.js';
import { counted } from '../../support/words.js';
import { formatAge } from '../output/format.js';
import { table, type Cell } from '../output/output.js';
import type { AgentView } from '../state/agent-view.js';
import type { FirewallStatus } from '../state/firewall-ways.js';
import { describeOtherProxy } from '../state/other-proxy.js';

export const PRESSURE = 0.8;
const MAX_PEER_ROWS = 20;

export interface Usage {
  readonly used: number;
  readonly size: number;
}

export interface Hooks {
  readonly tc: 'tcx' | 'clsact';
  /** This field and the next three are numbers of devices. */
  readonly uplinks: number;
  readonly pods: number;
  readonly xdpNative: number;
  readonly xdpGeneric: number;
  readonly socket: boolean;
}

export interface NodeStatus {
  readonly programmed: boolean;
  readonly layoutVersion: number;
  readonly features: readonly string[];
  readonly otherProxy: OtherProxy | undefined;
  readonly services: number;
  readonly sidelinedBackends: number;
  readonly hooks: Hooks;
  readonly firewall: FirewallStatus;
  readonly tables: Readonly<Record<string, Usage>>;
  readonly drops: Readonly<Record<string, bigint>>;
  readonly events: Readonly<Record<string, bigint>>;
  readonly agent: AgentView;
}

function describeBudget({ limit, used, fixed, services, reserve }: BudgetStatus): Cell {
  const sizes = [fixed, services, reserve].map((bytes) => Math.ceil(bytes / MIB) * MIB);
  const [all, ...parts] = [sizes.reduce((sum, size) => sum + size), ...sizes].map(formatMebibytes);
  const text =
    `${all} budgeted ${limit ? `of ${formatMebibytes(limit)}` : 'with no limit'}: ` +
    `${parts[0]} fixed, ${parts[1]} for Services, ${parts[2]} in reserve`;
  return limit && used >= limit * PRESSURE ? { text, style: 'red' } : text;
}

function agentRows(agent: AgentView): Cell[][] {
  if (agent.state === 'not answering') return [['Agent:', { text: agent.error, style: 'red' }]];
  if (agent.state === 'not running')
    return [['Agent:', { text: 'not running; no change reaches this node', style: 'yellow' }]];
  const stale = Math.max(0, ...Object.values(agent.stalenessSeconds));
  const unready = agent.unready.join('; ');
  return [
    ['Agent:', `veer ${agent.version} on ${agent.nodeName ?? agent.wantedNodeName}`],
    [
      'Health:',
      unready ? { text: `not ready: ${unready}`, style: 'red' } : { text: 'ready', style: 'green' },
    ],
    ['API server:', stale >= 1 ? { text: `no news for ${formatAge(stale)}`, style: 'red' } : 'current'],
    ['Memory:', describeBudget(agent.memory)],
    ['Conntrack:', agent.usesConntrack ? 'consulted' : 'not consulted'],
  ];
}

export function describeHooks({ tc, uplinks, pods, xdpNative, xdpGeneric, socket }: Hooks): string {
  return [
    `${tc} on ${counted(uplinks, 'uplink')} and ${counted(pods, 'pod')}`,
    ...(xdpNative ? [`native XDP on ${xdpNative}`] : []),
    ...(xdpGeneric ? [`generic XDP on ${xdpGeneric}`] : []),
    ...(socket ? ['socket hooks'] : []),
  ].join(', ');
}

function describeFirewall({ current, conntrack, rules }: FirewallStatus): Cell {
  if (current)
    return rules.length > 0
      ? 'tc translates, but for the flows of the rules below'
      : 'tc translates every flow';
  const text = `not followed just now; ${conntrack ? 'new flows go through conntrack' : 'its last reading holds'}`;
  return { text, style: 'yellow' };
}

function describeServing({ programmed, features, services, sidelinedBackends }: NodeStatus): Cell {
  if (!programmed) return { text: 'nothing is programmed yet', style: 'red' };
  const text =
    counted(services, 'Service') +
    (sidelinedBackends ? `, ${counted(sidelinedBackends, 'backend')} sidelined` : '');
  return features.includes('draining')
    ? { text: `${text}; draining, so no new flows`, style: 'yellow' }
    : text;
}

function otherProxyRows({ otherProxy }: NodeStatus): Cell[][] {
  return otherProxy ? [['Yield:', { text: describeOtherProxy(otherProxy), style: 'yellow' }]] : [];
}

function tunnelRows(tunnel: TunnelStatus | undefined): Cell[][] {
  if (!tunnel) return [];
  const { port, services, peerCounts, problems } = tunnel;
  const peers = PEER_STATES.flatMap((state) => (peerCounts[state] ? `${peerCounts[state]} ${state}` : []));
  return [
    [
      'Tunnel:',
      `UDP port ${port}, for ${counted(services, 'Service')}; peers: ${peers.join(', ') || 'none'}`,
    ],
    ...problems.map(({ problem }): Cell[] => ['', { text: problem, style: 'yellow' }]),
  ];
}

function usageRow([name, { used, size }]: [string, Usage]): Cell[] {
  const text = `${Math.floor((100 * used) / Math.max(size, 1))}%`;
  return [
    name === 'halfOpenFlows' ? 'half-open flows' : name,
    used,
    size,
    used >= size * PRESSURE ? { text, style: 'red' } : text,
  ];
}

export function describeStatus(status: NodeStatus): string[] {
  const { agent } = status;
  const { devices = [], problems = [], tunnel } = agent.state === 'running' ? agent : {};
  const section = (heading: Cell[], rows: Cell[][]) =>
    rows.length > 0 ? ['', ...table([heading, ...rows])] : [];
  return [
    ...table([
      ...agentRows(agent),
      ['Serving:', describeServing(status)],
      ...otherProxyRows(status),
      ['Hooks:', describeHooks(status.hooks)],
      ['Firewall:', describeFirewall(status.firewall)],
      ...tunnelRows(tunnel),
    ]),
    ...section(
      ['CLIENTS', 'WAY', 'RULE'],
      status.firewall.rules.map(({ clients, way, rule }) => [clients, way, rule]),
    ),
    ...section(
      ['DEVICE', 'KIND', 'TC', 'XDP', 'SNAT-SOURCES', 'NOTE'],
      devices
        .filter(({ kind, error }) => kind === 'uplink' || error !== undefined)
        .map(({ name, kind, tc, xdp, sources, error, xdpReason, why }) => [
          ...[name, kind, tc, xdp, sources.join()],
          error === undefined ? (xdpReason ?? why) : { text: error, style: 'red' },
        ]),
    ),
    ...section(
      ['PEER', 'ADDRESS', 'STATE', 'MTU', 'BACKENDS'],
      (tunnel?.peers ?? [])
        .slice(0, MAX_PEER_ROWS)
        .map(({ node, address, state, mtu, hasBackends }) => [
          ...[node, address],
          state === 'usable' ? state : { text: state, style: 'yellow' },
          ...[mtu || '-', hasBackends ? 'yes' : 'no'],
        ]),
    ),
    ...section(['TABLE', 'USED', 'SIZE', 'FULL'], Object.entries(status.tables).map(usageRow)),
    ...section(
      ['DROP-REASON', 'PACKETS'],
      Object.entries(status.drops).filter(([, packets]) => packets > 0n),
    ),
    ...section(
      ['SERVICE', 'PROBLEM', 'MESSAGE'],
      problems.map(({ namespace, name, reason, message }) => [`${namespace}/${name}`, reason, message]),
    ),
  ];
}
