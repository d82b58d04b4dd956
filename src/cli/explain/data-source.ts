// What an explanation is made from. A live node and a saved file answer the same questions.
import type { DropReason } from '../../layout/layout.generated.js';
import type { ServiceRecord, SliceRecord } from '../../kube/records.js';
import type { Balancing } from '../../model/balancing.js';
import type { Arrival, Outcome, PodRule, SourceClass } from '../../model/decision.js';
import type { Backend, FrontendKind, PlanContext } from '../../model/plan.js';
import type { Family } from '../../support/address.js';
import type { FlowWay } from '../state/firewall-ways.js';
import type { Target } from './query.js';

/** As in veer's metrics. */
export type Reason = Lowercase<keyof typeof DropReason>;

export interface ServiceFrontend extends Target, Balancing {
  /** namespace/name */
  readonly service: string;
  readonly serviceId: bigint;
  readonly kind: FrontendKind;
  readonly policy: 'Cluster' | 'Local';
  readonly affinitySeconds: number;
}

/** Each of its own fields is there only on a live node, and while its balancing option bears on the backend. */
export interface SetBackend extends Backend {
  readonly connections?: number;
  /** Until its next trial. */
  readonly sidelinedSeconds?: number;
  /** Of its share, during a slow start. */
  readonly rampPercent?: number;
}

export interface Client {
  readonly address: string;
  readonly arrival: Arrival;
  /** The device that its packets come in by, if that is known. */
  readonly device?: string;
}

/** The part of a decision that depends on which backend the flow gets. */
export interface BackendFlow {
  readonly masquerades: boolean;
  /** Only a live node knows its firewall. */
  readonly way?: FlowWay;
}

/** What the node decides for a new flow, before it looks at routes. */
export interface Decision {
  readonly client: Client;
  readonly outcome: Outcome;
  readonly reason: Reason;
  /** The rest says nothing without one. */
  readonly frontend: ServiceFrontend | undefined;
  readonly sourceClass: SourceClass;
  readonly usesLocalSet: boolean;
  /** The set in force, if the outcome is to translate. */
  readonly backends: readonly SetBackend[];
  /** The backend that the flow will get, where that is not left to chance. */
  readonly chosen?: { readonly backend: SetBackend; readonly by: 'affinity' | 'maglev' };
  /** A socket hook translates the connection, so it needs no flow. */
  readonly atConnect?: boolean;
  /** The way through the firewall, for a flow that has a frontend but no backend to ask about. Only on a live node. */
  readonly way?: FlowWay;
  readonly flowTo: (backend: Backend) => BackendFlow;
}

/** Where the node's routes send a backend's packets. */
export interface Exit {
  /** 'host' is an address of the node itself. */
  readonly to: 'host' | 'pod' | 'network' | 'nowhere';
  readonly device?: string;
  readonly gateway?: string;
  /** The node's address on that way, if it is known. */
  readonly source?: string;
}

/** A Service as the API server describes it. */
export interface Records {
  readonly service: ServiceRecord;
  readonly slices: readonly SliceRecord[];
  readonly context: PlanContext;
}

export interface DataSource {
  /** For people: "this node's maps". */
  readonly name: string;
  readonly nodeName: string | undefined;
  readonly masqueradeAll: boolean;
  readonly draining: boolean;
  podRule(family: Family): PodRule;
  /** An address at which the node serves node ports. */
  nodePortAddress(family: Family): string | undefined;
  serviceNames(): Iterable<string>;
  frontends(wanted: (frontend: ServiceFrontend) => boolean): ServiceFrontend[];
  /** Undefined for a Service that is unknown, and when nobody can be asked. */
  recordsOf(service: string): Promise<Records | undefined>;
  /** An undefined source is the node itself. */
  decide(source: string | undefined, target: Target, sourcePort?: number): Promise<Decision>;
  exitTo(backend: Backend, decision: Decision): Promise<Exit>;
  /** What it cannot know or had to assume, and what else bears on this decision. */
  notesOn(decision: Decision, target: Target): string[];
}
