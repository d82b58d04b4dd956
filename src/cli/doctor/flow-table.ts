// Whether the flow table has room, and who takes it.
import { readFlowUsage } from '../../dataplane/flow-walk.js';
import { shareOf } from '../../dataplane/sizes.js';
import { lackOfSlots } from '../state/flow-capacity.js';
import {
  describeSource,
  heaviestOf,
  samplePinnedTable,
  total,
  type Source,
  type TableSample,
} from '../state/flow-sources.js';
import { listOf } from '../output/words.js';
import { error, warning, type Finding } from './finding.js';
import type { NodeFacts } from './node-facts.js';

export const PRESSURE = 0.8;
/** Where a flood has forged thousands of addresses, the heaviest few stand for all. */
const SOURCES_CHECKED = 8;

/** About how many flows a source may hold, beside the others' established ones. */
function shareFor(source: Source, { sources }: TableSample, size: number): number {
  const all = [...sources.values()];
  const group = source.kind.startsWith('outside')
    ? all.filter(({ kind }) => kind === 'outside address')
    : [source];
  const groupShare = shareOf(size - total(all, 'established') + total(group, 'established'));
  if (source.kind !== 'outside address') return groupShare;
  return shareOf(groupShare - total(group, 'established') + source.established);
}

export async function* checkFlowTable({ dataplane, config, pinDir }: NodeFacts): AsyncGenerator<Finding> {
  const sample = samplePinnedTable(pinDir, dataplane);
  const heaviest = heaviestOf(sample);
  if (!heaviest) return;
  const { flows, halfOpen } = await readFlowUsage(dataplane);
  const size = config.maxFlows;
  const fixFor = ({ address }: Source) =>
    `raise --max-flows, or ${halfOpen > flows / 2 ? 'look for a flood or a dead backend' : 'see why'}` +
    ` with "veer flows --address ${address}"`;
  const refused = [...sample.sources]
    .sort(([, a], [, b]) => b.flows - a.flows)
    .slice(0, SOURCES_CHECKED)
    .flatMap(([number, source]) => {
      const reason = lackOfSlots(sample, number);
      return reason ? [{ source, reason }] : [];
    });
  const taken = `${flows} of ${size} places for flows are taken, about ${heaviest.flows} of them by ${describeSource(heaviest)}`;
  const share = shareFor(heaviest, sample, size);

  if (refused.some(({ reason }) => reason === 'table_full')) {
    yield error(`new flows are dropped: ${taken}`, fixFor(heaviest));
  } else if (refused[0]) {
    const whose = listOf(refused.map(({ source }) => describeSource(source)));
    yield error(
      `new flows of ${whose} are dropped, past a source's share: ${taken}`,
      fixFor(refused[0].source),
    );
  } else if (flows >= size * PRESSURE) {
    yield warning(taken, fixFor(heaviest));
  } else if (heaviest.flows >= share * PRESSURE) {
    yield warning(`${taken}, whose share is about ${share}`, fixFor(heaviest));
  }
}
