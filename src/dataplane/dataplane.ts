import type { BpfMap, BpfProgram, Handle } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';
import { LAYOUT, requireKnownVersion } from './layout-version.js';
import { Pins } from './pins.js';

/** The maps of bpf/maps.h that are pinned. */
export type MapName =
  | 'config'
  | 'devices'
  | 'local_addresses'
  | 'frontends'
  | 'backends'
  | 'members'
  | 'services'
  | 'ranges'
  | 'affinities'
  | 'fragments'
  | 'suspects'
  | 'socket_origins'
  | 'flow_usage'
  | 'drops'
  | 'events'
  | 'port_marks'
  | 'sightings'
  | 'shortcut_offers'
  | 'trace_filter'
  | 'trace_tally'
  | 'trace_records'
  | 'young_flows'
  | 'young_timer'
  | 'flows'
  | 'flow_tables';

/** Handles by name. The same name gives the same handle, which lives until close(). */
export interface Dataplane extends Handle {
  map(name: MapName): BpfMap;
  program(name: string): BpfProgram;
}

/** Opens each handle on first use. */
export function lazyDataplane(
  openMap: (name: string) => BpfMap,
  openProgram: (name: string) => BpfProgram,
): Dataplane {
  const maps = new Map<string, BpfMap>();
  const programs = new Map<string, BpfProgram>();
  const cached = <T>(cache: Map<string, T>, name: string, open: (name: string) => T): T =>
    cache.get(name) ?? cache.set(name, open(name)).get(name)!;
  return {
    map: (name) => cached(maps, name, openMap),
    program: (name) => cached(programs, name, openProgram),
    close: () => [...maps.values(), ...programs.values()].forEach((handle) => handle.close()),
  };
}

/** For commands that read a node, with or without a running agent. The only program is `explain`. */
export function openPinned(pinDir: string): Dataplane {
  const pins = new Pins(pinDir);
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
  requireKnownVersion(pinDir, version, { version: LAYOUT.version, migrations: {} });
  return lazyDataplane(
    (name) => required(pins.openMap(name), `map ${name}`),
    (name) => required(pins.openProgram(name), `program ${name}`),
  );
}
