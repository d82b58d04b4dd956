// What veer keeps of each API object. Absent fields already hold their Kubernetes defaults.
// Addresses and CIDRs are the API's own text: the model validates them.

import type { Family } from '../support/address.js';

export type Protocol = 'TCP' | 'UDP' | 'SCTP';

/** Only annotations with this prefix are kept. */
export const ANNOTATION_PREFIX = 'veer.io/';
export type Annotations = Readonly<Record<string, string>>;

export interface ServicePort {
  readonly name: string;
  readonly protocol: Protocol;
  readonly port: number;
  /** 0 when there is none. */
  readonly nodePort: number;
}

export interface LoadBalancerIngress {
  readonly ip: string;
  readonly mode: 'VIP' | 'Proxy';
}

export interface ServiceRecord {
  readonly namespace: string;
  readonly name: string;
  readonly uid: string;
  /** Seconds since the epoch. */
  readonly createdAt: number;
  readonly type: 'ClusterIP' | 'NodePort' | 'LoadBalancer' | 'ExternalName';
  /** Empty for a headless Service. */
  readonly clusterIPs: readonly string[];
  readonly externalIPs: readonly string[];
  readonly ingress: readonly LoadBalancerIngress[];
  readonly sourceRanges: readonly string[];
  readonly ports: readonly ServicePort[];
  readonly externalLocal: boolean;
  readonly internalLocal: boolean;
  /** 0 when there is none. */
  readonly healthCheckNodePort: number;
  /** 0 without ClientIP affinity. */
  readonly affinitySeconds: number;
  /** The `service.kubernetes.io/service-proxy-name` label, which counts even when empty. */
  readonly proxyName: string | undefined;
  /** Whether the `service.kubernetes.io/headless` label is present. */
  readonly labelledHeadless: boolean;
  readonly annotations: Annotations;
}

export interface SlicePort {
  readonly name: string;
  readonly protocol: Protocol;
  readonly port: number;
}

export interface Endpoint {
  /** The endpoint's first address. */
  readonly address: string;
  readonly ready: boolean;
  readonly serving: boolean;
  readonly terminating: boolean;
  /** Empty when the slice names no node. */
  readonly nodeName: string;
  readonly forZones: readonly string[];
  readonly forNodes: readonly string[];
  /** Set by the model, from the slice's annotations. */
  readonly weight?: number;
}

export interface SliceRecord {
  readonly namespace: string;
  readonly name: string;
  /** The `kubernetes.io/service-name` label, or empty. */
  readonly serviceName: string;
  readonly addressType: Family | 'FQDN';
  /** Without the ports that lack a number. */
  readonly ports: readonly SlicePort[];
  /** Without the endpoints that lack an address. */
  readonly endpoints: readonly Endpoint[];
  /** The last-change-trigger-time annotation in milliseconds since the epoch, or 0. */
  readonly triggeredAt: number;
  readonly annotations: Annotations;
}

export interface NodeRecord {
  readonly name: string;
  readonly uid: string;
  /** The `topology.kubernetes.io/zone` label, or empty. */
  readonly zone: string;
  /** InternalIP addresses, then ExternalIP addresses. */
  readonly addresses: readonly string[];
  readonly podCIDRs: readonly string[];
  /** Being deleted, or tainted ToBeDeletedByClusterAutoscaler. */
  readonly leaving: boolean;
}

export interface ServiceCidrRecord {
  readonly name: string;
  readonly cidrs: readonly string[];
}
