// The pin directory, where maps/, programs/ and links/ keep the data plane alive without the agent.

import { existsSync, mkdirSync, readdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { addon, type BpfLink, type BpfMap, type BpfProgram, type LinkInfo } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';

export const FIRST_SLOT = Buffer.alloc(4);

const FOLDERS = ['maps', 'programs', 'links'];
/** The suffixes that a map's or program's pin can have during a replacement or an upgrade, or as a serial number. */
const PIN_SUFFIX = /_(v1|next|previous|\d+)$/;

/** The suffix under which a link waits to replace another. A bpffs allows no dot in a name. */
const NEXT_LINK = '-next';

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

export class PinDirectory {
  constructor(readonly directory: string) {}

  path(folder: 'maps' | 'programs' | 'links', name = ''): string {
    return join(this.directory, folder, name);
  }

  openMap(name: string): BpfMap | undefined {
    return unlessAbsent(() => addon().openPinnedMap(this.path('maps', name)));
  }

  openProgram(name: string): BpfProgram | undefined {
    return unlessAbsent(() => addon().openPinnedProgram(this.path('programs', name)));
  }

  /**
   * The layout version, or undefined if veer has pinned nothing. In every layout, the config map starts with the
   * version.
   */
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

  /**
   * Throws if the directory holds pins that are not veer's. The config map is pinned first and removed last, so
   * without it no pin is veer's.
   */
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

  /** Prefers NAME_v1. Layout 1 pinned a resized map under that name, used it from then on, and renamed it later. */
  openCurrentMap(name: string): BpfMap | undefined {
    return this.openMap(`${name}_v1`) ?? this.openMap(name);
  }

  /** Renames the NAME_v1 pins that a layout 1 agent left behind. */
  promoteLayout1Pins(): void {
    for (const folder of ['maps', 'programs'] as const) {
      for (const pin of list(this.path(folder)).filter((name) => name.endsWith('_v1')))
        renameSync(this.path(folder, pin), this.path(folder, pin.replace(PIN_SUFFIX, '')));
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
        if (pin !== 'config' && isOurs(pin.replace(PIN_SUFFIX, ''))) rmSync(this.path(folder, pin));
      }
    }
    this.unpinMap('config');
  }

  /** The names of the pinned links and of the markers. */
  linkNames(): string[] {
    return list(this.path('links'));
  }

  /** The ifindexes in names such as tcx-7-ingress. */
  linkedDevices(): number[] {
    const ifindexes = this.linkNames().flatMap((name) => /^\w+-(\d+)/.exec(name)?.slice(1).map(Number) ?? []);
    return [...new Set(ifindexes)];
  }

  hasLink(name: string): boolean {
    return existsSync(this.path('links', name));
  }

  linkInfo(name: string): LinkInfo | undefined {
    return this.#withLink(name, (link) => link.info());
  }

  updateLink(name: string, program: BpfProgram): void {
    this.#withLink(name, (link) => link.update(program));
  }

  /**
   * Pins a new link and closes its handle. An old link of the same name is detached only afterwards. Only the pin
   * keeps a link alive, so a crash leaves just one state to adopt: a link that was not yet pinned goes away with
   * the process.
   */
  pinLink(name: string, link: BpfLink): void {
    try {
      mkdirSync(this.path('links'), { recursive: true });
      if (!this.hasLink(name)) return link.pin(this.path('links', name));
      link.pin(this.path('links', name + NEXT_LINK));
      this.#promoteNextLink(name);
    } finally {
      link.close();
    }
  }

  /** Completes the link replacements that a crash interrupted. */
  recoverLinks(): void {
    for (const waiting of this.linkNames().filter((name) => name.endsWith(NEXT_LINK)))
      this.#promoteNextLink(waiting.slice(0, -NEXT_LINK.length));
  }

  /**
   * Detaches first, since the kernel frees an unpinned link only some time later. Returns false if there was no
   * pin.
   */
  removeLink(name: string): boolean {
    if (!this.hasLink(name)) return false;
    this.#withLink(name, (link) => link.detach());
    rmSync(this.path('links', name), { force: true });
    return true;
  }

  removeLinksFolder(): void {
    rmSync(this.path('links'), { recursive: true, force: true });
  }

  /** Records a fact for later runs, as an empty directory among the links: a bpffs holds no plain files. */
  addMarker(name: string): void {
    mkdirSync(this.path('links', name), { recursive: true });
  }

  hasMarker(name: string): boolean {
    return existsSync(this.path('links', name));
  }

  removeMarker(name: string): void {
    rmSync(this.path('links', name), { recursive: true, force: true });
  }

  #promoteNextLink(name: string): void {
    this.removeLink(name);
    renameSync(this.path('links', name + NEXT_LINK), this.path('links', name));
  }

  #withLink<T>(name: string, action: (link: BpfLink) => T): T | undefined {
    const link = unlessAbsent(() => addon().openPinnedLink(this.path('links', name)));
    try {
      return link && action(link);
    } finally {
      link?.close();
    }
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
