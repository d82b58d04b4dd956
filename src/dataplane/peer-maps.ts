// Reads and writes the tunnel's two maps: `peers` by address, and `peer_addresses` by node id and family.

import type { PeerEntry } from '../compile/peers.js';
import { peer, peerAddress, peerKey, peerName, type Peer } from '../layout/layout.generated.js';
import type { BpfMap } from '../native/addon.js';
import { scanMap } from '../native/scan.js';
import { familyOf, type Family } from '../support/address.js';
import type { Dataplane } from './dataplane.js';

const NAME_BITS = (peerName.size - 4) * 8;

const nameOf = (node: number, family: Family) => ({
  prefixLength: NAME_BITS,
  node,
  isV6: Number(family === 'IPv6'),
});

function valuesOf(map: BpfMap, size: number): Buffer[] {
  const all = [];
  for (const { count, values } of scanMap(map)) {
    const copy = Buffer.from(values);
    for (let index = 0; index < count; index++) all.push(copy.subarray(index * size, (index + 1) * size));
  }
  return all;
}

export class PeerMaps {
  constructor(private readonly dataplane: Pick<Dataplane, 'map'>) {}

  all(): Peer[] {
    return valuesOf(this.dataplane.map('peers'), peer.size).map((value) => peer.read(value, 0));
  }

  addressOf(node: number, family: Family): string | undefined {
    const key = peerName.encode(nameOf(node, family));
    const value = this.dataplane.map('peer_addresses').lookup(key);
    return value && peerAddress.read(value, 0).address;
  }

  put(value: Peer): void {
    this.dataplane.map('peers').update(peerKey.encode(value.key), peer.encode(value));
  }

  remove(address: string): void {
    this.dataplane.map('peers').delete(peerKey.encode({ address }));
  }

  /** Makes `peer_addresses` name exactly these peers, and leaves alone the entries that are right. */
  name(peers: readonly PeerEntry[]): void {
    const map = this.dataplane.map('peer_addresses');
    const keyOf = (value: Buffer) => value.subarray(0, peerName.size);
    const wanted = new Map<string, Buffer>();
    for (const { id, address } of peers) {
      if (id === undefined) continue;
      const value = peerAddress.encode({ key: nameOf(id, familyOf(address)), address });
      wanted.set(keyOf(value).toString('latin1'), value);
    }
    for (const stored of valuesOf(map, peerAddress.size)) {
      const key = keyOf(stored).toString('latin1');
      const value = wanted.get(key);
      if (!value) map.delete(keyOf(stored));
      else if (value.equals(stored)) wanted.delete(key);
    }
    for (const value of wanted.values()) map.update(keyOf(value), value);
  }
}
