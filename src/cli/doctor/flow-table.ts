// Checks that the flow table has free slots, and names the sources that use the most.
import { readFlowUsage } from '../../dataplane/flow-walk.js';
import { shareOf } from '../../dataplane/sizes.js';
import { lackOfSlots } from '../state/flow-capacity.js';
import { heaviestOf, samplePinnedTable, total, type TableSample } from '../state/flow-sources.js';
import { describeSource, type Source } from '../state/source.js';
import { listOf } from '../../support/words.js';
import { error, warning, type Finding } from './finding.js';
import type { NodeFacts } from './node-facts.js';

export const PRESSURE = 0.8;
/** A flood can forge thousands of addresses, so only the sources with the most flows are checked. */
const SOURCES_CHECKED = 8;

/** About how many flows a source may hold, given the established flows of the other sources. */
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
  const rejected = [...sample.sources]
    .sort(([, a], [, b]) => b.flows - a.flows)
    .slice(0, SOURCES_CHECKED)
    .flatMap(([number, source]) => {
      const reason = lackOfSlots(sample, number);
      return reason ? [{ source, reason }] : [];
    });
  const taken = `${flows} of ${size} places for flows are taken, about ${heaviest.flows} of them by ${describeSource(heaviest)}`;
  const share = shareFor(heaviest, sample, size);

  if (rejected.some(({ reason }) => reason === 'table_full')) {
    yield error(`new flows are dropped: ${taken}`, fixFor(heaviest));
  } else if (rejected[0]) {
    const whose = listOf(rejected.map(({ source }) => describeSource(source)));
    yield error(
      `new flows of ${whose} are dropped, past a source's share: ${taken}`,
      fixFor(rejected[0].source),
    );
  } else if (flows >= size * PRESSURE) {
    yield warning(taken, fixFor(heaviest));
  } else if (heaviest.flows >= share * PRESSURE) {
    yield warning(`${taken}, whose share is about ${share}`, fixFor(heaviest));
  }
}
