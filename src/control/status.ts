// The answer to the `status` command.

import type { Table } from '../compile/rows.js';
import type { Limits } from '../dataplane/sizes.js';
import type { HealthCheckPort } from '../node/firewall/health-checks.js';
import type { DeviceStatus } from '../node/network.js';
import type { DrainState } from './drain.js';

/** In bytes. `fixed`, `services` and `reserve` add up to `used`. */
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

/** With one of these problems, a Service keeps its last state, or is not served if it has none. */
export const UNAPPLIED_REASONS = new Set([
  'TableFull',
  'MemoryFull',
  'TooLarge',
  'CompileFailed',
  'WriteFailed',
]);

/** A peer is pending until it answers a hello, or has been silent for some seconds. */
export const PEER_STATES = ['usable', 'pending', 'silent'] as const;
export type PeerState = (typeof PEER_STATES)[number];

/** Another Node, at its address of one family. */
export interface PeerStatus {
  readonly node: string;
  readonly address: string;
  readonly state: PeerState;
  /** Whether it has a backend of a Service that asks for the tunnel. */
  readonly hasBackends: boolean;
  /** 0 if unknown. */
  readonly mtu: number;
  /** The errno name, if this node refused to send the last hello. */
  readonly sendFailure: string | undefined;
}

/** Why this node masquerades flows that should be tunnelled. */
export interface TunnelProblem {
  /** Also the reason of an Event about the Node. */
  readonly reason: 'TunnelUnavailable' | 'TunnelPeerSilent' | 'TunnelFallback';
  readonly problem: string;
  readonly fix: string;
}

export const MAX_LISTED_PEERS = 100;

export interface TunnelStatus {
  readonly port: number;
  /** How many Services ask for the tunnel. */
  readonly services: number;
  readonly peerCounts: Readonly<Record<PeerState, number>>;
  /** At most MAX_LISTED_PEERS. Those with backends come first, and among them those that are not usable. */
  readonly peers: readonly PeerStatus[];
  readonly problems: readonly TunnelProblem[];
}

export interface Status {
  readonly version: string;
  /** The Node name that the agent was given. */
  readonly wantedNodeName: string;
  /** The Node that the agent acts for, once it is found. */
  readonly nodeName: string | undefined;
  /** Why /healthz is not 200. */
  readonly unready: readonly string[];
  /** The settings, without the copy that /configz serves. */
  readonly settings: Readonly<Record<string, unknown>>;
  readonly limits: Limits;
  readonly memory: BudgetStatus;
  readonly usesConntrack: boolean;
  readonly stalenessSeconds: Readonly<Record<string, number>>;
  /** The age of the oldest change that the reconciler has received but not yet started on. */
  readonly backlogSeconds: number;
  readonly devices: readonly DeviceStatus[];
  readonly socketHooks: boolean;
  readonly tables: Readonly<Record<Table, { used: number; size: number }>>;
  readonly healthCheckPorts: readonly HealthCheckPort[];
  readonly drain: DrainState;
  /** Absent while no Service asks for the tunnel. */
  readonly tunnel: TunnelStatus | undefined;
  /** At most MAX_PROBLEMS. */
  readonly problems: readonly ServiceProblem[];
}

/** How many problems the status lists. The log has all of them. */
export const MAX_PROBLEMS = 100;
