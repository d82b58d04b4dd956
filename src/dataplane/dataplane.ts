// Access to veer's maps and programs by name.

import type { Table } from '../compile/rows.js';
import type { BpfMap, BpfProgram, Handle } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';
import { readConfig } from './config-map.js';
import { LAYOUT, requireKnownVersion } from '../layout/version.js';
import { PinDirectory } from './pins.js';
import { isInSlot, isResizable, RESIZABLE, type Resizable } from './resizable-maps.js';
import { limitOf } from './sizes.js';

/** The pinned maps, except the one-slot arrays that hold the resizable maps. */
export type MapName =
  | 'config'
  | 'devices'
  | 'local_addresses'
  | 'local_routes'
  | 'overtake_hook'
  | 'overtake_met'
  | 'frontends'
  | 'backends'
  | 'members'
  | 'services'
  | 'ranges'
  | 'affinities'
  | 'fragments'
  | 'suspects'
  | 'evidence'
  | 'socket_origins'
  | 'socket_syns'
  | 'datagram_notes'
  | 'held_fragments'
  | 'peers'
  | 'peer_addresses'
  | 'tunnel_fronts'
  | 'drops'
  | 'events'
  | 'port_marks'
  | 'sightings'
  | 'busy_flows'
  | 'verdicts'
  | 'verdict_lease'
  | 'lease_requests'
  | 'shortcut_turns'
  | 'handovers'
  | 'readings'
  | 'firewall_lease'
  | 'presence'
  | 'trace_filter'
  | 'trace_tally'
  | 'trace_records'
  | 'probe_steering'
  | 'last_drop'
  | 'flow_config'
  | 'flow_table'
  | 'previous_flow_table';

/** Handles stay valid until close(), except that a resize closes a resizable map's handle, so do not keep those. */
export interface Dataplane extends Handle {
  map(name: MapName): BpfMap;
  program(name: string): BpfProgram;
}

/**
 * Opens the pins for a command, with or without a running agent. Only the programs that install.ts pins are
 * available.
 */
export function openPinned(pinDir: string): Dataplane {
  const pins = new PinDirectory(pinDir);
  const required = <T>(handle: T | undefined, what: string): T => {
    if (handle !== undefined) return handle;
    throw new OperatorError(`${pinDir} holds no ${what}`, 'start "veer run", or pass its --pin-dir');
  };
  let version;
  try {
    version = required(pins.storedVersion(), 'state of veer');
  } catch (cause) {
    if (codeOf(cause) !== 'EACCES' && codeOf(cause) !== 'EPERM') throw cause;
    throw new OperatorError(`no permission to read ${pinDir}`, 'run this as root', { cause });
  }
  requireKnownVersion(pinDir, version, LAYOUT.version);
  const maps = new Map<string, BpfMap>();
  const programs = new Map<string, BpfProgram>();
  const openMap = (name: string) => required(pins.openMap(name), `map ${name}`);
  const map = (name: string) => maps.get(name) ?? maps.set(name, openMap(name)).get(name)!;
  // A command such as `top` runs for long enough to see a table resized.
  const followResize = (name: Resizable) => {
    if (isInSlot(map(RESIZABLE[name].outer), map(name))) return;
    const pinned = openMap(name);
    if (pinned.info().id === map(name).info().id) return pinned.close();
    map(name).close();
    maps.set(name, pinned);
  };
  return {
    map(name) {
      if (isResizable(name) && maps.has(name)) followResize(name);
      return map(name);
    },
    program: (name) =>
      programs.get(name) ??
      programs.set(name, required(pins.openProgram(name), `program ${name}`)).get(name)!,
    close: () => [...maps.values(), ...programs.values()].forEach((handle) => handle.close()),
  };
}

/** How many entries a table may grow to. */
export function tableLimit(dataplane: Dataplane, name: Table | Resizable): number {
  return isResizable(name)
    ? limitOf(name, readConfig(dataplane.map('config')))
    : dataplane.map(name).info().maxEntries;
}
