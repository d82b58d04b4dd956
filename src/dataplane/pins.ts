// The pin directory, where maps/, programs/ and links/ keep the data plane alive without the agent.

import { existsSync, mkdirSync, readdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { addon, type BpfLink, type BpfMap, type BpfProgram, type LinkInfo } from '../native/addon.js';
import { codeOf, OperatorError } from '../support/errors.js';

export const FIRST_SLOT = Buffer.alloc(4);

const FOLDERS = ['maps', 'programs', 'links'];
/** The name of a pin on its way in or out, or with a serial number, is its map's or program's, and one of these. */
const PASSING_SUFFIX = /_(v1|next|previous|\d+)$/;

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
   * Pins a new link and closes its handle. A link that had the name is detached only afterwards.
   * The pin alone holds a link, so there is one state to adopt after a crash, and a link that was made but not
   * yet pinned goes away with the process.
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

  /** Completes the replacements of links that a crash cut short. */
  recoverLinks(): void {
    for (const waiting of this.linkNames().filter((name) => name.endsWith(NEXT_LINK)))
      this.#promoteNextLink(waiting.slice(0, -NEXT_LINK.length));
  }

  /** Detaches first, since the kernel frees an unpinned link only some time later. False if there was no pin. */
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
