// Decodes protobuf straight into records. The field numbers are those of generated.proto in k8s.io/api.

import {
  addressTypeOf,
  affinitySecondsOf,
  annotationSetter,
  AUTOSCALER_TAINT,
  clusterIPsOf,
  compact,
  labelSetter,
  Metadata,
  nodeAddressesOf,
  podCIDRsOf,
  protocolOf,
  serviceTypeOf,
  type SetterFor,
} from './metadata.js';
import type {
  Endpoint,
  LoadBalancerIngress,
  NodeRecord,
  ServiceCidrRecord,
  ServicePort,
  ServiceRecord,
  SlicePort,
  SliceRecord,
} from './records.js';
import type { Wire } from './wire.js';

const OBJECT = { metadata: 1, spec: 2, status: 3 } as const;
const META = {
  name: 1,
  namespace: 3,
  uid: 5,
  version: 6,
  created: 8,
  deleted: 9,
  labels: 11,
  annotations: 12,
} as const;
const SERVICE_SPEC = {
  ports: 1,
  clusterIP: 3,
  type: 4,
  externalIPs: 5,
  affinity: 7,
  sourceRanges: 9,
  externalPolicy: 11,
  healthCheckNodePort: 12,
  affinityConfig: 14,
  clusterIPs: 18,
  internalPolicy: 22,
} as const;
const PORT = { name: 1, protocol: 2, port: 3, nodePort: 5 } as const;
const INGRESS = { ip: 1, mode: 3 } as const;
const SLICE = { endpoints: 2, ports: 3, addressType: 4 } as const;
const ENDPOINT = { addresses: 1, conditions: 2, nodeName: 6, hints: 8 } as const;
const CONDITIONS = { ready: 1, serving: 2, terminating: 3 } as const;
const HINTS = { forZones: 1, forNodes: 2 } as const;
const NODE_SPEC = { podCIDR: 1, taints: 5, podCIDRs: 7 } as const;
const NODE_STATUS = { addresses: 5 } as const;

/** Reads field 1 of the message in the current field, for the many wrappers whose other fields veer ignores. */
function unwrap<T>(wire: Wire, read: (wire: Wire) => T, absent: T): T {
  let value = absent;
  for (const outer = wire.enter(); wire.next(outer);) if (wire.field === 1) value = read(wire);
  return value;
}

const readInt = (wire: Wire) => wire.int();
const readWord = (wire: Wire) => wire.word();
const readWrappedInt = (wire: Wire) => unwrap(wire, readInt, 0);

function readMapEntry(wire: Wire, metadata: Metadata, setterFor: SetterFor): void {
  let set;
  let value = '';
  for (const outer = wire.enter(); wire.next(outer);) {
    if (wire.field === 1) set = setterFor(wire.word());
    else if (wire.field === 2 && set) value = wire.word();
  }
  set?.(metadata, value);
}

export function readMetadata(wire: Wire): Metadata {
  const metadata = new Metadata();
  for (const object = wire.rewind(); wire.next(object);) {
    if (wire.field !== OBJECT.metadata) continue;
    for (const outer = wire.enter(); wire.next(outer);) {
      const field: number = wire.field;
      if (field === META.name) metadata.name = wire.word();
      else if (field === META.namespace) metadata.namespace = wire.word();
      else if (field === META.uid) metadata.uid = wire.text();
      else if (field === META.version) metadata.version = wire.text();
      else if (field === META.created) metadata.createdAt = readWrappedInt(wire) >>> 0;
      else if (field === META.deleted) metadata.deleting = true;
      else if (field === META.labels) readMapEntry(wire, metadata, labelSetter);
      else if (field === META.annotations) readMapEntry(wire, metadata, annotationSetter);
    }
    break;
  }
  return metadata;
}

