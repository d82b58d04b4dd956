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
  /** Frontends that count as used, and are rightly absent because another Service has them. */
  readonly lostClaims: number;
  /** Where to go on, unless this page is the last. */
  readonly next: number | undefined;
}
