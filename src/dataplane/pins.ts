// The pin directory: maps/NAME and programs/NAME here, and links/, which belongs to the hooks.

import { existsSync, mkdirSync, readdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { addon, type BpfMap, type BpfProgram } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';

export const FIRST_SLOT = Buffer.alloc(4);

const FOLDERS = ['maps', 'programs', 'links'];
/** The name of a pin on its way in or out, or with a serial number, is its map's or program's, and one of these. */
const PASSING_SUFFIX = /_(v1|next|previous|\d+)$/;

function list(directory: string): string[] {
  return existsSync(directory) ? readdirSync(directory) : [];
}

function unlessAbsent<T>(open: () => T): T | undefined {
  try {
    return open();
  } catch (error) {
    if (codeOf(error) === 'ENOENT') return undefined;
    throw error;
  }
}

export class Pins {
  constructor(readonly directory: string) {}

  path(folder: 'maps' | 'programs', name = ''): string {
    return join(this.directory, folder, name);
  }

  openMap(name: string): BpfMap | undefined {
    return unlessAbsent(() => addon().openPinnedMap(this.path('maps', name)));
  }

  openProgram(name: string): BpfProgram | undefined {
    return unlessAbsent(() => addon().openPinnedProgram(this.path('programs', name)));
  }

  /** Undefined where veer has pinned nothing. In every layout, the config map starts with the version. */
  storedVersion(): number | undefined {
    let config;
    try {
      config = this.openMap('config');
      const { name, type, maxEntries } = config?.info() ?? {};
      if (name !== 'config' || type !== 'array' || maxEntries !== 1) return undefined;
      return config?.lookup(FIRST_SLOT)?.readUInt32LE() || undefined;
    } catch (error) {
      if (codeOf(error) === 'EINVAL' || codeOf(error) === 'ENOTDIR') return undefined;
      throw error;
    } finally {
      config?.close();
    }
  }

  /** The config map is pinned first and removed last, so nothing is veer's without it. */
  requireNothingForeign(): void {
    const [foreign] =
      this.storedVersion() === undefined
        ? list(this.directory).flatMap((name) => this.#contentsOf(name))
        : list(this.directory).filter((name) => !FOLDERS.includes(name));
    if (foreign === undefined) return;
    throw new OperatorError(
      `${join(this.directory, foreign)} is not veer's`,
      'give --pin-dir a directory that nothing else uses',
    );
  }

  pinMap(name: string, map: BpfMap): void {
    mkdirSync(this.path('maps'), { recursive: true });
    this.unpinMap(name);
    map.pin(this.path('maps', name));
  }

  unpinMap(name: string): void {
    rmSync(this.path('maps', name), { force: true });
  }

  /** A replacement is pinned as NAME_next, and then renamed over NAME in one step. */
  pinNextMap(name: string, map: BpfMap): void {
    this.pinMap(`${name}_next`, map);
  }

  openNextMap(name: string): BpfMap | undefined {
    return this.openMap(`${name}_next`);
  }

  unpinNextMap(name: string): void {
    this.unpinMap(`${name}_next`);
  }

  promoteNextMap(name: string): void {
    renameSync(this.path('maps', `${name}_next`), this.path('maps', name));
  }

  /** Layout 1 pinned a whole, resized map as NAME_v1, which counted from then on, and renamed it later. */
  openCurrentMap(name: string): BpfMap | undefined {
    return this.openMap(`${name}_v1`) ?? this.openMap(name);
  }

  /** Does the renaming that an agent of layout 1 did not get to. */
  promoteLayout1Pins(): void {
    for (const folder of ['maps', 'programs'] as const) {
      for (const pin of list(this.path(folder)).filter((name) => name.endsWith('_v1')))
        renameSync(this.path(folder, pin), this.path(folder, pin.replace(PASSING_SUFFIX, '')));
    }
  }

  replaceProgram(name: string, program: BpfProgram): void {
    const next = this.path('programs', `${name}_next`);
    mkdirSync(this.path('programs'), { recursive: true });
    rmSync(next, { force: true });
    program.pin(next);
    renameSync(next, this.path('programs', name));
  }

  /** Unpins every map and program whose name passes the test. */
  removeAll(isOurs: (name: string) => boolean): void {
    for (const folder of ['programs', 'maps'] as const) {
      for (const pin of list(this.path(folder))) {
        if (pin !== 'config' && isOurs(pin.replace(PASSING_SUFFIX, ''))) rmSync(this.path(folder, pin));
      }
    }
    this.unpinMap('config');
  }

  #contentsOf(name: string): string[] {
    if (!FOLDERS.includes(name)) return [name];
    try {
      return list(join(this.directory, name)).map((pin) => join(name, pin));
    } catch (error) {
      if (codeOf(error) === 'ENOTDIR') return [name];
      throw error;
    }
  }
}
