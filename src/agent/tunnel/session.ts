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
import type { Failure } from './findings.js';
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
  failures: ReadonlyMap<Family, Failure> = new Map();
  readonly startedAt = performance.now();

  readonly #watch: Watch<TunnelNode>;
  readonly #sockets = new Map<Family, HelloSockets>();
  #nodeCount = 0;
  #isCompiled = false;
  #timer: NodeJS.Timeout | undefined;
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

  stop(): void {
    this.#isStopped = true;
    this.#watch.stop();
    clearTimeout(this.#timer);
    this.peers?.stop();
    for (const family of FAMILIES) this.#close(family);
  }

  #updateIn(delayMs: number): void {
    if (this.#isStopped) return;
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      try {
        this.#update();
      } catch (error) {
        this.#writeFailed(error);
      }
    }, delayMs).unref();
  }

  #writeFailed(error: unknown): void {
    const failure = {
      problem: `the tunnel's maps cannot be written (${messageOf(error)})`,
      fix: "raise the agent's memory limit",
    };
    this.failures = new Map(FAMILIES.map((family) => [family, failure]));
    this.#isCompiled = false;
    this.#updateIn(RETRY_MS);
  }

  #update(): void {
    const { dataplane, port, hasBackends } = this.options;
    const { name, uid, addresses } = this.options.self();
    const self = { name, uid, ...firstAddressesOf(addresses) };
    const peers = (this.peers ??= new Peers({
      maps: new PeerMaps(dataplane),
      port,
      socketsOf: (family) => this.#sockets.get(family),
      hasBackends,
      onWriteFailure: (error) => this.#writeFailed(error),
    }));
    if (!this.#isCompiled) {
      this.#isCompiled = true;
      const compiled = compilePeers(self, this.#watch.records());
      this.compiled = { whyUnreachable: compiled.whyUnreachable };
      peers.replace(compiled.peers);
    }
    const failures = this.#listen(self, peers);
    // A failed write has asked for another compilation, and its failure stands until then.
    if (this.#isCompiled) this.failures = failures;
    const { tunnelPort } = readConfig(dataplane.map('config'));
    if (this.#sockets.size === 0 || tunnelPort === port) return;
    // The programs learn the port only once it is the agent's, so that another program's is left alone.
    updateConfig(dataplane.map('config'), { tunnelPort: port, previousTunnelPort: tunnelPort });
  }

  #listen(self: Omit<TunnelNode, 'createdAt'>, peers: Peers): Map<Family, Failure> {
    const { port } = this.options;
    const failures = new Map<Family, Failure>();
    for (const family of FAMILIES) {
      const address = self[family];
      const open = this.#sockets.get(family);
      if (open && open.address === address) continue;
      if (open || !address) peers.revoke(family);
      this.#close(family);
      if (!address) {
        failures.set(family, {
          problem: `Node ${self.name} has no ${family} address`,
          fix: "add one to the kubelet's --node-ip",
        });
        continue;
      }
      try {
        const receive = peers.receive.bind(peers);
        this.#sockets.set(family, HelloSockets.open(address, port, receive));
      } catch (error) {
        this.#updateIn(RETRY_MS);
        const failure = whyNotListening(error, address, port);
        const isTaken = codeOf(error) === 'EADDRINUSE';
        // The programs have one port for both families, and must leave another program's alone.
        for (const each of isTaken ? FAMILIES : [family]) {
          this.#close(each);
          peers.revoke(each);
          failures.set(each, failure);
        }
        if (isTaken) break;
      }
    }
    return failures;
  }

  #close(family: Family): void {
    this.#sockets.get(family)?.close();
    this.#sockets.delete(family);
  }
}

function whyNotListening(error: unknown, address: string, port: number): Failure {
  const where = formatHostPort(address, port);
  switch (codeOf(error)) {
    case 'EADDRINUSE':
      return {
        problem: `another program listens on UDP ${where}`,
        fix: 'stop it, or set another --tunnel-port on every node',
      };
    case 'EADDRNOTAVAIL':
      return {
        problem: `the Node's address ${address} is on none of this machine's devices`,
        fix: "set the kubelet's --node-ip to one that is",
      };
    default:
      return {
        problem: `the agent cannot listen on UDP ${where} (${codeOf(error) ?? messageOf(error)})`,
        fix: 'set a --tunnel-port above 1023 on every node, and check that the agent may open UDP sockets',
      };
  }
}
