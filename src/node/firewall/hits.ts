// Set operations on the flows of hits.
import { compact, exclude, hull, join, overlap, type Box } from './boxes.js';
import type { Action } from './rules.js';
import type { Hit } from './walk.js';

const MAX_BOXES = 16;

export const kindOf = ({ rule }: Hit): Action['kind'] | undefined => rule?.action.kind;

/** The hits' flows as a few boxes. The result may contain more flows, but never fewer. */
export function boxesOf(hits: readonly Hit[]): Box[] {
  const boxes = hits.map(({ box }) => box);
  const joined = boxes.length > MAX_BOXES ** 2 ? boxes : compact(boxes, join);
  return joined.length > MAX_BOXES ? [hull(joined)] : joined;
}

/** The flows that these rules surely act on. The result may omit some. */
export function certainOf(hits: readonly Hit[]): Box[] {
  const boxes = hits.filter(({ sure }) => sure).map(({ box }) => box);
  return compact(boxes.slice(0, MAX_BOXES ** 2), join);
}

/** Restricts the hits to the flows that are in any of the boxes. */
export function within<Kind extends Hit>(hits: readonly Kind[], boxes: readonly Partial<Box>[]): Kind[] {
  return hits.flatMap((hit) =>
    boxes.flatMap((other) => overlap(hit.box, other)).map((box) => ({ ...hit, box })),
  );
}

/** Removes the flows in `holes` from the hits. Some of them may remain; see cutOut. */
export function except<Kind extends Hit>(hits: readonly Kind[], holes: readonly Box[]): Kind[] {
  return hits.flatMap((hit) => exclude([hit.box], holes).map((box) => ({ ...hit, box })));
}