/** A ServicePort or an EndpointPort, whose shared fields have the same numbers. */
function readPort(wire: Wire) {
  let name = '';
  let protocol = '';
  let port = 0;
  let nodePort = 0;
  for (const outer = wire.enter(); wire.next(outer);) {
    if (wire.field === PORT.name) name = wire.word();
    else if (wire.field === PORT.protocol) protocol = wire.word();
    else if (wire.field === PORT.port) port = wire.int();
    else if (wire.field === PORT.nodePort) nodePort = wire.int();
  }
  return { name, protocol: protocolOf(protocol), port, nodePort };
}

function readLoadBalancer(wire: Wire): LoadBalancerIngress[] {
  const ingress: LoadBalancerIngress[] = [];
  for (const status = wire.enter(); wire.next(status);) {
    if (wire.field !== 1) continue;
    let ip = '';
    let mode: LoadBalancerIngress['mode'] = 'VIP';
    for (const outer = wire.enter(); wire.next(outer);) {
      const field: number = wire.field;
      if (field === INGRESS.ip) ip = wire.text();
      else if (field === INGRESS.mode && wire.word() === 'Proxy') mode = 'Proxy';
    }
    if (ip !== '') ingress.push({ ip, mode });
  }
  return ingress;
}

export function readService(wire: Wire, metadata: Metadata): ServiceRecord {
  const ports: ServicePort[] = [];
  const clusterIPs: string[] = [];
  const externalIPs: string[] = [];
  const sourceRanges: string[] = [];
  let ingress: LoadBalancerIngress[] = [];
  let clusterIP = '';
  let type = '';
  let affinity = '';
  let affinityTimeout = 0;
  let externalLocal = false;
  let internalLocal = false;
  let healthCheckNodePort = 0;

  for (const object = wire.rewind(); wire.next(object);) {
    if (wire.field === OBJECT.status) ingress = unwrap(wire, readLoadBalancer, ingress);
    else if (wire.field === OBJECT.spec) {
      for (const outer = wire.enter(); wire.next(outer);) {
        const field: number = wire.field;
        if (field === SERVICE_SPEC.ports) {
          const { name, protocol, port, nodePort } = readPort(wire);
          if (protocol) ports.push({ name, protocol, port, nodePort });
        } else if (field === SERVICE_SPEC.clusterIP) clusterIP = wire.word();
        else if (field === SERVICE_SPEC.clusterIPs) clusterIPs.push(wire.word());
        else if (field === SERVICE_SPEC.type) type = wire.word();
        else if (field === SERVICE_SPEC.externalIPs) externalIPs.push(wire.text());
        else if (field === SERVICE_SPEC.sourceRanges) sourceRanges.push(wire.word());
        else if (field === SERVICE_SPEC.affinity) affinity = wire.word();
        else if (field === SERVICE_SPEC.affinityConfig) affinityTimeout = unwrap(wire, readWrappedInt, 0);
        else if (field === SERVICE_SPEC.externalPolicy) externalLocal = wire.word() === 'Local';
        else if (field === SERVICE_SPEC.internalPolicy) internalLocal = wire.word() === 'Local';
        else if (field === SERVICE_SPEC.healthCheckNodePort) healthCheckNodePort = wire.int();
      }
    }
  }
  return {
    namespace: metadata.namespace,
    name: metadata.name,
    uid: metadata.uid,
    createdAt: metadata.createdAt,
    type: serviceTypeOf(type),
    clusterIPs: clusterIPsOf(clusterIP, clusterIPs),
    externalIPs: compact(externalIPs),
    ingress: compact(ingress),
    sourceRanges: compact(sourceRanges),
    ports: compact(ports),
    externalLocal,
    internalLocal,
    healthCheckNodePort,
    affinitySeconds: affinitySecondsOf(affinity, affinityTimeout),
    proxyName: metadata.proxyName,
    labelledHeadless: metadata.labelledHeadless,
    annotations: metadata.annotations,
  };
}

