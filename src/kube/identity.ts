import { isDeepStrictEqual } from 'node:util';
import { canonicalAddress } from '../support/address.js';
import type { ApiClient } from './client.js';
import type { EventRecorder } from './events.js';
import type { NodeRecord } from './records.js';
import { nodes } from './resources.js';
import { Watch } from './watch.js';

const MAX_NAMES_SHOWN = 5;
/** Loopback and link-local addresses, which do not identify a machine. */
const NOT_UNIQUE = /^(127\.|169\.254\.|::1$|fe80:)/;

export type Identity =
  | { readonly node: NodeRecord; readonly adopted: boolean }
  | { readonly node: undefined; readonly reason: string };

export interface FollowerOptions {
  readonly client: ApiClient;
  readonly events: Pick<EventRecorder, 'warn'>;
  readonly name: string;
  /** This machine's addresses, in canonical form. */
  readonly machineAddresses: () => Iterable<string>;
  /** A deleted Node is reported as leaving until another is found, because its pods may still be serving. */
  readonly onChange: (identity: Identity) => void;
}

function shorten(names: string[]): string {
  const more = names.length - MAX_NAMES_SHOWN;
  return names.sort().slice(0, MAX_NAMES_SHOWN).join(', ') + (more > 0 ? ` and ${more} more` : '');
}

function only(watch: Watch<NodeRecord> | undefined): NodeRecord | undefined {
  const [node] = watch?.records() ?? [];
  return node;
}

/**
 * Follows this machine's Node: the one with the wanted name, or else the only one that lists one of this
 * machine's addresses. All Nodes are watched only during a search, because that is costly in a large cluster.
 */
export class NodeFollower {
  identity: Identity | undefined;
  private readonly named: Watch<NodeRecord>;
  private search: Watch<NodeRecord> | undefined;
  private adopted: Watch<NodeRecord> | undefined;
  private lastComplaint = '';
  private stopped = false;

  constructor(private readonly options: FollowerOptions) {
    this.named = this.watch(options.name);
  }

  addressesChanged(): void {
    this.decide();
  }

  stalenessSeconds(): number {
    return Math.max(
      ...[this.named, this.search, this.adopted].map((watch) => watch?.stalenessSeconds() ?? 0),
    );
  }

  stop(): void {
    this.stopped = true;
    this.named.stop();
    this.endSearch();
    this.endAdoption();
  }

  private watch(name?: string): Watch<NodeRecord> {
    const decide = () => this.decide();
    const upsert = (node: NodeRecord, previous: NodeRecord | undefined) => {
      if (!isDeepStrictEqual(node, previous)) decide();
    };
    return new Watch(this.options.client, nodes(name), { upsert, remove: decide, synced: decide });
  }

  private endSearch(): void {
    this.search?.stop();
    this.search = undefined;
  }

  private endAdoption(): void {
    this.adopted?.stop();
    this.adopted = undefined;
  }

  private decide(): void {
    if (this.stopped) return;
    const named = only(this.named);
    if (named) {
      this.endSearch();
      this.endAdoption();
      return this.publish({ node: named, adopted: false });
    }
    if (!this.named.synced || this.adopted?.synced === false || this.search?.synced === false) return;

    const mine = new Set([...this.options.machineAddresses()].filter((address) => !NOT_UNIQUE.test(address)));
    const isMine = (node: NodeRecord) =>
      node.addresses.some((text) => mine.has(canonicalAddress(text) ?? ''));
    const adopted = only(this.adopted);
    if (adopted && isMine(adopted)) return this.publish({ node: adopted, adopted: true });
    this.endAdoption();
    this.search ??= this.watch();
    if (!this.search.synced) return;

    const all = [...this.search.records()];
    // The wanted Node exists, and the watch by name is about to deliver it.
    if (all.some((node) => node.name === this.options.name)) return;
    const owners = all.filter(isMine);
    if (owners.length === 1) return this.adopt(owners[0]!);
    const finding =
      owners.length === 0
        ? `none lists an address of this machine (${shorten([...mine])})`
        : `several list an address of this machine (${shorten(owners.map((node) => node.name))})`;
    this.complain(`no Node is named "${this.options.name}", and ${finding}`, all);
  }

  private adopt(node: NodeRecord): void {
    const { client, events, name } = this.options;
    const message =
      `no Node is named "${name}", so veer acts for Node "${node.name}", which lists an address of this` +
      ` machine; set --hostname-override=${node.name}`;
    client.log.warn({ wanted: name, adopted: node.name }, message);
    events.warn({ kind: 'Node', name: node.name, uid: node.uid }, 'NodeNameMismatch', message);
    this.endSearch();
    this.adopted = this.watch(node.name);
    this.publish({ node, adopted: true });
  }

  private complain(problem: string, all: readonly NodeRecord[]): void {
    const reason = `${problem}; set --hostname-override to this machine's Node name`;
    if (reason !== this.lastComplaint) this.options.client.log.warn(reason);
    const last = this.identity;
    if (!last?.node) this.publish({ node: undefined, reason });
    else {
      const { name, uid } = last.node;
      const current = all.find((node) => node.name === name && node.uid === uid);
      this.publish({ ...last, node: current ?? { ...last.node, leaving: true } });
    }
    this.lastComplaint = reason;
  }

  private publish(identity: Identity): void {
    this.lastComplaint = '';
    if (isDeepStrictEqual(identity, this.identity)) return;
    this.identity = identity;
    this.options.onChange(identity);
  }
}
