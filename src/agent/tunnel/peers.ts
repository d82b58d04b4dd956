// Greets the other nodes, answers their hellos, and keeps the `peers` map in step with what it learns.

import { isDeepStrictEqual } from 'node:util';
import type { PeerEntry } from '../../compile/peers.js';
import type { PeerStatus } from '../../control/status.js';
import type { PeerMaps } from '../../dataplane/peer-maps.js';
import { TunnelKind } from '../../layout/layout.generated.js';
import { addon } from '../../native/addon.js';
import { familyOf, type Family } from '../../support/address.js';
import { Greeting } from './greeting.js';
import type { Hello, HelloSockets } from './sockets.js';

const MIN_PERIOD_MS = 1000;
/**
 * The period grows by this with each peer. Every node may greet the one that has a backend, so this bounds what
 * a node receives as well as what it sends.
 */
const PERIOD_PER_PEER_MS = 4;
/** The limit on all rounds, retries included: after a burst, one in each interval. */
const BURST = 100;
const INTERVAL_MS = 2;

const monotonicMs = () => Number(addon().monotonicNs() / 1000n) / 1000;

interface Peer {
  entry: PeerEntry;
  readonly greeting: Greeting;
  /** What the map has. */
  stored: { readonly usableUntil: number; readonly mtu: number; readonly port: number } | undefined;
  timer?: NodeJS.Timeout;
  /** The peer's round is due, and waits for its turn under the limit. */
  isQueued?: boolean;
  sendFailure?: string;
}

export interface PeersOptions {
  readonly maps: PeerMaps;
  readonly port: number;
  readonly socketsOf: (family: Family) => HelloSockets | undefined;
  readonly hasBackends: (name: string, family: Family) => boolean;
  readonly onWriteFailure: (error: unknown) => void;
}

export class Peers {
  readonly #byAddress = new Map<string, Peer>();
  readonly #byName = { IPv4: new Map<string, Peer>(), IPv6: new Map<string, Peer>() };
  #nextTurnAt = -Infinity;

