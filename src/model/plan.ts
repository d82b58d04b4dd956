// What a Service asks of this node. Every address in a plan is canonical.

import type { Endpoint, Protocol, ServiceRecord } from '../kube/records.js';
import type { AddressPort, Cidr, Family } from '../support/address.js';
import type { Balancing } from './balancing.js';
import type { Forwarding } from './forwarding.js';
import type { Problem } from './problems.js';
import type { OutsideRanges } from './source-ranges.js';

/** What the Service rules need to know beyond the Service. When it changes, plan every Service again. */
export interface PlanContext {
  readonly nodeName: string;
  /** Empty when the Node has no zone label. */
  readonly zone: string;
  /** False when the feature gate for endpoints' forNodes hints is off. */
  readonly nodeHints?: boolean;
  /** The Node's addresses, canonical. The first of each family is its primary address. */
  readonly nodeAddresses: readonly string[];
  /** With a name, only Services labelled for that proxy count; without, only unlabelled ones. */
  readonly proxyName: string | undefined;
  readonly apiServers: readonly AddressPort[];
  /** The addresses of any Node that a Service has for port ranges or pings. While unknown, any address may be one. */
  readonly nodeAddressesInUse?: readonly string[] | 'unknown';
  /** The ranges of cluster IPs, where no external or load-balancer IP may lie. */
  readonly serviceCidrs: readonly Cidr[];
  /** Where external and load-balancer IPs must lie. Undefined allows any. */
  readonly allowedExternalIPs: readonly Cidr[] | undefined;
  /** The default for Services without veer.io/answer-ping. */
  readonly answerPing?: boolean;
  /** The default for Services without balancing annotations. Undefined means balancing as kube-proxy does. */
  readonly balancing?: Balancing;
  /** The default for Services without the annotation. Undefined means masquerade. */
  readonly forwarding?: Forwarding;
}

export type FrontendKind = 'clusterIP' | 'externalIP' | 'loadBalancer' | 'nodePort';

export interface Frontend {
  readonly kind: FrontendKind;
  /** For a node port, the family's unspecified address. */
  readonly address: string;
  readonly port: number;
  /** Set for a port range, which begins at `port`. */
  readonly lastPort?: number;
  /** Whether a port range is at a Node's address, where only that node serves it. */
  readonly atNode?: boolean;
  /** Whether the traffic policy that governs this frontend is Local. */
  readonly local: boolean;
  /** The only sources that may connect. An empty list allows every source. */
  readonly sourceRanges: readonly Cidr[];
}

export interface Backend {
  readonly address: string;
  readonly port: number;
  /** Whether the backend runs on this node. */
  readonly local: boolean;
  /** Undefined means the default weight. */
  readonly weight?: number;
  /** Set in a plan's backend sets. */
  readonly endpoint?: Pick<Endpoint, 'nodeName' | 'ready'>;
}

/** Each set is sorted by address text and port, without duplicates. Equal sets often share one array. */
export interface BackendSets {
  /** For new flows under the Cluster policy. When this set is empty, every frontend refuses new flows. */
  readonly cluster: readonly Backend[];
  /** For new flows under the Local policy. */
  readonly local: readonly Backend[];
  /** Where an existing UDP flow may stay: the serving backends and both sets above. */
  readonly serving: readonly Backend[];
  /** Every endpoint that a slice still lists, whatever its conditions. */
  readonly listed: readonly Backend[];
}

/** One port of a Service in one address family. */
export interface PortPlan extends BackendSets {
  readonly name: string;
  readonly protocol: Protocol;
  readonly family: Family;
  /** The cluster IP comes first. No two frontends share an address and port. */
  readonly frontends: readonly Frontend[];
  /** 0 without ClientIP affinity. */
  readonly affinitySeconds: number;
  /** Set if the port shares its affinities with the Service's port ranges: the port of all its backends. */
  readonly affinityPort?: number;
  /** For the external frontends under the Cluster policy. Masquerade if there is none. */
  readonly forwarding: Forwarding;
  readonly balancing: Balancing;
}

/** Whether an address answers pings, or else why not. */
export type PingState = 'off' | 'answers' | 'not_ready' | 'node_address';

/** One address of a Service that asks for answers to pings. */
export interface PingPlan {
  readonly state: Exclude<PingState, 'off'>;
  /** A frontend at the address, whose policy and source ranges bind echo requests too, and its port. */
  readonly frontend: Frontend;
  readonly port: PortPlan;
  /** Whether this node has a ready backend, which a Local policy requires. */
  readonly isReadyHere: boolean;
}

export interface HealthCheck {
  readonly port: number;
  /** Distinct addresses among the ready endpoints on this node. */
  readonly localEndpoints: number;
}

/** A Service that is not veer's to proxy has an empty plan. */
export interface ServicePlan {
  readonly clusterIPs: readonly string[];
  readonly ports: readonly PortPlan[];
  readonly healthCheck: HealthCheck | undefined;
  readonly problems: readonly Problem[];
  /** Binds every frontend but the cluster IPs. */
  readonly outsideRanges?: OutsideRanges;
  /** By address, if the Service asks for answers to echo requests. */
  readonly pings?: ReadonlyMap<string, PingPlan>;
  /** The limit that the Service is past. Such a plan has no ports, and must not be compiled. */
  readonly excess?: string;
}

/** A Service's claim on one address, protocol and port. */
export interface Claim {
  readonly kind: FrontendKind;
  readonly service: Pick<ServiceRecord, 'namespace' | 'name' | 'createdAt'>;
}
