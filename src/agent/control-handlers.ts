// Answers the commands that arrive on the control socket. Only `drain` changes anything.

import { byTable, TABLE_NAMES } from '../compile/rows.js';
import type { Settings } from '../config/settings.js';
import type { DrainState } from '../control/drain.js';
import { requireProof, type Handlers } from '../control/socket.js';
import { MAX_PROBLEMS, type Status } from '../control/status.js';
import type { Loaded } from '../dataplane/load.js';
import type { ServiceTables } from '../dataplane/service-tables.js';
import type { ProxyHealth } from '../health/proxy-health.js';
import type { NodeNetwork } from '../node/network.js';
import { packageVersion } from '../support/version.js';
import { auditPage, surplusOf } from './audit.js';
import type { Budget } from './budget.js';
import type { Cluster } from './cluster.js';
import type { Problems } from './problems.js';
import type { Reconciler } from './reconciler.js';
import type { Reporter } from './reporter.js';
import type { Tunnel } from './tunnel/tunnel.js';

/** The parts of the agent that the commands use. */
export interface ControlSources {
  readonly settings: Settings;
  readonly loaded: Pick<Loaded, 'limits' | 'usesConntrack'>;
  readonly budget: Pick<Budget, 'status'>;
  readonly health: Pick<ProxyHealth, 'reasons'>;
  readonly network: Pick<NodeNetwork, 'status' | 'socketHooks'>;
  readonly cluster: Pick<Cluster, 'node' | 'stalenessSeconds' | 'listNodes'>;
  readonly reporter: Pick<Reporter, 'healthCheckPorts'>;
  readonly problems: Pick<Problems, 'first'>;
  readonly tunnel: Pick<Tunnel, 'status'>;
  readonly reconciler: Reconciler;
  readonly tables: ServiceTables;
  readonly drainState: () => DrainState;
  readonly startDrain: (timeoutMs: number) => DrainState;
}

function statusOf(sources: ControlSources): Status {
  const { settings, loaded, budget, health, network, cluster, reporter, problems, reconciler, tables } =
    sources;
  return {
    version: packageVersion(),
    wantedNodeName: settings.nodeName,
    nodeName: cluster.node?.name,
    unready: health.reasons(),
    settings: { ...settings, configz: undefined },
    limits: loaded.limits,
    memory: budget.status(),
    usesConntrack: loaded.usesConntrack,
    stalenessSeconds: cluster.stalenessSeconds(),
    backlogSeconds: reconciler.queued.waitedMs / 1000,
    devices: network.status(),
    socketHooks: network.socketHooks(),
    tables: byTable((table) => ({ used: tables.used[table], size: tables.sizes[table] })),
    healthCheckPorts: reporter.healthCheckPorts(),
    drain: sources.drainState(),
    tunnel: sources.tunnel.status(),
    problems: problems.first(MAX_PROBLEMS),
  };
}

export function controlHandlers(sources: ControlSources): Handlers {
  const { settings, cluster, reconciler, tables } = sources;
  return {
    status: () => statusOf(sources),
    records({ service: name }) {
      const { service, slices } = reconciler.inputsOf(String(name)) ?? {};
      return service && reconciler.context && { service, slices, context: reconciler.context };
    },
    nodes: () => cluster.listNodes(),
    audit: ({ from }) => auditPage(reconciler, tables, Number(from) || 0),
    surplus: ({ table }) =>
      surplusOf(
        reconciler,
        tables,
        TABLE_NAMES.find((name) => name === table)!,
      ),
    drain({ timeoutMs, proof }) {
      requireProof(settings.pinDir, proof);
      return sources.startDrain(typeof timeoutMs === 'number' ? timeoutMs : settings.drainTimeoutMs);
    },
  };
}
