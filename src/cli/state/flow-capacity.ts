// Whether a source's next flow would get a slot in the flow table. Shares are rounded in each page, so totals
// cannot tell, and this repeats the rule of bpf/table/allocate.h. test/packet/overload.test.js checks that the
// two agree.
import { PageSize, StatusField } from '../../layout/layout.generated.js';
import { shareOf } from '../../dataplane/sizes.js';
import type { Arrival } from '../../model/decision.js';
import { NODE_SOURCE, type OpenFlow, type TableSample } from './flow-sources.js';

const PAGE_ATTEMPTS = 32;
/** Source numbers that no flow has, for a pod and for an outside address that have no flows yet. */
const NEW_POD = 0x1_0000;
const NEW_OUTSIDE_ADDRESS = NEW_POD | StatusField.SOURCE_OUTSIDE;

const count = (flows: readonly OpenFlow[], test: (flow: OpenFlow) => boolean) => flows.filter(test).length;
const isEvictable = ({ evictable }: OpenFlow) => evictable;

function hasSlot(page: readonly OpenFlow[], source: number): boolean {
  const inGroup = (flow: OpenFlow) =>
    flow.source === source || (flow.source & source & StatusField.SOURCE_OUTSIDE) !== 0;
  const group = page.filter(inGroup);
  const own = group.filter((flow) => flow.source === source);
  const groupShare = Math.max(
    1,
    shareOf(PageSize.FLOWS - count(page, (flow) => !flow.evictable && !inGroup(flow))),
  );
  const keptByGroup = count(group, (flow) => !flow.evictable && flow.source !== source);
  const share =
    source & StatusField.SOURCE_OUTSIDE ? Math.max(1, shareOf(groupShare - keptByGroup)) : groupShare;
  if (own.length >= share) return own.some(isEvictable);
  if (group.length >= groupShare) return group.some(isEvictable);
  return PageSize.FLOWS - page.length > (group.length >= 2 ? 1 : 0) || page.some(isEvictable);
}

/** Whether more than half of the source's new flows are dropped. */
function isLockedOut({ pages }: TableSample, source: number): boolean {
  const rejecting = pages.filter((page) => !hasSlot(page, source)).length;
  return (rejecting / pages.length) ** PAGE_ATTEMPTS > 0.5;
}

export function lackOfSlots(sample: TableSample, source: number): 'table_full' | 'source_limit' | undefined {
  if (!isLockedOut(sample, source)) return undefined;
  return isLockedOut(sample, NEW_POD) ? 'table_full' : 'source_limit';
}

export function sourceOf(
  { sources }: TableSample,
  client: { readonly address: string; readonly arrival: Arrival },
): number {
  if (client.arrival === 'node') return NODE_SOURCE;
  const kind = client.arrival === 'pod' ? 'pod' : 'outside address';
  const known = [...sources].find(([, source]) => source.kind === kind && source.address === client.address);
  return known?.[0] ?? (kind === 'pod' ? NEW_POD : NEW_OUTSIDE_ADDRESS);
}
