// The interface between `veer explain` and its two sources of data: a live node and a saved file.
import type { DropReason, Fallback } from '../../layout/layout.generated.js';
import type { ServiceRecord, SliceRecord } from '../../kube/records.js';
import type { Balancing } from '../../model/balancing.js';
import type { Arrival, Outcome, PodRule, SourceClass, SourceLimit } from '../../model/decision.js';
import type { Evidence } from '../../model/evidence.js';
import type { Forwarding } from '../../model/forwarding.js';
import type { Backend, FrontendKind, PingState, PlanContext } from '../../model/plan.js';
import type { Family } from '../../support/address.js';
import type { FlowWay } from '../state/firewall-ways.js';
import type { Target } from './query.js';

/** A drop reason, named as in veer's metrics. */
export type Reason = Lowercase<keyof typeof DropReason>;

/** Why a flow is masqueraded although its frontend asks for a tunnel. */
export type FallbackName = Exclude<Lowercase<keyof typeof Fallback>, 'none'>;

export interface ServiceFrontend extends Target, Balancing {
  /** namespace/name */
  readonly service: string;
  readonly serviceId: bigint;
  readonly kind: FrontendKind;
  /** Set for a port range, which begins at `port`. */
  readonly lastPort?: number;
  readonly policy: 'Cluster' | 'Local';
  readonly forwarding: Forwarding;
  readonly affinitySeconds: number;
  /** Which outside clients veer.io/source-ranges admits. */
  readonly outside: 'open' | 'in_ranges' | 'closed';
  /** What this Service asks of the address. Another Service at the same address may differ. */
  readonly ping: PingState;
}

/** The added fields are set only on a live node, and those of a balancing option only while it affects the backend. */
export interface SetBackend extends Backend {
  /** Undefined if the node has not called the backend. */
  readonly evidence?: Evidence;
  readonly connections?: number;
  /** The time until a sidelined backend's next trial. */
  readonly sidelinedSeconds?: number;
  /** How much of its full share the backend gets during a slow start. */
  readonly rampPercent?: number;
}

export interface Client {
  readonly address: string;
  readonly arrival: Arrival;
  /** The device that the client's packets come in by, if that is known. */
  readonly device?: string;
}

/** The part of a decision that depends on which backend the flow gets. */
export interface BackendFlow {
  readonly masquerades: boolean;
  /** Undefined unless the flow is tunnelled. `peer` is the address of the backend's node, if that is known. */
  readonly tunnel?: { readonly forwarding: Forwarding; readonly peer: string | undefined };
  readonly fallback?: FallbackName;
  /** Only a live node knows its firewall. */
  readonly way?: FlowWay;
}

/** What the node decides for a new flow, before it looks at routes. */
export interface Decision {
  readonly client: Client;
  readonly outcome: Outcome;
  readonly reason: Reason;
  /** Set for the reason source_range. */
  readonly barredBy?: SourceLimit;
  /** The reason for which this client's ping would be dropped, or none. Undefined if the address answers no ping. */
  readonly pingReason: Reason | undefined;
  /** Undefined for an unmatched flow. The fields below then have no meaning. */
  readonly frontend: ServiceFrontend | undefined;
  readonly sourceClass: SourceClass;
  readonly usesLocalSet: boolean;
  /** The set in force, if the outcome is to translate. */
  readonly backends: readonly SetBackend[];
  /** The backend that the flow will get, where that is not left to chance. */
  readonly chosen?: { readonly backend: SetBackend; readonly by: 'affinity' | 'maglev' };
  /** A socket hook translates the connection, so it needs no flow. */
  readonly atConnect?: boolean;
  /**
   * The way through the firewall, for a flow that has a frontend but no backend to ask about. Only on a live
   * node.
   */
  readonly way?: FlowWay;
  readonly flowTo: (backend: Backend) => BackendFlow;
}

/** Where the node's routes send a backend's packets. */
export interface Exit {
  /** 'host' is an address of the node itself. */
  readonly to: 'host' | 'pod' | 'network' | 'nowhere';
  readonly device?: string;
  readonly gateway?: string;
  /** The node's source address on that route, if it is known. */
  readonly source?: string;
}

/** A Service as the API server describes it. */
export interface Records {
  readonly service: ServiceRecord;
  readonly slices: readonly SliceRecord[];
  readonly context: PlanContext;
}

export interface DataSource {
  /** How messages name the source, such as "this node's maps". */
  readonly name: string;
  readonly nodeName: string | undefined;
  readonly masqueradeAll: boolean;
  readonly draining: boolean;
  podRule(family: Family): PodRule;
  /** An address at which the node serves node ports. */
  nodePortAddress(family: Family): string | undefined;
  serviceNames(): Iterable<string>;
  frontends(wanted: (frontend: ServiceFrontend) => boolean): ServiceFrontend[];
  /** Undefined for an unknown Service, and on a live node whose agent does not answer. */
  recordsOf(service: string): Promise<Records | undefined>;
  /** An undefined `source` means the node itself. */
  decide(source: string | undefined, target: Target, sourcePort?: number): Promise<Decision>;
  exitTo(backend: Backend, decision: Decision): Promise<Exit>;
  /** What the data source cannot know or had to assume, and anything else that affects this decision. */
  notesOn(decision: Decision, target: Target): string[];
}
