// Decides which Service gets a frontend when several claim it.

import { frontend, frontendKey, FrontendKind } from '../layout/layout.generated.js';
import { compareClaims } from '../model/claims.js';
import type { Claim } from '../model/plan.js';
import { ADDRESS_BYTES } from '../support/address.js';
import { isPing } from './ping.js';
import { isPortRange, PortLists, type Conflict } from './port-lists.js';
import { detached, type Entries, type Row } from './rows.js';

/** One version of one Service. `entries` may compile the entries again, so that they need not be kept in memory. */
export interface Owner {
  readonly service: Claim['service'];
  entries(): Entries;
}

/** A Service and its compiled map entries. */
export interface OwnedEntries {
  readonly owner: Owner;
  readonly entries: Entries;
}

interface Change {
  readonly before: Row[];
  readonly after: Row[];
}

interface RowClaim extends Claim {
  readonly owner: Owner;
  readonly row: Row;
}

const MARKER_SUFFIX = '\0'.repeat(frontendKey.size - ADDRESS_BYTES);

const keyOf = (row: Row) => row.slice(0, frontendKey.size);
const kindOf = (row: Row) => row.charCodeAt(frontend.offsets.kind);
const frontendsByKey = ({ frontends }: Entries) => new Map(frontends.map((row) => [keyOf(row), row]));

export function addressBytesOf(row: Row): string {
  return row.slice(0, ADDRESS_BYTES);
}

/** Whether the row is a cluster IP marker: an entry with no port or protocol, which says that the address is in use. */
export function isMarker(row: Row): boolean {
  return row.startsWith(MARKER_SUFFIX, ADDRESS_BYTES);
}

/** Whether the frontend is an external or load-balancer IP, which a tenant may choose. */
export function isExternal(row: Row): boolean {
  return kindOf(row) === FrontendKind.EXTERNAL_IP || kindOf(row) === FrontendKind.LOAD_BALANCER;
}

function claimOf(owner: Owner, row: Row): RowClaim {
  const kind = kindOf(row) === FrontendKind.CLUSTER_IP ? 'clusterIP' : 'externalIP';
  return { kind, service: owner.service, owner, row };
}

export class FrontendClaims {
  /** Goes up whenever `conflicts` may have changed. */
  conflictVersion = 0;
  readonly portLists = new PortLists();

  /**
   * The claims on each frontend, winner first. To save memory, only the owner is stored in the usual case of a
   * single claim that no cluster IP can overrule.
   */
  readonly #claims = new Map<string, Owner | RowClaim[]>();
  readonly #externalKeysByAddress = new Map<string, Set<string>>();
  readonly #inConflict = new Set<string>();

  /**
   * Replaces one owner's claims with another's. Returns the winning rows of every frontend that this can affect,
   * and the lists of the port ranges among them.
   */
  replace(from: OwnedEntries, to: OwnedEntries): Change & { lists: Change } {
    const touched = this.#open(from, to);
    const before = this.#winners(touched).map(({ row }) => row);
    for (const [key, claims] of touched) {
      const others = claims.filter((claim) => claim.owner !== from.owner);
      touched.set(key, others);
    }
    for (const row of to.entries.frontends) touched.get(keyOf(row))!.push(claimOf(to.owner, row));
    for (const [key, claims] of touched) this.#store(key, claims.sort(compareClaims));
    for (const [key, claims] of touched) this.#noteConflict(key, claims);
    const winners = this.#winners(touched);
    const ranges = winners.filter(({ row }) => isPortRange(row));
    const lists = this.portLists.replace(before.filter(isPortRange), ranges);
    if (lists.before.length + lists.after.length > 0) this.conflictVersion++;
    return { before, after: winners.map(({ row }) => row), lists };
  }

  /** Whether this owner's row wins its frontend, and so belongs in the map. */
  isInForce(owner: Owner, row: Row): boolean {
    const known = this.#claims.get(keyOf(row));
    return (Array.isArray(known) ? known[0]?.owner : known) === owner && !this.#clusterIPOwner(row);
  }

  *conflicts(): Generator<Conflict> {
    for (const key of this.#inConflict) {
      const claims = this.#claims.get(key) as RowClaim[];
      const first = claims[0]!;
      const winner = this.#clusterIPOwner(first.row) ?? first.service;
      for (const { service, row } of claims) if (service !== winner) yield { row, loser: service, winner };
    }
    yield* this.portLists.conflicts();
  }

  /** Collects the claims on each frontend of either owner, and on each external frontend at their cluster IPs. */
  #open(from: OwnedEntries, to: OwnedEntries): Map<string, RowClaim[]> {
    const touched = new Map<string, RowClaim[]>();
    // An owner may have to compile its entries, so fetch them once, however many of its frontends are affected.
    const rowsByOwner = new Map([[from.owner, frontendsByKey(from.entries)]]);
    const open = (key: string): void => {
      if (touched.has(key)) return;
      const known = this.#claims.get(key) ?? [];
      if (Array.isArray(known)) return void touched.set(key, known);
      let rows = rowsByOwner.get(known);
      if (!rows) rowsByOwner.set(known, (rows = frontendsByKey(known.entries())));
      touched.set(key, [claimOf(known, rows.get(key)!)]);
    };
    for (const row of [...to.entries.frontends, ...from.entries.frontends]) {
      open(keyOf(row));
      if (isMarker(row)) this.#externalKeysByAddress.get(addressBytesOf(row))?.forEach(open);
    }
    return touched;
  }

  #winners(touched: ReadonlyMap<string, readonly RowClaim[]>): RowClaim[] {
    const winners = [];
    for (const [first] of touched.values())
      if (first && !this.#clusterIPOwner(first.row)) winners.push(first);
    return winners;
  }

  /** If an external frontend's address is a cluster IP, returns that IP's Service, which wins on every port. */
  #clusterIPOwner(row: Row): Claim['service'] | undefined {
    if (!isExternal(row)) return undefined;
    const marker = this.#claims.get(addressBytesOf(row) + MARKER_SUFFIX);
    return (Array.isArray(marker) ? marker[0] : marker)?.service;
  }

  #store(key: string, claims: RowClaim[]): void {
    const hasExternal = claims.some((claim) => isExternal(claim.row));
    if (claims.length === 0) this.#claims.delete(key);
    else this.#claims.set(detached(key), claims.length === 1 && !hasExternal ? claims[0]!.owner : claims);

    const address = addressBytesOf(key);
    const externalKeys = this.#externalKeysByAddress.get(address);
    if (hasExternal) this.#externalKeysByAddress.set(address, (externalKeys ?? new Set<string>()).add(key));
    else if (externalKeys?.delete(key) && externalKeys.size === 0)
      this.#externalKeysByAddress.delete(address);
  }

  #noteConflict(key: string, claims: readonly RowClaim[]): void {
    const [first, second] = claims;
    const wasInConflict = this.#inConflict.delete(key);
    // Services that share an address may all ask that it answer pings.
    const isInConflict =
      first && !isMarker(key) && !isPing(key) && (second ?? this.#clusterIPOwner(first.row));
    if (isInConflict) this.#inConflict.add(key);
    if (isInConflict || wasInConflict) this.conflictVersion++;
  }
}
