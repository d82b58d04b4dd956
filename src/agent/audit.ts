// Compares the maps with what the agent believes it wrote, for `veer doctor`. The audit writes nothing, yields to
// the event loop regularly, and keeps no copy of a map.

import type { Owner } from '../compile/frontend-claims.js';
import { listKeysOf } from '../compile/port-lists.js';
import { TABLE_NAMES, type Table } from '../compile/rows.js';
import type { AuditPage } from '../control/audit.js';
import type { ServiceTables } from '../dataplane/service-tables.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Reconciler } from './reconciler.js';

/** The time spent on one page of the answer, well within the control socket's timeout. */
const PAGE_MS = 2000;

async function auditService(
  service: string,
  owner: Owner,
  tables: ServiceTables,
): Promise<Omit<AuditPage, 'next'>> {
  const entries = owner.entries();
  const differences = [];
  let lostClaims = 0;
  for (const table of TABLE_NAMES) {
    const counts = { missing: 0, altered: 0, same: 0 };
    for (const row of entries[table]) {
      if (table === 'frontends' && !tables.claims.isInForce(owner, row)) lostClaims++;
      else counts[tables.rowMap(table).compare(row)]++;
      const pause = pauseIfDue();
      if (pause) await pause;
    }
    if (table === 'frontends') {
      const lists = tables.claims.portLists.rows(listKeysOf(entries.frontends));
      for (const row of lists) counts[tables.rowMap(table).compare(row)]++;
    }
    const { missing, altered } = counts;
    if (missing + altered > 0) differences.push({ service, table, missing, altered });
  }
  return { differences, lostClaims };
}

export async function auditPage(
  reconciler: Reconciler,
  tables: ServiceTables,
  from: number,
): Promise<AuditPage> {
  const deadline = performance.now() + PAGE_MS;
  const names = reconciler.names();
  const differences = [];
  let lostClaims = 0;
  let at = from;
  for (; at < names.length && performance.now() < deadline; at++) {
    const name = names[at]!;
    const owner = reconciler.settledOwnerOf(name);
    const found = owner && (await auditService(name, owner, tables));
    // If the Service changed meanwhile, it was compared with an outdated state, so discard the result.
    if (!found || reconciler.settledOwnerOf(name) !== owner) continue;
    differences.push(...found.differences);
    lostClaims += found.lostClaims;
  }
  return { differences, lostClaims, next: at < names.length ? at : undefined };
}

/** Counts a map's entries beyond those the agent wrote. Returns undefined if a write overlapped the count. */
export async function surplusOf(
  reconciler: Reconciler,
  tables: ServiceTables,
  table: Table,
): Promise<number | undefined> {
  const before = reconciler.writeCount;
  const count = await tables.rowMap(table).count();
  return before === undefined || before !== reconciler.writeCount ? undefined : count - tables.used[table];
}
