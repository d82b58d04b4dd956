// Ids are hashes of what they name, so the maps are a pure function of the API objects and a restart needs no
// allocator. The hash is cryptographic because tenants choose its input.

import { hash } from 'node:crypto';
import { MemberField } from '../layout/layout.generated.js';
import type { Backend } from '../model/plan.js';
import type { PortIdentity } from '../model/targets.js';
import { formatCidr, type Cidr, type Family } from '../support/address.js';

/** The lower ids are reserved: 0 means none, and 1 is the ranges id of the ServiceCIDRs. */
const FIRST_ID = 2n;

function idOf(text: string): bigint {
  const id = BigInt(`0x${hash('sha256', text).slice(0, 16)}`);
  return id < FIRST_ID ? id + FIRST_ID : id;
}

/** namespace/name, as the services map and the logs spell it. */
export function fullNameOf({ namespace, name }: { namespace: string; name: string }): string {
  return `${namespace}/${name}`;
}

export function serviceIdOf(fullName: string, { name, protocol, family }: PortIdentity): bigint {
  return idOf(`service ${fullName}/${name}/${protocol}/${family}`);
}

export function affinityIdOf(fullName: string, family: Family): bigint {
  return idOf(`affinity ${fullName}/${family}`);
}

/** The id fits above a member's flags, and is never 0. */
export function nodeIdOf(name: string): number {
  return parseInt(hash('sha256', `node ${name}`).slice(0, 8), 16) >>> MemberField.NODE_SHIFT || 1;
}

export function setIdOf(serviceId: bigint, backends: readonly Backend[], maglev: boolean): bigint {
  const content = backends.map(
    ({ address, port, local, weight }) =>
      `${address} ${port}${local ? ' local' : ''}${weight === undefined ? '' : ` x${weight}`}`,
  );
  return idOf(`${maglev ? 'maglev' : 'set'} ${serviceId} ${content.join()}`);
}

/** The Service's name is hashed too, so that every entry has one owner and needs no reference count. */
export function rangesIdOf(fullName: string, all: readonly Cidr[], outside: readonly Cidr[]): bigint {
  const textOf = (ranges: readonly Cidr[]) => ranges.map(formatCidr).sort().join();
  return idOf(`ranges ${fullName} ${textOf(all)}${outside.length > 0 ? ` outside ${textOf(outside)}` : ''}`);
}
