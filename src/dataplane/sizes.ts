// The maps' size limits, their defaults, and the steps in which the maps grow.

import type { Settings } from '../config/settings.js';
import { OperatorError } from '../support/errors.js';

export interface Limits {
  readonly maxFlows: number;
  readonly maxFrontends: number;
  readonly maxBackends: number;
  readonly maxAffinity: number;
}

export const MIB = 2 ** 20;
export const formatMebibytes = (bytes: number): string => `${Math.ceil(bytes / MIB)} MiB`;

export const GROWTH_FACTOR = 8;
const SMALLEST_CAPACITY = 1024;

const DEFAULTS: Limits = {
  maxFlows: 262_144,
  maxFrontends: 262_144,
  maxBackends: 524_288,
  maxAffinity: 65_536,
};

const FEWEST_FLOWS = 16_384;
/** By default, the flow table gets one slot for this many bytes of the memory limit beyond BASE_BYTES. */
const LIMIT_BYTES_PER_FLOW = 1200;
const BASE_BYTES = 160 * MIB;

/** The flag that sizes each map. */
export const SIZE_FLAGS: Readonly<Record<string, string>> = {
  flows: '--max-flows',
  frontends: '--max-frontends',
  services: '--max-frontends',
  backends: '--max-backends',
  members: '--max-backends',
  affinities: '--max-affinity',
};

/** Depends only on the memory limit (0 for none), so that a plain restart never resizes the flow table. */
function defaultFlows(memoryBytes: number): number {
  if (!memoryBytes) return DEFAULTS.maxFlows;
  const flows = Math.floor((memoryBytes - BASE_BYTES) / LIMIT_BYTES_PER_FLOW / 1024) * 1024;
  return Math.min(DEFAULTS.maxFlows, Math.max(FEWEST_FLOWS, flows));
}

export function limitsOf(settings: Pick<Settings, keyof Limits>, memoryBytes: number): Limits {
  return {
    maxFlows: settings.maxFlows ?? defaultFlows(memoryBytes),
    maxFrontends: settings.maxFrontends ?? DEFAULTS.maxFrontends,
    maxBackends: settings.maxBackends ?? DEFAULTS.maxBackends,
    maxAffinity: settings.maxAffinity ?? DEFAULTS.maxAffinity,
  };
}

/** The most flows that one pod, the node, or all outside clients may hold (see bpf/table/allocate.h). */
export function shareOf(slots: number): number {
  return Math.floor((slots * 3) / 4);
}

export function tooSmall(map: string, detail: string): OperatorError {
  const flag = SIZE_FLAGS[map] ?? 'the size';
  return new OperatorError(`${flag} is too small for what this node holds (${detail})`, `raise ${flag}`);
}

const LIMIT_OF = {
  frontends: 'maxFrontends',
  services: 'maxFrontends',
  backends: 'maxBackends',
  members: 'maxBackends',
  affinities: 'maxAffinity',
} as const;

export function limitOf(table: keyof typeof LIMIT_OF, limits: Limits): number {
  return limits[LIMIT_OF[table]];
}

/**
 * The size of a map for this many entries: the limit, or an eighth of it, or an eighth of that, and so on. Unused
 * capacity costs a tenth as much as an entry, and a resize holds each entry twice, so a few large steps take less
 * memory than doubling.
 */
export function capacityFor(entries: number, limit: number): number {
  const smaller = Math.floor(limit / GROWTH_FACTOR);
  return smaller >= Math.max(entries, SMALLEST_CAPACITY) ? capacityFor(entries, smaller) : limit;
}
