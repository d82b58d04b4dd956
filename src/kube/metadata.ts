// What the protobuf and JSON decoders share: the names they look for and the defaults they apply.

import {
  ANNOTATION_PREFIX,
  type Annotations,
  type Protocol,
  type ServiceRecord,
  type SliceRecord,
} from './records.js';

export const PROXY_NAME_LABEL = 'service.kubernetes.io/service-proxy-name';
export const HEADLESS_LABEL = 'service.kubernetes.io/headless';
export const AUTOSCALER_TAINT = 'ToBeDeletedByClusterAutoscaler';

const DEFAULT_AFFINITY_SECONDS = 10800;
const NO_ANNOTATIONS: Annotations = Object.freeze({});
const NONE: readonly never[] = [];

/** The parts of an ObjectMeta that veer reads. */
export class Metadata {
  namespace = '';
  name = '';
  uid = '';
  version = '';
  createdAt = 0;
  deleting = false;
  serviceName = '';
  zone = '';
  proxyName: string | undefined = undefined;
  labelledHeadless = false;
  triggeredAt = 0;
  endsInitialEvents = false;
  #annotations: Record<string, string> | undefined;

  /** Most objects have no annotation that veer reads, and share one empty record. */
  get annotations(): Annotations {
    return this.#annotations ?? NO_ANNOTATIONS;
  }

  annotate(key: string, value: string): void {
    (this.#annotations ??= {})[key] = value;
  }
}

type Setter = (metadata: Metadata, value: string) => void;

const LABELS = new Map<string, Setter>([
  ['kubernetes.io/service-name', (metadata, value) => (metadata.serviceName = value)],
  ['topology.kubernetes.io/zone', (metadata, value) => (metadata.zone = value)],
  [PROXY_NAME_LABEL, (metadata, value) => (metadata.proxyName = value)],
  [HEADLESS_LABEL, (metadata) => (metadata.labelledHeadless = true)],
]);

const ANNOTATIONS = new Map<string, Setter>([
  ['k8s.io/initial-events-end', (metadata, value) => (metadata.endsInitialEvents = value === 'true')],
  [
    'endpoints.kubernetes.io/last-change-trigger-time',
    (metadata, value) => (metadata.triggeredAt = Date.parse(value) || 0),
  ],
]);

/** Gives the function that stores a key's value, or undefined if the value need not be decoded. */
export type SetterFor = (key: string) => Setter | undefined;

export const labelSetter: SetterFor = (key) => LABELS.get(key);

export const annotationSetter: SetterFor = (key) =>
  key.startsWith(ANNOTATION_PREFIX)
    ? (metadata, value) => metadata.annotate(key, value)
    : ANNOTATIONS.get(key);

/** Copies an array to its exact size. One grown by `push` has spare capacity, which a long-lived record would waste. */
export function compact<T>(items: readonly T[]): readonly T[] {
  return items.length === 0 ? NONE : items.slice();
}

/** Undefined for a protocol newer than veer, whose ports are left out. */
export function protocolOf(text: string): Protocol | undefined {
  if (text === '' || text === 'TCP') return 'TCP';
  if (text === 'UDP') return 'UDP';
  return text === 'SCTP' ? 'SCTP' : undefined;
}

export function serviceTypeOf(text: string): ServiceRecord['type'] {
  return text === 'NodePort' || text === 'LoadBalancer' || text === 'ExternalName' ? text : 'ClusterIP';
}

/** A type newer than veer counts as FQDN, and so is ignored. */
export function addressTypeOf(text: string): SliceRecord['addressType'] {
  return text === 'IPv4' || text === 'IPv6' ? text : 'FQDN';
}

export function clusterIPsOf(clusterIP: string, clusterIPs: readonly string[]): readonly string[] {
  const given = clusterIPs.length > 0 ? clusterIPs : [clusterIP];
  return compact(given.filter((address) => address !== '' && address !== 'None'));
}

export function affinitySecondsOf(affinity: string, timeoutSeconds: number): number {
  return affinity === 'ClientIP' ? timeoutSeconds || DEFAULT_AFFINITY_SECONDS : 0;
}

export function nodeAddressesOf(addresses: readonly { type: string; address: string }[]): readonly string[] {
  const ofType = (wanted: string) => addresses.filter(({ type }) => type === wanted);
  return compact([...ofType('InternalIP'), ...ofType('ExternalIP')].map(({ address }) => address));
}

export function podCIDRsOf(podCIDR: string, podCIDRs: readonly string[]): readonly string[] {
  return compact(podCIDRs.length > 0 || podCIDR === '' ? podCIDRs : [podCIDR]);
}