function readEndpoint(wire: Wire): Endpoint | undefined {
  let address: string | undefined;
  let ready = true;
  let serving = true;
  let terminating = false;
  let nodeName = '';
  const forZones: string[] = [];
  const forNodes: string[] = [];

  for (const endpoint = wire.enter(); wire.next(endpoint);) {
    const field: number = wire.field;
    if (field === ENDPOINT.addresses) address ??= wire.text();
    else if (field === ENDPOINT.nodeName) nodeName = wire.word();
    else if (field === ENDPOINT.conditions) {
      for (const outer = wire.enter(); wire.next(outer);) {
        if (wire.field === CONDITIONS.ready) ready = wire.bool();
        else if (wire.field === CONDITIONS.serving) serving = wire.bool();
        else if (wire.field === CONDITIONS.terminating) terminating = wire.bool();
      }
    } else if (field === ENDPOINT.hints) {
      for (const outer = wire.enter(); wire.next(outer);) {
        if (wire.field === HINTS.forZones) forZones.push(unwrap(wire, readWord, ''));
        else if (wire.field === HINTS.forNodes) forNodes.push(unwrap(wire, readWord, ''));
      }
    }
  }
  if (address === undefined) return undefined;
  return {
    address,
    ready,
    serving,
    terminating,
    nodeName,
    forZones: compact(forZones),
    forNodes: compact(forNodes),
  };
}

export function readSlice(wire: Wire, metadata: Metadata): SliceRecord {
  const ports: SlicePort[] = [];
  const endpoints: Endpoint[] = [];
  let addressType = '';
  for (const object = wire.rewind(); wire.next(object);) {
    if (wire.field === SLICE.endpoints) {
      const endpoint = readEndpoint(wire);
      if (endpoint) endpoints.push(endpoint);
    } else if (wire.field === SLICE.ports) {
      const { name, protocol, port } = readPort(wire);
      if (protocol && port !== 0) ports.push({ name, protocol, port });
    } else if (wire.field === SLICE.addressType) addressType = wire.word();
  }
  return {
    namespace: metadata.namespace,
    name: metadata.name,
    serviceName: metadata.serviceName,
    addressType: addressTypeOf(addressType),
    ports: compact(ports),
    endpoints: compact(endpoints),
    triggeredAt: metadata.triggeredAt,
    annotations: metadata.annotations,
  };
}

function readNodeAddress(wire: Wire) {
  const entry = { type: '', address: '' };
  for (const outer = wire.enter(); wire.next(outer);) {
    if (wire.field === 1) entry.type = wire.word();
    else if (wire.field === 2) entry.address = wire.text();
  }
  return entry;
}

export function readNode(wire: Wire, metadata: Metadata): NodeRecord {
  const addresses = [];
  const podCIDRs: string[] = [];
  const taints: string[] = [];
  let podCIDR = '';
  for (const object = wire.rewind(); wire.next(object);) {
    const part: number = wire.field;
    if (part === OBJECT.spec) {
      for (const outer = wire.enter(); wire.next(outer);) {
        if (wire.field === NODE_SPEC.podCIDR) podCIDR = wire.text();
        else if (wire.field === NODE_SPEC.podCIDRs) podCIDRs.push(wire.text());
        else if (wire.field === NODE_SPEC.taints) taints.push(unwrap(wire, readWord, ''));
      }
    } else if (part === OBJECT.status) {
      for (const outer = wire.enter(); wire.next(outer);) {
        if (wire.field === NODE_STATUS.addresses) addresses.push(readNodeAddress(wire));
      }
    }
  }
  return {
    name: metadata.name,
    uid: metadata.uid,
    zone: metadata.zone,
    addresses: nodeAddressesOf(addresses),
    podCIDRs: podCIDRsOf(podCIDR, podCIDRs),
    leaving: metadata.deleting || taints.includes(AUTOSCALER_TAINT),
  };
}

export function readServiceCidr(wire: Wire, metadata: Metadata): ServiceCidrRecord {
  const cidrs: string[] = [];
  for (const object = wire.rewind(); wire.next(object);) {
    const part: number = wire.field;
    if (part !== OBJECT.spec) continue;
    for (const outer = wire.enter(); wire.next(outer);) if (wire.field === 1) cidrs.push(wire.text());
  }
  return { name: metadata.name, cidrs: compact(cidrs) };
}
