// Attaches the socket hooks to a cgroup. They translate the node's own TCP connections at connect().
import { statfsSync, statSync } from 'node:fs';
import { addon, type BpfProgram } from '../../native/addon.js';
import { messageOf, OperatorError } from '../../support/errors.js';
import { identify, type Program } from './hook.js';
import type { PinDirectory } from '../../dataplane/pins.js';

const CGROUP2_MAGIC = 0x63677270;

/** In the order of attaching, so that no translated socket ever shows its backend as its peer. */
const ATTACH_TYPES = {
  getpeername4: 'cgroup_inet4_getpeername',
  getpeername6: 'cgroup_inet6_getpeername',
  connect4: 'cgroup_inet4_connect',
  connect6: 'cgroup_inet6_connect',
} as const;

const pinName = (program: string): string => `cgroup-${program}`;

export function cgroupIdOf(directory: string): bigint {
  const fix = 'give --cgroup-root a directory of the cgroup v2 file system, or leave the flag out';
  let type: number;
  try {
    type = statfsSync(directory).type;
  } catch (cause) {
    throw new OperatorError(`cannot open the cgroup ${directory} (${messageOf(cause)})`, fix, { cause });
  }
  if (type !== CGROUP2_MAGIC) throw new OperatorError(`${directory} is not a cgroup v2 directory`, fix);
  return statSync(directory, { bigint: true }).ino;
}

export class SocketHooks {
  readonly #cgroupId: bigint;
  readonly #hooks: readonly { name: string; attachType: string; program: Program }[];

  /** Checks the directory, and attaches nothing yet. */
  constructor(
    private readonly pins: PinDirectory,
    private readonly directory: string,
    program: (name: string) => BpfProgram,
  ) {
    this.#cgroupId = cgroupIdOf(directory);
    this.#hooks = Object.entries(ATTACH_TYPES).map(([name, attachType]) => ({
      name: pinName(name),
      attachType,
      program: identify(program(name)),
    }));
  }

  /** Attaches or updates each hook. Returns the number that were missing. */
  ensure(): number {
    let attached = 0;
    for (const { name, attachType, program } of this.#hooks) {
      const link = this.pins.linkInfo(name);
      if (link?.cgroupId !== this.#cgroupId) {
        this.pins.pinLink(name, addon().attachCgroup(program.handle, this.directory, attachType));
        attached++;
      } else if (link.programId !== program.id) {
        this.pins.updateLink(name, program.handle);
      }
    }
    return attached;
  }
}

export function hasSocketHooks(pins: PinDirectory): boolean {
  return Boolean(pins.linkInfo(pinName('connect4'))?.cgroupId);
}

/** Returns the number of hooks that were removed. */
export function removeSocketHooks(pins: PinDirectory): number {
  const programs = Object.keys(ATTACH_TYPES).reverse();
  return programs.filter((program) => pins.removeLink(pinName(program))).length;
}
