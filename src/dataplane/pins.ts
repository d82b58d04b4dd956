// The pin directory: maps/NAME and programs/NAME here, and links/, which belongs to the hooks.

import { existsSync, mkdirSync, readdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { addon, type BpfMap, type BpfProgram } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';

export const FIRST_SLOT = Buffer.alloc(4);

const FOLDERS = ['maps', 'programs', 'links'];
/** The name of a pin on its way in or out is its map's or program's, and one of these. */
const PASSING_SUFFIX = /_(v\d+|previous)$/;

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

  /**
   * A replacement is first staged under its layout version. It counts from the moment that the config map has
   * that version, so several maps change at one stroke, and `promote` only tidies up.
   */
  stageMap(name: string, version: number, map: BpfMap): void {
    this.pinMap(`${name}_v${version}`, map);
  }

  openCurrentMap(name: string, storedVersion: number): BpfMap | undefined {
    return this.openMap(`${name}_v${storedVersion}`) ?? this.openMap(name);
  }

  /** Moves what was staged for this version into place, and drops what was staged for any other. */
  promote(version: number): void {
    for (const pin of list(this.path('maps'))) {
      const [, name, staged] = /^(.+)_v(\d+)$/.exec(pin) ?? [];
      if (Number(staged) === version) renameSync(this.path('maps', pin), this.path('maps', name));
      else if (staged !== undefined) this.unpinMap(pin);
    }
  }

  replaceProgram(name: string, version: number, program: BpfProgram): void {
    const staged = this.path('programs', `${name}_v${version}`);
    mkdirSync(this.path('programs'), { recursive: true });
    rmSync(staged, { force: true });
    program.pin(staged);
    renameSync(staged, this.path('programs', name));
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
