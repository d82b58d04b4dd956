import { existsSync, mkdirSync, readdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { addon, type BpfLink, type BpfProgram, type LinkInfo } from '../../native/addon.js';
import { codeOf } from '../../support/errors.js';

/** The name under which a link waits to replace another. A bpffs allows no dot in it. */
const NEXT = '-next';

/**
 * The links under PIN/links. No handle stays open: a pin alone holds its link, so there is one state to adopt
 * after a crash, and a link that was made but not yet pinned goes away with the process.
 */
export class Pins {
  readonly #directory: string;

  constructor(pinDir: string) {
    this.#directory = join(pinDir, 'links');
  }

  names(): string[] {
    return existsSync(this.#directory) ? readdirSync(this.#directory) : [];
  }

  /** The devices that a name such as tcx-7-ingress speaks of. */
  devices(): number[] {
    return [...new Set(this.names().flatMap((name) => /^\w+-(\d+)/.exec(name)?.slice(1).map(Number) ?? []))];
  }

  has(name: string): boolean {
    return existsSync(this.#path(name));
  }

  info(name: string): LinkInfo | undefined {
    return this.#use(name, (link) => link.info());
  }

  update(name: string, program: BpfProgram): void {
    this.#use(name, (link) => link.update(program));
  }

  /** Pins a new link and closes it. A link that had the name is detached only afterwards. */
  keep(name: string, link: BpfLink): void {
    try {
      mkdirSync(this.#directory, { recursive: true });
      if (!this.has(name)) return link.pin(this.#path(name));
      link.pin(this.#path(name + NEXT));
      this.remove(name);
      renameSync(this.#path(name + NEXT), this.#path(name));
    } finally {
      link.close();
    }
  }

  /** Completes a replacement that a crash cut short. */
  recover(): void {
    for (const waiting of this.names().filter((name) => name.endsWith(NEXT))) {
      const name = waiting.slice(0, -NEXT.length);
      this.remove(name);
      renameSync(this.#path(waiting), this.#path(name));
    }
  }

  /** Detaches first, since the kernel frees an unpinned link only some time later. False if there was no pin. */
  remove(name: string): boolean {
    if (!this.has(name)) return false;
    this.#use(name, (link) => link.detach());
    rmSync(this.#path(name), { force: true });
    return true;
  }

  /** Notes a fact for later runs. An empty directory is the only plain thing that a bpffs holds. */
  mark(name: string): void {
    mkdirSync(this.#path(name), { recursive: true });
  }

  unmark(name: string): void {
    rmSync(this.#path(name), { recursive: true, force: true });
  }

  removeDirectory(): void {
    rmSync(this.#directory, { recursive: true, force: true });
  }

  #path(name: string): string {
    return join(this.#directory, name);
  }

  #use<T>(name: string, action: (link: BpfLink) => T): T | undefined {
    let link: BpfLink;
    try {
      link = addon().openPinnedLink(this.#path(name));
    } catch (error) {
      if (codeOf(error) === 'ENOENT') return undefined;
      throw error;
    }
    try {
      return action(link);
    } finally {
      link.close();
    }
  }
}
