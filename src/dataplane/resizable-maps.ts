// The maps that are resized to fit their contents. The programs reach each through a one-slot array of maps.

import type { BpfMap, MapDefinition } from '../native/addon.js';
import * as layout from '../layout/layout.generated.js';
import { FIRST_SLOT } from './pins.js';

const NO_PREALLOC = 1;

const hash = (keySize: number, valueSize: number) => ({
  type: 'hash',
  keySize,
  valueSize,
  flags: NO_PREALLOC,
});

/** These must match bpf/lib/service_maps.h. The kernel refuses to put a map of another shape into the slot. */
export const RESIZABLE = {
  services: { outer: 'service_table', ...hash(8, layout.service.size) },
  backends: { outer: 'backend_table', ...hash(layout.backendKey.size, layout.backend.size) },
  members: { outer: 'member_table', ...hash(layout.memberKey.size, layout.member.size) },
  frontends: { outer: 'frontend_table', ...hash(layout.frontendKey.size, layout.frontend.size) },
  affinities: {
    outer: 'affinity_table',
    type: 'lru_hash',
    keySize: layout.affinityKey.size,
    valueSize: layout.affinity.size,
    flags: 0,
  },
} as const;

export type Resizable = keyof typeof RESIZABLE;
export const RESIZABLE_NAMES = Object.keys(RESIZABLE) as Resizable[];

export function isResizable(name: string): name is Resizable {
  return Object.hasOwn(RESIZABLE, name);
}

export function definitionOf(name: Resizable, maxEntries: number): MapDefinition {
  return { ...RESIZABLE[name], name, maxEntries };
}

export function isInSlot(outer: BpfMap, map: BpfMap): boolean {
  return outer.lookup(FIRST_SLOT)?.readUInt32LE() === map.info().id;
}
