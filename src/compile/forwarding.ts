// What a port's forwarding adds to its frontends and members.

import * as layout from '../layout/layout.generated.js';
import { forwardingAt, type Forwarding } from '../model/forwarding.js';
import type { Backend, Frontend, PortPlan } from '../model/plan.js';
import { nodeIdOf } from './ids.js';

export const FORWARDING_NUMBERS: Readonly<Record<Forwarding, layout.Forwarding>> = {
  masquerade: layout.Forwarding.MASQUERADE,
  tunnel: layout.Forwarding.TUNNEL,
  direct: layout.Forwarding.DIRECT,
};

/** A member's flags are unsigned, and JavaScript's shifts are not. */
const NODE_UNIT = 2 ** layout.MemberField.NODE_SHIFT;

export function forwardingNumberOf({ forwarding }: PortPlan, frontend: Frontend): layout.Forwarding {
  return FORWARDING_NUMBERS[forwardingAt(frontend, forwarding)];
}

/** The id of the backend's node, to be added to its member's flags. */
export function nodeFieldOf({ local, endpoint }: Backend): number {
  return local || !endpoint?.nodeName ? 0 : nodeIdOf(endpoint.nodeName) * NODE_UNIT;
}
