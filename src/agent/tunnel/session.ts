// What runs while some Service asks for the tunnel: the watch on all Nodes, the sockets and the hellos.

import { isDeepStrictEqual } from 'node:util';
import { firstAddressesOf } from '../../compile/node-config.js';
import { compilePeers, type CompiledPeers, type TunnelNode } from '../../compile/peers.js';
import { readConfig, updateConfig } from '../../dataplane/config-map.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { PeerMaps } from '../../dataplane/peer-maps.js';
import type { ApiClient } from '../../kube/client.js';
import { metadataFromJson } from '../../kube/json.js';
import type { Metadata } from '../../kube/metadata.js';
import type { NodeRecord } from '../../kube/records.js';
import { nodes, type Resource } from '../../kube/resources.js';
import { Watch } from '../../kube/watch.js';
import { FAMILIES, formatHostPort, type Family } from '../../support/address.js';
import { codeOf, messageOf } from '../../support/errors.js';
import { tunnelNodeBytes } from '../costs.js';
import { Peers } from './peers.js';
import { HelloSockets } from './sockets.js';

const RETRY_MS = 2000;
/** Each change of a Node compiles all the peers again, so a large cluster gathers its changes for longer. */
const GATHER_MS_PER_NODE = 0.2;

function tunnelNodes(): Resource<TunnelNode> {
  const all = nodes();
  const trim = ({ name, uid, addresses }: NodeRecord, { createdAt }: Metadata): TunnelNode => {
    const { IPv4, IPv6 } = firstAddressesOf(addresses);
    return { name, uid, createdAt, IPv4, IPv6 };
  };
  return {
    ...all,
    fromProtobuf: (wire, metadata) => trim(all.fromProtobuf(wire, metadata), metadata),
    fromJson: (object) => trim(all.fromJson(object), metadataFromJson(object)),
  };
}

export interface SessionOptions {
  readonly client: ApiClient;
  readonly dataplane: Pick<Dataplane, 'map'>;
  readonly port: number;
  readonly self: () => NodeRecord;
  readonly hasBackends: (name: string, family: Family) => boolean;
}

export class Session {
  /** Both are undefined until the Nodes are listed. Until then the maps stay as an earlier agent left them. */
  peers: Peers | undefined;
  compiled: Pick<CompiledPeers, 'whyUnreachable'> | undefined;
  /** Why this node cannot use the tunnel in a family. */
  readonly failures = new Map<Family, string>();
  readonly startedAt = performance.now();

  readonly #watch: Watch<TunnelNode>;
  readonly #sockets = new Map<Family, HelloSockets>();
  #nodeCount = 0;
  #isCompiled = false;
  #timer: NodeJS.Timeout | undefined;
  #updating = Promise.resolve();
  #isStopped = false;

  constructor(private readonly options: SessionOptions) {
    this.#watch = new Watch(options.client, tunnelNodes(), {
      upsert: (node, previous) => {
        if (!previous) this.#nodeCount++;
        if (!isDeepStrictEqual(node, previous)) this.nodesChanged();
      },
      remove: () => {
        this.#nodeCount--;
        this.nodesChanged();
      },
      synced: () => this.#updateIn(0),
    });
  }

  get bytes(): number {
    return tunnelNodeBytes(this.#nodeCount, this.peers?.size ?? 0);
  }

  nodesChanged(): void {
    this.#isCompiled = false;
    if (this.#watch.synced) this.#updateIn(this.#nodeCount * GATHER_MS_PER_NODE);
  }

  /** Resolves once the port is free. */
  stop(): Promise<void> {
    this.#isStopped = true;
    this.#watch.stop();
    clearTimeout(this.#timer);
    return this.#updating.then(() => {
      this.peers?.stop();
      for (const family of FAMILIES) this.#close(family);
    });
  }

  #updateIn(delayMs: number): void {
    if (this.#isStopped) return;
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      this.#updating = this.#updating.then(() => this.#update()).catch((error) => this.#writeFailed(error));
    }, delayMs).unref();
  }

  #writeFailed(error: unknown): void {
    for (const family of FAMILIES)
      this.failures.set(family, `its maps cannot be written: ${messageOf(error)}`);
    this.nodesChanged();
  }

  async #update(): Promise<void> {
    if (this.#isStopped) return;
    const { dataplane, port, hasBackends } = this.options;
    const { name, uid, addresses } = this.options.self();
    const self = { name, uid, ...firstAddressesOf(addresses) };
    const peers = (this.peers ??= new Peers({
      maps: new PeerMaps(dataplane),
      socketsOf: (family) => this.#sockets.get(family),
      hasBackends,
      onWriteFailure: (error) => this.#writeFailed(error),
    }));
    this.failures.clear();
    if (!this.#isCompiled) {
      this.#isCompiled = true;
      const compiled = compilePeers(self, this.#watch.records());
      this.compiled = { whyUnreachable: compiled.whyUnreachable };
      peers.replace(compiled.peers);
    }
    await this.#listen(self, peers);
    if (this.#sockets.size === 0 || readConfig(dataplane.map('config')).tunnelPort === port) return;
    for (const family of FAMILIES) peers.revoke(family);
    // The programs take every datagram for this port, so they learn it only once it is known to be free.
    updateConfig(dataplane.map('config'), { tunnelPort: port });
  }

  async #listen(self: Omit<TunnelNode, 'createdAt'>, peers: Peers): Promise<void> {
    const { port } = this.options;
    for (const family of FAMILIES) {
      const address = self[family];
      const open = this.#sockets.get(family);
      if (open && open.address === address) continue;
      if (open || !address) peers.revoke(family);
      this.#close(family);
      if (!address) {
        this.failures.set(family, `Node ${self.name} has no ${family} address`);
        continue;
      }
      try {
        const receive = peers.receive.bind(peers);
        this.#sockets.set(family, await HelloSockets.open(address, port, receive));
      } catch (error) {
        this.#updateIn(RETRY_MS);
        const isTaken = codeOf(error) === 'EADDRINUSE';
        // The programs have one port for both families, and must leave another program's alone.
        for (const each of isTaken ? FAMILIES : [family]) {
          this.#close(each);
          peers.revoke(each);
          this.failures.set(each, whyNotListening(error, address, port));
        }
        if (isTaken) return;
      }
    }
  }

  #close(family: Family): void {
    this.#sockets.get(family)?.close();
    this.#sockets.delete(family);
  }
}

function whyNotListening(error: unknown, address: string, port: number): string {
  const where = formatHostPort(address, port);
  switch (codeOf(error)) {
    case 'EADDRINUSE':
      return `another program has UDP port ${where}; stop it, or set another --tunnel-port on every node`;
    case 'EADDRNOTAVAIL':
      return `the Node's address ${address} is on none of this machine's devices; set the kubelet's --node-ip to one that is`;
    case 'EACCES':
      return `veer may not listen on ${where}; set a --tunnel-port above 1023 on every node`;
    default:
      return `veer cannot listen on ${where}: ${messageOf(error)}`;
  }
}
