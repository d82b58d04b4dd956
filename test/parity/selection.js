// Lists every behaviour of the parity suite, and selects behaviours by tag.
import { FLAVOURS } from '../lab/index.js';
import { behaviours as addresses } from './behaviours/addresses.js';
import { behaviours as affinity } from './behaviours/affinity.js';
import { behaviours as devices } from './behaviours/devices.js';
import { behaviours as endpoints } from './behaviours/endpoints.js';
import { behaviours as errors } from './behaviours/errors.js';
import { behaviours as firewall } from './behaviours/firewall.js';
import { behaviours as flows } from './behaviours/flows.js';
import { behaviours as lifetimes } from './behaviours/lifetimes.js';
import { behaviours as netfilter } from './behaviours/netfilter.js';
import { behaviours as packets } from './behaviours/packets.js';
import { behaviours as policies } from './behaviours/policies.js';
import { behaviours as reordering } from './behaviours/reordering.js';
import { behaviours as routing } from './behaviours/routing.js';
import { behaviours as services } from './behaviours/services.js';
import { behaviours as tuples } from './behaviours/tuples.js';
import { behaviours as verdicts } from './behaviours/verdicts.js';

/** In the order in which they start. The lifetimes mostly wait, so they come first and the others run meanwhile. */
const FILES = {
  lifetimes,
  ...{ policies, endpoints, services, addresses, affinity, flows },
  ...{ tuples, packets, reordering, errors, netfilter, firewall, routing, devices, verdicts },
};

const onlyOn = (flavour) => `${flavour}-only`;

/**
 * - `core`: `npm test` runs the behaviour in every mode, and not only in the three that get the whole suite.
 * - `ptp-only` and the like: `npm test` runs the behaviour on that flavour alone. These tags are for behaviours that
 *   restart the proxy with other flags, which is slow and does not depend on the flavour.
 * - A file's name: every behaviour has that of its own file.
 */
export const TAGS = ['core', ...FLAVOURS.map(onlyOn), ...Object.keys(FILES)];

function requireKnown(tags, where) {
  const unknown = tags.find((tag) => !TAGS.includes(tag));
  if (unknown) throw new Error(`unknown tag "${unknown}" in ${where}; the tags are ${TAGS.join(', ')}`);
}

const BEHAVIOURS = Object.entries(FILES).flatMap(([file, behaviours]) =>
  behaviours.map(({ tags = [], ...behaviour }) => {
    requireKnown(tags, `the behaviour "${behaviour.name}"`);
    return { ...behaviour, tags: [file, ...tags] };
  }),
);

/** The behaviours that have any of `tags` and none of `without`. An unknown tag or an empty result is an error. */
export function select({ tags = TAGS, without = [] } = {}) {
  requireKnown([...tags, ...without], 'the selection');
  const hasAny = (behaviour, wanted) => behaviour.tags.some((tag) => wanted.includes(tag));
  const selected = BEHAVIOURS.filter((behaviour) => hasAny(behaviour, tags) && !hasAny(behaviour, without));
  if (selected.length === 0) throw new Error(`no behaviour matches ${JSON.stringify({ tags, without })}`);
  return selected;
}

export const core = () => select({ tags: ['core'] });

/** Every behaviour but those that are left to another flavour. */
export const wholeSuiteOn = (flavour) =>
  select({ without: FLAVOURS.filter((other) => other !== flavour).map(onlyOn) });

/** The behaviours that apply to a `{ proxy, flavour, mode, families }`. */
export const applicable = (behaviours, setting) => behaviours.filter(({ when }) => when?.(setting) ?? true);
