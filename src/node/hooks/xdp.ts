// Attaches the XDP hook as a pinned link.
import { addon, type XdpMode } from '../../native/addon.js';
import { codeOf, messageOf } from '../../support/errors.js';
import type { Program } from './hook.js';
import type { PinDirectory } from '../../dataplane/pins.js';

const MODES: readonly XdpMode[] = ['native', 'generic'];

const pinName = (ifindex: number, mode: XdpMode): string => `xdp-${ifindex}-${mode}`;

export interface XdpOutcome {
  readonly mode: XdpMode | undefined;
  /** Why the first choice failed. */
  readonly failure?: string;
  /** The device has another XDP program, which may be detached without a netlink event. */
  readonly occupied?: boolean;
}

/** An XDP link never displaces another program: the kernel refuses it. */
export class XdpHooks {
  constructor(private readonly pins: PinDirectory) {}

  /** The mode of the device's live hook. */
  modeOf(ifindex: number): XdpMode | undefined {
    return MODES.find((mode) => {
      const name = pinName(ifindex, mode);
      return this.pins.hasLink(name) && this.pins.linkInfo(name)?.ifindex === ifindex;
    });
  }

  /**
   * Attaches in the first mode that works. While the mode changes, tc serves the device.
   * `announce` runs before each attach.
   */
  ensure(
    ifindex: number,
    modes: readonly XdpMode[],
    program: Program,
    announce: (mode: XdpMode) => void,
  ): XdpOutcome {
    let failure: string | undefined;
    for (const mode of modes) {
      const name = pinName(ifindex, mode);
      try {
        if (this.modeOf(ifindex) === mode) {
          if (this.pins.linkInfo(name)?.programId !== program.id) this.pins.updateLink(name, program.handle);
        } else {
          this.remove(ifindex);
          announce(mode);
          this.pins.pinLink(name, addon().attachXdp(program.handle, ifindex, mode));
        }
        return { mode, failure };
      } catch (error) {
        if (codeOf(error) === 'EBUSY' || codeOf(error) === 'EEXIST') {
          return { mode: undefined, failure: 'it has another XDP program', occupied: true };
        }
        failure ??= `${mode} mode was refused (${messageOf(error)})`;
      }
    }
    this.remove(ifindex);
    return { mode: undefined, failure };
  }

  /** Returns true if there was a hook. */
  remove(ifindex: number): boolean {
    return MODES.filter((mode) => this.pins.removeLink(pinName(ifindex, mode))).length > 0;
  }
}
