// The answer to the `status` command.

import type { Table } from '../compile/rows.js';
import type { Limits } from '../dataplane/sizes.js';
import type { HealthCheckPort } from '../node/firewall/health-checks.js';
import type { DeviceStatus } from '../node/network.js';
import type { DrainState } from './drain.js';

/** In bytes. The parts after `limit` add up to `used`. */
export interface BudgetStatus {
  /** Absent without a memory limit. */
  readonly limit: number | undefined;
  readonly used: number;
  /** The agent itself, the flow table and the affinities. */
  readonly fixed: number;
  /** The Services' records and map entries. */
  readonly services: number;
  /** Kept free for a restart, a resize or a large change. */
  readonly reserve: number;
}

export interface ServiceProblem {
  readonly namespace: string;
  readonly name: string;
  readonly reason: string;
  readonly message: string;
}

export interface Status {
  readonly version: string;
  /** The name that the agent was given, and the Node that it acts for. */
  readonly wantedNodeName: string;
  readonly nodeName: string | undefined;
  /** Why /healthz is not 200. */
  readonly unready: readonly string[];
  /** Settings, less /configz's copy of them. */
  readonly settings: Readonly<Record<string, unknown>>;
  readonly limits: Limits;
  readonly memory: BudgetStatus;
  readonly usesConntrack: boolean;
  readonly stalenessSeconds: Readonly<Record<string, number>>;
  /** The age of the oldest change that has been received and not yet taken up. */
  readonly backlogSeconds: number;
  readonly devices: readonly DeviceStatus[];
  readonly socketHooks: boolean;
  readonly tables: Readonly<Record<Table, { used: number; size: number }>>;
  readonly healthCheckPorts: readonly HealthCheckPort[];
  readonly drain: DrainState;
  /** The first MAX_PROBLEMS of them. */
  readonly problems: readonly ServiceProblem[];
}

/** How many problems the status lists. The log has all of them. */
export const MAX_PROBLEMS = 100;
