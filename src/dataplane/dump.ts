// Reads the maps back and groups their entries by Service. The agent that wrote them may have died at any point
// of a change.

import { addressBytesOf, isMarker, isExternal } from '../compile/frontend-claims.js';
import { isPortList } from '../compile/port-lists.js';
import { detached, ID_BYTES, idAt, idBytesOf, type Entries, type Row, type Table } from '../compile/rows.js';
import * as layout from '../layout/layout.generated.js';
import type { RowMap } from './row-map.js';
import { EMPTY_LIST, RowStore } from './row-store.js';
import { nameIn } from './service-counters.js';

/** The owner of the ServiceCIDRs' ranges. No Service has this name. */
export const SERVICE_CIDRS = 'ServiceCIDRs';

/** The rows of one owner. */
class OwnedRows {
  #list = EMPTY_LIST;

  constructor(private readonly store: RowStore) {}

  add(table: Table, row: Row): void {
    this.#list = this.store.append(this.#list, table, row);
  }

  /** Unpacks the rows again at each call. */
  entries(): Entries {
    return this.store.read(this.#list);
  }
}

export interface Dump {
  /** By the Service's full name. */
  readonly owned: ReadonlyMap<string, Pick<OwnedRows, 'entries'>>;
  /** The entries that no Service's frontend leads to, such as half a backend set. */
  readonly orphans: Entries;
  /** The lists of port ranges, which belong to no one Service. */
  readonly portLists: readonly Row[];
}

const NO_ID = idBytesOf(0n);
const COUNTERS_AT = ID_BYTES + layout.service.offsets.connections;
const { frontend, rangeKey } = layout;
const REFERENCES = [frontend.offsets.cluster, frontend.offsets.local, frontend.offsets.rangesId];

/** Zeroes the programs' counters at the end of a row, so that the row equals what its Service compiles to. */
const withoutCounts = (row: Row, from: number): Row => row.slice(0, from).padEnd(row.length, '\0');

export async function dumpTables(tables: Readonly<Record<Table, RowMap>>): Promise<Dump> {
  const store = new RowStore();
  const newOwner = () => new OwnedRows(store);
  const orphans = newOwner();
  const owned = new Map([[SERVICE_CIDRS, newOwner()]]);
  // Service, set and ranges ids never collide.
  const byId = new Map([[idBytesOf(BigInt(layout.RangesId.SERVICE_CIDRS)), owned.get(SERVICE_CIDRS)!]]);
  const ownerAt = (row: Row, offset: number) => byId.get(idAt(row, offset)) ?? orphans;

  await tables.services.forEach((row) => {
    const name = nameIn(Buffer.from(row.slice(ID_BYTES, ID_BYTES + layout.service.offsets.port), 'latin1'));
    const owner = owned.get(name) ?? newOwner();
    owned.set(name, owner);
    byId.set(idAt(row, 0), owner);
    owner.add('services', withoutCounts(row, COUNTERS_AT));
  });

  const markers = new Set<string>();
  await tables.frontends.forEach((row) => isMarker(row) && markers.add(detached(addressBytesOf(row))));
  const byClusterIP = new Map<string, OwnedRows>();
  const portLists: Row[] = [];
  await tables.frontends.forEach((row) => {
    if (isMarker(row)) return;
    if (isPortList(row)) return void portLists.push(row);
    const overruled = isExternal(row) && markers.has(addressBytesOf(row));
    const owner = overruled ? orphans : ownerAt(row, frontend.offsets.serviceId);
    owner.add('frontends', row);
    if (owner === orphans) return;
    if (!isExternal(row)) byClusterIP.set(detached(addressBytesOf(row)), owner);
    for (const offset of REFERENCES) if (idAt(row, offset) !== NO_ID) byId.set(idAt(row, offset), owner);
  });
  await tables.frontends.forEach((row) => {
    if (isMarker(row)) (byClusterIP.get(addressBytesOf(row)) ?? orphans).add('frontends', row);
  });

  await tables.backends.forEach((row) => ownerAt(row, layout.backendKey.offsets.setId).add('backends', row));
  await tables.members.forEach((row) =>
    ownerAt(row, layout.memberKey.offsets.serviceId).add(
      'members',
      withoutCounts(row, layout.member.offsets.evidenceId),
    ),
  );
  await tables.ranges.forEach((row) => ownerAt(row, rangeKey.offsets.rangesId).add('ranges', row));
  return { owned, orphans: orphans.entries(), portLists };
}
