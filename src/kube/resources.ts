import { nodeFromJson, serviceCidrFromJson, serviceFromJson, sliceFromJson } from './json.js';
import { HEADLESS_LABEL, PROXY_NAME_LABEL, type Metadata } from './metadata.js';
import { readNode, readService, readServiceCidr, readSlice } from './protobuf.js';
import type { NodeRecord, ServiceCidrRecord, ServiceRecord, SliceRecord } from './records.js';
import type { Wire } from './wire.js';

/** A collection that can be watched, and how its objects become records. */
export interface Resource<T> {
  readonly name: string;
  readonly path: string;
  readonly selectors: Readonly<Record<string, string>>;
  /** Whether an absent or forbidden API counts as an empty collection. */
  readonly optional?: boolean;
  readonly fromProtobuf: (wire: Wire, metadata: Metadata) => T;
  readonly fromJson: (object: unknown) => T;
}

const KUBE_PROXY_LABELS = `!${PROXY_NAME_LABEL},!${HEADLESS_LABEL}`;

export function services(proxyName?: string): Resource<ServiceRecord> {
  return {
    name: 'services',
    path: '/api/v1/services',
    selectors: {
      labelSelector: proxyName ? `${PROXY_NAME_LABEL}=${proxyName},!${HEADLESS_LABEL}` : KUBE_PROXY_LABELS,
    },
    fromProtobuf: readService,
    fromJson: serviceFromJson,
  };
}

export function endpointSlices(proxyName?: string): Resource<SliceRecord> {
  return {
    name: 'endpointslices',
    path: '/apis/discovery.k8s.io/v1/endpointslices',
    // A hand-written slice may lack its Service's proxy-name label, so a named proxy cannot select by it.
    selectors: { labelSelector: proxyName ? `!${HEADLESS_LABEL}` : KUBE_PROXY_LABELS },
    fromProtobuf: readSlice,
    fromJson: sliceFromJson,
  };
}

export function serviceCidrs(): Resource<ServiceCidrRecord> {
  return {
    name: 'servicecidrs',
    path: '/apis/networking.k8s.io/v1/servicecidrs',
    selectors: {},
    optional: true,
    fromProtobuf: readServiceCidr,
    fromJson: serviceCidrFromJson,
  };
}

/** One Node by name, or all. */
export function nodes(name?: string): Resource<NodeRecord> {
  return {
    name: 'nodes',
    path: '/api/v1/nodes',
    selectors:
      name === undefined ? {} : { fieldSelector: `metadata.name=${name.replace(/[\\,=]/g, '\\$&')}` },
    fromProtobuf: readNode,
    fromJson: nodeFromJson,
  };
}
