// Turns parsed JSON or YAML into records. A field of the wrong type throws an error that names it.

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
import type { Endpoint, NodeRecord, ServiceCidrRecord, ServiceRecord, SliceRecord } from './records.js';

/** Typed access to the fields of an untrusted object. An absent or null field gives its default. */
export class Fields {
  private readonly values: Readonly<Record<string, unknown>>;

  constructor(
    value: unknown,
    private readonly path = '',
  ) {
    const values = value ?? {};
    if (typeof values !== 'object' || Array.isArray(values)) {
      throw new TypeError(`${path.slice(0, -1) || 'the document'} must be an object`);
    }
    this.values = values as Record<string, unknown>;
  }

  keys(): string[] {
    return Object.keys(this.values);
  }

  raw(key: string): unknown {
    return this.values[key] ?? undefined;
  }

  text(key: string): string {
    const value = this.raw(key) ?? '';
    return typeof value === 'string' ? value : this.refuse(key, 'a string');
  }

  int(key: string): number {
    const value = this.raw(key) ?? 0;
    return typeof value === 'number' && Number.isInteger(value) ? value : this.refuse(key, 'an integer');
  }

  bool(key: string, absent: boolean): boolean {
    const value = this.raw(key) ?? absent;
    return typeof value === 'boolean' ? value : this.refuse(key, 'true or false');
  }

  list(key: string): readonly unknown[] {
    const value = this.raw(key) ?? [];
    return Array.isArray(value) ? value : this.refuse(key, 'a list');
  }

  texts(key: string): readonly string[] {
    const items = this.list(key);
    return items.every((item) => typeof item === 'string')
      ? compact(items)
      : this.refuse(key, 'a list of strings');
  }

  object(key: string): Fields {
    return new Fields(this.raw(key), `${this.path}${key}.`);
  }

  objects(key: string): Fields[] {
    return this.list(key).map((item, index) => new Fields(item, `${this.path}${key}[${index}].`));
  }

  private refuse(key: string, expected: string): never {
    throw new TypeError(`${this.path}${key} must be ${expected}`);
  }
}

function applyMap(metadata: Metadata, map: Fields, setterFor: SetterFor): void {
  for (const key of map.keys()) setterFor(key)?.(metadata, map.text(key));
}

export function metadataFromJson(object: unknown): Metadata {
  const fields = new Fields(object).object('metadata');
  const metadata = new Metadata();
  metadata.namespace = fields.text('namespace');
  metadata.name = fields.text('name');
  metadata.uid = fields.text('uid');
  metadata.version = fields.text('resourceVersion');
  metadata.createdAt = Math.floor(Date.parse(fields.text('creationTimestamp')) / 1000) || 0;
  metadata.deleting = fields.raw('deletionTimestamp') !== undefined;
  applyMap(metadata, fields.object('labels'), labelSetter);
  applyMap(metadata, fields.object('annotations'), annotationSetter);
  return metadata;
}

export function serviceFromJson(object: unknown): ServiceRecord {
  const metadata = metadataFromJson(object);
  const spec = new Fields(object).object('spec');
  const ports = spec.objects('ports').flatMap((port) => {
    const protocol = protocolOf(port.text('protocol'));
    if (!protocol) return [];
    return { name: port.text('name'), protocol, port: port.int('port'), nodePort: port.int('nodePort') };
  });
  const ingress = new Fields(object)
    .object('status')
    .object('loadBalancer')
    .objects('ingress')
    .map(
      (entry) =>
        ({ ip: entry.text('ip'), mode: entry.text('ipMode') === 'Proxy' ? 'Proxy' : 'VIP' }) as const,
    )
    .filter(({ ip }) => ip !== '');
  return {
    namespace: metadata.namespace || 'default',
    name: metadata.name,
    uid: metadata.uid,
    createdAt: metadata.createdAt,
    type: serviceTypeOf(spec.text('type')),
    clusterIPs: clusterIPsOf(spec.text('clusterIP'), spec.texts('clusterIPs')),
    externalIPs: spec.texts('externalIPs'),
    ingress: compact(ingress),
    sourceRanges: spec.texts('loadBalancerSourceRanges'),
    ports: compact(ports),
    externalLocal: spec.text('externalTrafficPolicy') === 'Local',
    internalLocal: spec.text('internalTrafficPolicy') === 'Local',
    healthCheckNodePort: spec.int('healthCheckNodePort'),
    affinitySeconds: affinitySecondsOf(
      spec.text('sessionAffinity'),
      spec.object('sessionAffinityConfig').object('clientIP').int('timeoutSeconds'),
    ),
    proxyName: metadata.proxyName,
    labelledHeadless: metadata.labelledHeadless,
    annotations: metadata.annotations,
  };
}

function endpointFromJson(endpoint: Fields): Endpoint | [] {
  const [address] = endpoint.texts('addresses');
  if (address === undefined) return [];
  const conditions = endpoint.object('conditions');
  const hints = endpoint.object('hints');
  const hinted = (key: string) => compact(hints.objects(key).map((hint) => hint.text('name')));
  return {
    address,
    ready: conditions.bool('ready', true),
    serving: conditions.bool('serving', true),
    terminating: conditions.bool('terminating', false),
    nodeName: endpoint.text('nodeName'),
    forZones: hinted('forZones'),
    forNodes: hinted('forNodes'),
  };
}

export function sliceFromJson(object: unknown): SliceRecord {
  const metadata = metadataFromJson(object);
  const slice = new Fields(object);
  const ports = slice.objects('ports').flatMap((entry) => {
    const protocol = protocolOf(entry.text('protocol'));
    const port = entry.int('port');
    return protocol && port !== 0 ? { name: entry.text('name'), protocol, port } : [];
  });
  return {
    namespace: metadata.namespace || 'default',
    name: metadata.name,
    serviceName: metadata.serviceName,
    addressType: addressTypeOf(slice.text('addressType')),
    ports: compact(ports),
    endpoints: compact(slice.objects('endpoints').flatMap(endpointFromJson)),
    triggeredAt: metadata.triggeredAt,
    annotations: metadata.annotations,
  };
}

export function nodeFromJson(object: unknown): NodeRecord {
  const metadata = metadataFromJson(object);
  const spec = new Fields(object).object('spec');
  const addresses = new Fields(object)
    .object('status')
    .objects('addresses')
    .map((entry) => ({ type: entry.text('type'), address: entry.text('address') }));
  return {
    name: metadata.name,
    uid: metadata.uid,
    zone: metadata.zone,
    addresses: nodeAddressesOf(addresses),
    podCIDRs: podCIDRsOf(spec.text('podCIDR'), spec.texts('podCIDRs')),
    leaving:
      metadata.deleting || spec.objects('taints').some((taint) => taint.text('key') === AUTOSCALER_TAINT),
  };
}

export function serviceCidrFromJson(object: unknown): ServiceCidrRecord {
  return { name: metadataFromJson(object).name, cidrs: new Fields(object).object('spec').texts('cidrs') };
}
