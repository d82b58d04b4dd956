// Compiles the cluster's Nodes into the tunnel's peers.

import { hash } from 'node:crypto';
import { TunnelLimit } from '../layout/layout.generated.js';
import { compareText } from '../model/claims.js';
import { FAMILIES, type Family } from '../support/address.js';
import { nodeIdOf } from './ids.js';

const TOKEN_BYTES = 8;

/** What the tunnel keeps of a Node: its identity, and its first address of each family. */
export interface TunnelNode extends Readonly<Record<Family, string | undefined>> {
  readonly name: string;
  readonly uid: string;
  readonly createdAt: number;
}

export interface PeerEntry {
  readonly name: string;
  readonly address: string;
  /** In hexadecimal. */
  readonly token: string;
  /** The id by which members name the Node. Undefined if that is ambiguous. */
  readonly id: number | undefined;
}

export interface CompiledPeers {
  readonly peers: readonly PeerEntry[];
  /** Why no flow can go to a Node in one family, or undefined if nothing in the Nodes prevents it. */
  readonly whyUnreachable: (name: string, family: Family) => string | undefined;
}

/** A pod cannot read Nodes, so it cannot work the token out. */
function tokenOf(uid: string, otherUid: string): string {
  return hash('sha256', [uid, otherUid].sort().join(' ')).slice(0, 2 * TOKEN_BYTES);
}

export function compilePeers(
  self: Omit<TunnelNode, 'createdAt'>,
  nodes: Iterable<TunnelNode>,
  limit: number = TunnelLimit.PEERS,
): CompiledPeers {
  // A replaced machine may get the address of a Node that is not deleted yet, so the newest Node wins.
  const others = [...nodes]
    .filter(({ name }) => name !== self.name)
    .sort((a, b) => b.createdAt - a.createdAt || compareText(a.name, b.name))
    .map((node) => ({ node, id: nodeIdOf(node.name) }));
  const namesById = new Map<number, string[]>();
  for (const { node, id } of others) namesById.set(id, [...(namesById.get(id) ?? []), node.name]);

  const peers: PeerEntry[] = [];
  const owners = new Map(FAMILIES.map((family) => [self[family], self.name]));
  const reasons = { IPv4: new Map<string, string>(), IPv6: new Map<string, string>() };
  for (const { node, id } of others) {
    const { name } = node;
    const token = tokenOf(self.uid, node.uid);
    const twin = namesById.get(id)!.find((other) => other !== name);
    for (const family of FAMILIES) {
      const address = node[family];
      const because = (reason: string) => reasons[family].set(name, reason);
      if (address === undefined) because(`it has no ${family} address`);
      else if (owners.has(address)) because(`Node ${owners.get(address)} has its address, ${address}, too`);
      else if (peers.length === limit) because(`the tunnel takes at most ${limit} addresses of Nodes`);
      else {
        owners.set(address, name);
        peers.push({ name, address, token, id: twin === undefined ? id : undefined });
        if (twin !== undefined) because(`its name has the same hash as Node ${twin}'s; rename one of them`);
      }
    }
  }
  const names = new Set(others.map(({ node }) => node.name));
  return {
    peers,
    whyUnreachable: (name, family) => (names.has(name) ? reasons[family].get(name) : 'there is no such Node'),
  };
}