  /** Adopts the map's peers, with their leases. Their Nodes are unknown until the first `replace`. */
  constructor(private readonly options: PeersOptions) {
    for (const { key, token, usableUntil, mtu, port } of options.maps.all()) {
      this.#byAddress.set(key.address, {
        entry: { name: '', address: key.address, token: token.toString('hex'), id: undefined },
        // A lease is earned at one port.
        greeting: new Greeting(port === options.port ? usableUntil : 0, mtu, this.#someTimeSoon()),
        stored: { usableUntil, mtu, port },
      });
    }
  }

  get size(): number {
    return this.#byAddress.size;
  }

  replace(entries: readonly PeerEntry[]): void {
    const { maps } = this.options;
    const addresses = new Set(entries.map(({ address }) => address));
    for (const [address, peer] of this.#byAddress) {
      if (addresses.has(address)) continue;
      maps.remove(address);
      clearTimeout(peer.timer);
      this.#byAddress.delete(address);
    }
    for (const names of Object.values(this.#byName)) names.clear();
    for (const entry of entries) {
      let peer = this.#byAddress.get(entry.address);
      if (peer?.entry.token !== entry.token) {
        clearTimeout(peer?.timer);
        peer = { entry, greeting: new Greeting(0, 0, this.#someTimeSoon()), stored: undefined };
        this.#byAddress.set(entry.address, peer);
      }
      peer.entry = entry;
      this.#byName[familyOf(entry.address)].set(entry.name, peer);
      this.backendsChanged(entry.name, familyOf(entry.address));
    }
    maps.name(entries);
  }

  backendsChanged(name: string, family: Family): void {
    const peer = this.#byName[family].get(name);
    if (!peer) return;
    const hasBackends = this.options.hasBackends(name, family);
    if (peer.timer && peer.stored && hasBackends === peer.greeting.hasBackends) return;
    peer.greeting.setHasBackends(hasBackends, monotonicMs());
    this.#follow(peer);
  }

  /** Ends the leases of one family, because they were earned at another address, or cannot be checked. */
  revoke(family: Family): void {
    for (const peer of this.#byName[family].values()) {
      peer.greeting.revoke();
      this.#follow(peer);
    }
  }

  receive(from: string, hello: Hello): void {
    const peer = this.#byAddress.get(from);
    if (peer?.entry.token !== hello.token) return;
    if (hello.kind === TunnelKind.HELLO) {
      this.options.socketsOf(familyOf(from))?.send(from, { ...hello, kind: TunnelKind.ANSWER, mtu: 0 });
      peer.greeting.greeted(monotonicMs(), hello.mtu);
    } else peer.greeting.answered(monotonicMs(), hello.id, hello.length, hello.kind === TunnelKind.ECHO);
    this.#follow(peer);
  }

  /** `lacking` keeps only the peers that have backends and are not usable. */
  list(which: 'all' | 'lacking'): PeerStatus[] {
    const now = monotonicMs();
    const isListed = ({ greeting }: Peer) =>
      which === 'all' || (greeting.hasBackends && greeting.state(now) !== 'usable');
    return [...this.#byAddress.values()].filter(isListed).map(({ entry, greeting, sendFailure }) => ({
      node: entry.name,
      address: entry.address,
      state: greeting.state(now),
      hasBackends: greeting.hasBackends,
      mtu: greeting.mtu.value,
      sendFailure,
    }));
  }

  /** Leaves the maps as they are, since open flows use them. */
  stop(): void {
    for (const { timer } of this.#byAddress.values()) clearTimeout(timer);
  }

  get #periodMs(): number {
    return Math.max(MIN_PERIOD_MS, this.size * PERIOD_PER_PEER_MS);
  }

  #someTimeSoon(): number {
    return monotonicMs() + Math.random() * this.#periodMs;
  }

  /** Stores what has changed, and sets the time of the next round. */
  #follow(peer: Peer): void {
    this.#store(peer);
    if (peer.isQueued) return;
    const now = monotonicMs();
    clearTimeout(peer.timer);
    const waitMs = Math.max(peer.greeting.dueAt(now, this.#periodMs) - now, 0);
    peer.timer = setTimeout(() => this.#queue(peer), waitMs).unref();
  }

  #store(peer: Peer): void {
    const { entry, greeting, stored } = peer;
    // After --tunnel-port has changed, open flows keep to the old port until the peer answers on the new one.
    const port = greeting.usableUntil > 0 ? this.options.port : (stored?.port ?? 0);
    const found = { usableUntil: greeting.usableUntil, mtu: greeting.mtu.value, port };
    if (isDeepStrictEqual(stored, found)) return;
    try {
      const token = Buffer.from(entry.token, 'hex');
      this.options.maps.put({ key: { address: entry.address }, token, ...found });
      peer.stored = found;
    } catch (error) {
      this.options.onWriteFailure(error);
    }
  }

  #queue(peer: Peer): void {
    const now = monotonicMs();
    this.#nextTurnAt = Math.max(this.#nextTurnAt, now - BURST * INTERVAL_MS) + INTERVAL_MS;
    if (this.#nextTurnAt <= now) return this.#greet(peer);
    peer.isQueued = true;
    peer.timer = setTimeout(() => this.#greet(peer), this.#nextTurnAt - now).unref();
  }

  #greet(peer: Peer): void {
    const { greeting } = peer;
    const { address, token } = peer.entry;
    const sockets = this.options.socketsOf(familyOf(address));
    const { id, lengths } = greeting.nextRound(monotonicMs(), () => sockets?.routeMtu(address) ?? 0);
    const mtu = greeting.hasBackends ? greeting.mtu.value : 0;
    for (const length of lengths) {
      const hello = { kind: TunnelKind.HELLO, id, token, length, mtu };
      sockets?.send(address, hello, (failure) => (peer.sendFailure = failure));
    }
    peer.isQueued = false;
    this.#follow(peer);
  }
}
