// Who holds most of the flow table, for `top` and `doctor`.
import type { Dataplane } from '../dataplane/dataplane.js';
import { isClosed, scanFlows } from '../dataplane/flow-rows.js';
import { openFlowTables, readTimeouts } from '../dataplane/flow-tables.js';
import { flow, StatusField } from '../dataplane/layout.generated.js';
import { Pins } from '../dataplane/pins.js';
import { readAddress } from '../support/address.js';

/** Flows spread evenly over the pages, so of a large table these stand for all. That is 16,384 places. */
const SAMPLED_PAGES = 1024;
const NODE = 1;

export interface Source {
  /** The client address of one of its flows. */
  readonly address: string;
  /** `outside` is all outside clients together, where no one address has most of their flows. */
  readonly kind: 'pod' | 'node' | 'outside address' | 'outside';
  /** Open flows. An estimate in a table of more than 16,384. */
  readonly flows: number;
}

function kindOf(source: number): Source['kind'] {
  if (source & StatusField.SOURCE_OUTSIDE) return 'outside address';
  return source === NODE ? 'node' : 'pod';
}

function heaviest(sources: readonly Source[]): Source | undefined {
  return sources.reduce<Source | undefined>(
    (most, each) => (each.flows > (most?.flows ?? 0) ? each : most),
    undefined,
  );
}

export function heaviestSource(pinDir: string, dataplane: Dataplane): Source | undefined {
  const bySource = new Map<number, { address: string; kind: Source['kind']; flows: number }>();
  for (const table of openFlowTables(new Pins(pinDir))) {
    const pages = table.info().maxEntries;
    const weight = pages / Math.min(pages, SAMPLED_PAGES);
    let sampled = 0;
    for (const chunk of scanFlows(table, readTimeouts(dataplane))) {
      for (const row of chunk.rows) {
        if (isClosed(row)) continue;
        const { source, record } = row;
        if (!bySource.has(source))
          bySource.set(source, {
            address: readAddress(record, flow.offsets.client),
            kind: kindOf(source),
            flows: 0,
          });
        bySource.get(source)!.flows += weight;
      }
      if ((sampled += chunk.pages) >= SAMPLED_PAGES) break;
    }
    table.close();
  }
  const sources: Source[] = [...bySource.values()];
  const outside = sources.filter(({ kind }) => kind === 'outside address');
  const together = outside.reduce((sum, { flows }) => sum + flows, 0);
  const busiest = heaviest(outside);
  if (busiest && busiest.flows <= together / 2)
    sources.push({ ...busiest, kind: 'outside', flows: together });
  const found = heaviest(sources);
  return found && { ...found, flows: Math.round(found.flows) };
}

export function describeSource({ address, kind }: Source): string {
  if (kind === 'outside') return `outside clients such as ${address}`;
  return kind === 'outside address' ? `the outside client ${address}` : `the ${kind} ${address}`;
}
