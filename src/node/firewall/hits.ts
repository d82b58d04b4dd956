// Set operations on the flows that rules act on.
import { compact, exclude, hull, join, overlap, type Box } from './boxes.js';
import type { Action } from './rules.js';
import type { Hit } from './walk.js';

const MOST_BOXES = 16;

export const kindOf = ({ rule }: Hit): Action['kind'] | undefined => rule?.action.kind;

/** Their flows in a few boxes, which may take in more. */
export function boxesOf(hits: readonly Hit[]): Box[] {
  const boxes = hits.map(({ box }) => box);
  const joined = boxes.length > MOST_BOXES ** 2 ? boxes : compact(boxes, join);
  return joined.length > MOST_BOXES ? [hull(joined)] : joined;
}

/** The flows that these rules surely act on. Some may be left out. */
export function certainOf(hits: readonly Hit[]): Box[] {
  const boxes = hits.filter(({ sure }) => sure).map(({ box }) => box);
  return compact(boxes.slice(0, MOST_BOXES ** 2), join);
}

/** The hits, cut down to the flows of any of those boxes. */
export function within<Kind extends Hit>(hits: readonly Kind[], boxes: readonly Partial<Box>[]): Kind[] {
  return hits.flatMap((hit) =>
    boxes.flatMap((other) => overlap(hit.box, other)).map((box) => ({ ...hit, box })),
  );
}

export function except<Kind extends Hit>(hits: readonly Kind[], holes: readonly Box[]): Kind[] {
  return hits.flatMap((hit) => exclude([hit.box], holes).map((box) => ({ ...hit, box })));
}
