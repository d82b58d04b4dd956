// Samples the flow table to find which sources hold its slots, for `top`, `doctor` and `explain`.
import type { Dataplane } from '../../dataplane/dataplane.js';
import { isClosed, scanFlows } from '../../dataplane/flow-scan.js';
import { openFlowTables, readTimeouts } from '../../dataplane/flow-tables.js';
import { flow, FlowPhase, StatusField } from '../../layout/layout.generated.js';
import { PinDirectory } from '../../dataplane/pins.js';
import type { BpfMap } from '../../native/addon.js';
import { readAddress } from '../../support/address.js';
import type { Source } from './source.js';

/** Flows spread evenly over the pages, so in a well-filled table the first few pages are a fair sample. */
const FEWEST_PAGES = 1024;
const MOST_PAGES = 65_536;
export const NODE_SOURCE = 1;

export interface OpenFlow {
  /** The number by which the programs know the flow's source. */
  readonly source: number;
  readonly evictable: boolean;
}

export interface TableSample {
  readonly pages: readonly (readonly OpenFlow[])[];
  readonly sources: ReadonlyMap<number, Source>;
}

function kindOf(source: number): Source['kind'] {
  if (source & StatusField.SOURCE_OUTSIDE) return 'outside address';
  return source === NODE_SOURCE ? 'node' : 'pod';
}

export const total = (sources: readonly Source[], field: 'flows' | 'established'): number =>
  sources.reduce((sum, source) => sum + source[field], 0);

/** Reads at least FEWEST_PAGES, and goes on until it has seen `enough` open flows or MOST_PAGES. */
export function sampleTable(table: BpfMap, timeouts: readonly number[], enough = 4096): TableSample {
  let seen = 0;
  const pages: OpenFlow[][] = [];
  const sources = new Map<number, Source>();
  for (const chunk of scanFlows(table, timeouts)) {
    const first = pages.length;
    for (let page = 0; page < chunk.pages; page++) pages.push([]);
    for (const entry of chunk.flows) {
      if (isClosed(entry)) continue;
      const evictable = entry.phase < FlowPhase.UDP_STREAM;
      pages[first + entry.page]!.push({ source: entry.source, evictable });
      const source = sources.get(entry.source) ?? {
        address: readAddress(entry.record, flow.offsets.client),
        kind: kindOf(entry.source),
        flows: 0,
        established: 0,
      };
      sources.set(entry.source, source);
      seen++;
      source.flows++;
      if (!evictable) source.established++;
    }
    if (pages.length >= (seen >= enough ? FEWEST_PAGES : MOST_PAGES)) break;
  }
  const scaled = (count: number) => Math.round((count * table.info().maxEntries) / pages.length);
  for (const source of sources.values())
    [source.flows, source.established] = [scaled(source.flows), scaled(source.established)];
  return { pages, sources };
}

/** Samples the newest flow table, which is the table that takes new flows. */
export function samplePinnedTable(pinDir: string, dataplane: Dataplane, enough?: number): TableSample {
  const tables = openFlowTables(new PinDirectory(pinDir));
  const sample = sampleTable(tables.at(-1)!, readTimeouts(dataplane), enough);
  for (const table of tables) table.close();
  return sample;
}

/**
 * The source with the most flows. Outside clients count together, unless one address has most of their flows.
 */
export function heaviestOf({ sources }: TableSample): Source | undefined {
  const sorted = [...sources.values()].sort((a, b) => b.flows - a.flows);
  const outside = sorted.filter(({ kind }) => kind === 'outside address');
  const [flows, established] = [total(outside, 'flows'), total(outside, 'established')];
  if (!outside[0] || outside[0].flows > flows / 2 || flows <= sorted[0]!.flows) return sorted[0];
  return { address: outside[0].address, kind: 'outside', flows, established };
}
