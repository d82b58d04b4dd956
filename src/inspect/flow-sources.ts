// Who holds the flow table's places, for `top`, `doctor` and `explain`.
import type { Dataplane } from '../dataplane/dataplane.js';
import { isClosed, scanFlows } from '../dataplane/flow-rows.js';
import { openFlowTables, readTimeouts } from '../dataplane/flow-tables.js';
import { flow, FlowPhase, StatusField } from '../dataplane/layout.generated.js';
import { Pins } from '../dataplane/pins.js';
import { shareOf } from '../dataplane/sizes.js';
import { readAddress } from '../support/address.js';

/** Flows spread evenly over the pages, so of a large table these stand for all. That is 16,384 places. */
const SAMPLED_PAGES = 1024;
const NODE = 1;
/** A share is rounded down in each page, and the last few places of it are hard to find. */
const NEARLY_ALL = 0.97;

export interface Source {
  /** The client address of one of its flows. */
  readonly address: string;
  /** `outside` is all outside clients together. */
  readonly kind: 'pod' | 'node' | 'outside address' | 'outside';
  /** Open flows, and those of them that are never evicted. They are estimates in a table of more than 16,384. */
  flows: number;
  established: number;
}

function kindOf(source: number): Source['kind'] {
  if (source & StatusField.SOURCE_OUTSIDE) return 'outside address';
  return source === NODE ? 'node' : 'pod';
}

const total = (sources: readonly Source[], field: 'flows' | 'established'): number =>
  sources.reduce((sum, source) => sum + source[field], 0);

const isOutside = ({ kind }: Source): boolean => kind === 'outside address';

/** The heaviest comes first. */
export function readSources(pinDir: string, dataplane: Dataplane): Source[] {
  const sources = new Map<number, Source>();
  for (const table of openFlowTables(new Pins(pinDir))) {
    const weight = Math.max(1, table.info().maxEntries / SAMPLED_PAGES);
    let sampled = 0;
    for (const { pages, rows } of scanFlows(table, readTimeouts(dataplane))) {
      for (const row of rows) {
        if (isClosed(row)) continue;
        const source = sources.get(row.source) ?? {
          address: readAddress(row.record, flow.offsets.client),
          kind: kindOf(row.source),
          flows: 0,
          established: 0,
        };
        sources.set(row.source, source);
        source.flows += weight;
        if (row.phase >= FlowPhase.UDP_STREAM) source.established += weight;
      }
      if ((sampled += pages) >= SAMPLED_PAGES) break;
    }
    table.close();
  }
  return [...sources.values()].sort((a, b) => b.flows - a.flows);
}

/** Outside clients count together, unless one address has most of their flows. */
export function heaviestOf(sources: readonly Source[]): Source | undefined {
  const outside = sources.filter(isOutside);
  const [flows, established] = [total(outside, 'flows'), total(outside, 'established')];
  let [heaviest] = sources;
  if (!heaviest) return undefined;
  if (outside[0] && outside[0].flows <= flows / 2 && flows > heaviest.flows)
    heaviest = { address: outside[0].address, kind: 'outside', flows, established };
  return { ...heaviest, flows: Math.round(heaviest.flows), established: Math.round(heaviest.established) };
}

/** Why a table of that size has no place for a client's next flow, if it has none (see bpf/table/room.h). */
export function lackOfRoom(
  sources: readonly Source[],
  places: number,
  client: { readonly address: string; readonly arrival: 'node' | 'pod' | 'uplink' },
): 'table_full' | 'source_limit' | undefined {
  if (total(sources, 'established') >= places) return 'table_full';
  const own = sources.filter(({ address, kind }) =>
    client.arrival === 'node' ? kind === 'node' : kind !== 'node' && address === client.address,
  );
  const group = client.arrival === 'uplink' ? sources.filter(isOutside) : own;
  const [held, heldByGroup] = [total(own, 'established'), total(group, 'established')];
  const groupShare = shareOf(places - total(sources, 'established') + heldByGroup);
  const share = group === own ? groupShare : shareOf(groupShare - heldByGroup + held);
  const isUsedUp = (flows: number, limit: number) => flows > 0 && flows >= limit * NEARLY_ALL;
  return isUsedUp(held, share) || isUsedUp(heldByGroup, groupShare) ? 'source_limit' : undefined;
}

export function describeSource({ address, kind }: Source): string {
  if (kind === 'outside') return `outside clients such as ${address}`;
  return kind === 'outside address' ? `the outside client ${address}` : `the ${kind} ${address}`;
}
