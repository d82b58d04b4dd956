// Decodes the entries of pinned maps.
import ipaddr from 'ipaddr.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import type { Codec } from '../../layout/codec.js';
import { PodDetection, service, type PodRange } from '../../layout/layout.generated.js';
import { nameIn } from '../../dataplane/service-counters.js';
import type { BpfMap } from '../../native/addon.js';
import { scanMap } from '../../native/scan.js';
import { familyOf, type Cidr } from '../../support/address.js';

export function* valuesIn<T>(map: BpfMap, codec: Codec<T>): Generator<T> {
  for (const { count, values } of scanMap(map)) {
    for (let index = 0; index < count; index++) yield codec.read(values, index * codec.size);
  }
}

/** namespace/name by Service id. */
export function serviceNamesIn(dataplane: Dataplane): Map<bigint, string> {
  const names = new Map<bigint, string>();
  for (const { count, keys, values } of scanMap(dataplane.map('services'))) {
    for (let index = 0; index < count; index++) {
      const { name } = service.read(values, index * service.size);
      names.set(keys.readBigUInt64LE(index * 8), nameIn(name));
    }
  }
  return names;
}

/** Undefined unless pods are detected by their addresses. */
export function podCidrOf({ detection, network, mask }: PodRange): Cidr | undefined {
  if (detection !== PodDetection.BY_CIDR) return undefined;
  const bits = ipaddr.IPv6.parse(mask).prefixLengthFromSubnetMask() ?? 128;
  return { address: network, prefixLength: familyOf(network) === 'IPv4' ? bits - 96 : bits };
}
