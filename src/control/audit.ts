// The answer to the `audit` command, which compares the maps with what the agent wrote.

import type { Table } from '../compile/rows.js';

export interface Difference {
  readonly service: string;
  readonly table: Table;
  readonly missing: number;
  readonly altered: number;
}

export interface AuditPage {
  readonly differences: readonly Difference[];
  /** Frontends that count as used but are correctly absent from the map, because another Service won the claim. */
  readonly lostClaims: number;
  /** The `from` of the next request. Undefined on the last page. */
  readonly next: number | undefined;
}
