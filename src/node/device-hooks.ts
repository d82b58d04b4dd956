import type { BpfProgram, Direction, XdpMode } from '../native/addon.js';
import { codeOf, messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import type { DeviceKind } from './classify.js';
import { encodeDevice, type Entries } from './entries.js';
import { ClsactHooks } from './hooks/clsact.js';
import { DIRECTIONS, identify, LAYOUT_1_SEAT, type Program, type TcHooks } from './hooks/hook.js';
import type { Pins } from './hooks/pins.js';
import { kernelHasTcx, TcxHooks, usesTcx } from './hooks/tcx.js';
import { XdpHooks, type XdpOutcome } from './hooks/xdp.js';
import type { Channel } from './netlink/channel.js';
import { planDevice, type DevicePlan } from './plan.js';
import type { NetworkView } from './view.js';

/** How many uplinks' names are remembered in order to notice one that comes back. */
const REMEMBERED_UPLINKS = 1024;

export interface DeviceStatus {
  readonly name: string;
  readonly ifindex: number;
  readonly kind: DeviceKind;
  readonly why: string;
  readonly tc: 'tcx' | 'clsact' | 'none';
  readonly xdp: XdpMode | 'off';
  /** Why the device has less XDP than --xdp asks for. */
  readonly xdpReason?: string;
  /** Why it lacks its entry or a tc hook. */
  readonly error?: string;
  /** What SNAT uses on it. */
  readonly sources: readonly string[];
}

/** Counts of what was put right. */
export interface Repairs {
  /** Hooks that someone removed. */
  hook: number;
  /** Uplinks that came back as a new device. */
  device: number;
  /** Overflows of a netlink socket. */
  netlink: number;
}

interface State {
  plan: DevicePlan;
  /** Both tc hooks were there at the last look. */
  hooked: boolean;
  foreignTcx?: boolean;
  error?: string;
  xdp?: XdpOutcome;
  /** The conditions of the last XDP attempt. A NIC may reset its link at each, so a refusal is not repeated. */
  xdpAttempt?: string;
}

export interface DeviceHooksOptions {
  readonly view: NetworkView;
  readonly entries: Entries;
  readonly pins: Pins;
  readonly channel: Channel;
  readonly repairs: Repairs;
  readonly log: Logger;
  readonly program: (name: string) => BpfProgram;
}

/**
 * A first attach takes all devices through each stage in turn, and puts the hooks in service before the last.
 * That one is like any later update, and also removes the hooks of layout 1.
 */
export type Stage = 'egress' | 'ingress' | 'switched' | 'update';

/** Brings one device at a time in line with its plan: its entry, then egress, ingress and XDP. */
export class DeviceHooks {
  readonly #options: DeviceHooksOptions;
  readonly #programs: Readonly<Record<Direction, Program>>;
  readonly #xdpProgram: Program | undefined;
  readonly #clsact: ClsactHooks;
  /** Undefined on a kernel without tcx. */
  readonly #tcx: TcxHooks | undefined;
  readonly #tc: TcHooks;
  readonly #unusedTc: TcHooks;
  readonly #xdp: XdpHooks;
  readonly #states = new Map<number, State>();
  readonly #uplinksByName = new Map<string, number>();

  constructor(options: DeviceHooksOptions) {
    const { view, pins, channel, program } = options;
    this.#options = options;
    this.#programs = { ingress: identify(program('ingress')), egress: identify(program('egress')) };
    this.#xdpProgram = view.settings.xdp === 'off' ? undefined : identify(program('xdp_ingress'));
    this.#clsact = new ClsactHooks(pins, channel, (ifindex) => view.devices.qdiscsOf(ifindex).ingress);
    const tcx = new TcxHooks(pins);
    [this.#tc, this.#unusedTc] = usesTcx(view.settings.tcAttach) ? [tcx, this.#clsact] : [this.#clsact, tcx];
    this.#tcx = kernelHasTcx() ? tcx : undefined;
    this.#xdp = new XdpHooks(pins);
  }

  get mode(): TcHooks['mode'] {
    return this.#tc.mode;
  }

  known(): Iterable<number> {
    return this.#states.keys();
  }

  kindOf(ifindex: number): DeviceKind | undefined {
    return this.#states.get(ifindex)?.plan.kind;
  }

  status(): DeviceStatus[] {
    return [...this.#states.values()].map(({ plan, hooked, error, xdp }) => ({
      name: plan.link.name,
      ifindex: plan.link.ifindex,
      kind: plan.kind,
      why: plan.why,
      tc: hooked ? this.#tc.mode : 'none',
      xdp: xdp?.mode ?? 'off',
      xdpReason: xdp?.failure ?? plan.xdp.reason,
      error,
      sources: Object.values(plan.sources).filter((source) => source !== undefined),
    }));
  }

  obstacle(): string | undefined {
    for (const { plan, error } of this.#states.values()) {
      if (error && plan.essential) return `cannot hook ${plan.link.name}: ${error}`;
    }
    return undefined;
  }

  /** False when apply() has something to do that no netlink event tells of. */
  isIntact(ifindex: number): boolean {
    const state = this.#states.get(ifindex);
    if (state?.error || state?.xdp?.occupied) return false;
    if (!state?.hooked) return true;
    try {
      if (this.#hasForeignTcx(ifindex) !== state.foreignTcx) return false;
      if (state.xdp?.mode && this.#xdp.modeOf(ifindex) !== state.xdp.mode) return false;
      return DIRECTIONS.every((direction) =>
        this.#tc.isAttached(ifindex, direction, this.#programs[direction]),
      );
    } catch {
      return false;
    }
  }

  /** Never rejects: a failure goes into the device's status. */
  async apply(ifindex: number, stage: Stage = 'update'): Promise<void> {
    const { view, log } = this.#options;
    // A failed look counts as a filter, which only costs speed.
    const foreignFilters = await this.#clsact.hasForeignFilters(ifindex).catch(() => true);
    const link = view.devices.links.get(ifindex);
    const state = link && this.#replan(planDevice(link, view));
    if (!state) this.#states.delete(ifindex);
    try {
      if (stage === 'switched') this.#removeLayout1(ifindex);
      if (state?.plan.hooked) this.#hook(state, foreignFilters, stage);
      else this.#unhook(ifindex, state);
      // After a move to tcx the empty qdisc stays, because removing one drops packets for a moment.
      if (!state?.plan.hooked) await this.#clsact.releaseQdisc(ifindex);
      if (state) state.error = undefined;
    } catch (cause) {
      const error = messageOf(cause);
      // ENODEV: the device has just gone, and netlink is about to say so.
      if (error !== state?.error && codeOf(cause) !== 'ENODEV') {
        log.warn({ device: link?.name ?? ifindex }, `cannot update a device's hooks: ${error}`);
      }
      if (state) state.error = error;
    }
  }

  #removeLayout1(ifindex: number): void {
    for (const direction of DIRECTIONS.toReversed()) {
      for (const hooks of [this.#tc, this.#unusedTc]) hooks.remove(ifindex, direction, LAYOUT_1_SEAT);
    }
  }

  #hasForeignTcx(ifindex: number): boolean {
    return DIRECTIONS.some((direction) =>
      this.#tcx?.hasForeignPrograms(ifindex, direction, this.#programs[direction]),
    );
  }

  #replan(plan: DevicePlan): State {
    const { ifindex, name } = plan.link;
    const state = this.#states.get(ifindex) ?? { plan, hooked: false };
    if (!this.#states.has(ifindex) || state.plan.kind !== plan.kind) {
      const level = plan.kind === 'uplink' ? 'info' : 'debug';
      this.#options.log[level]({ device: name, kind: plan.kind, why: plan.why }, 'found a device');
    }
    state.plan = plan;
    this.#states.set(ifindex, state);
    if (plan.kind === 'uplink') this.#rememberUplink(name, ifindex);
    return state;
  }

  #rememberUplink(name: string, ifindex: number): void {
    if ((this.#uplinksByName.get(name) ?? ifindex) !== ifindex) this.#options.repairs.device++;
    this.#uplinksByName.delete(name);
    this.#uplinksByName.set(name, ifindex);
    const [oldest = ''] = this.#uplinksByName.keys();
    if (this.#uplinksByName.size > REMEMBERED_UPLINKS) this.#uplinksByName.delete(oldest);
  }

  #hook(state: State, foreignFilters: boolean, stage: Stage): void {
    const { plan } = state;
    const { ifindex } = plan.link;
    state.foreignTcx = this.#hasForeignTcx(ifindex);
    const foreignPrograms = foreignFilters || state.foreignTcx;
    const writeEntry = (xdp: XdpMode | undefined): void =>
      this.#options.entries.setDevice(ifindex, encodeDevice(plan, { xdp, foreignPrograms }));
    writeEntry(this.#xdp.modeOf(ifindex));

    const wasHooked = state.hooked;
    state.hooked = false;
    for (const direction of stage === 'egress' ? (['egress'] as const) : DIRECTIONS) {
      if (this.#tc.ensure(ifindex, direction, this.#programs[direction]) && wasHooked)
        this.#countRepair(plan, direction);
    }
    state.hooked = stage !== 'egress';
    if (stage === 'egress' || stage === 'ingress') return;
    for (const direction of DIRECTIONS) this.#unusedTc.remove(ifindex, direction);
    this.#hookXdp(state, writeEntry);
    writeEntry(state.xdp?.mode);
  }

  #hookXdp(state: State, announce: (mode: XdpMode) => void): void {
    const { plan, xdp: before } = state;
    const { ifindex, name, mtu, up } = plan.link;
    if (!this.#xdpProgram) {
      this.#xdp.remove(ifindex);
      return;
    }
    const lost = before?.mode !== undefined && this.#xdp.modeOf(ifindex) !== before.mode;
    const attempt = `${plan.xdp.modes.join()} ${mtu} ${up}`;
    if (attempt === state.xdpAttempt && !lost && !before?.occupied) return;
    if (lost) this.#countRepair(plan, 'xdp');
    state.xdpAttempt = attempt;
    state.xdp = this.#xdp.ensure(ifindex, plan.xdp.modes, this.#xdpProgram, announce);
    const { mode = 'off', failure } = state.xdp;
    if (failure && failure !== before?.failure)
      this.#options.log.warn({ device: name, xdp: mode }, `XDP falls back: ${failure}`);
  }

  #countRepair(plan: DevicePlan, hook: string): void {
    this.#options.repairs.hook++;
    this.#options.log.warn({ device: plan.link.name, hook }, 'restored a hook that was removed');
  }

  #unhook(ifindex: number, state: State | undefined): void {
    if (state) Object.assign(state, { hooked: false, xdp: undefined, xdpAttempt: undefined });
    this.#xdp.remove(ifindex);
    for (const direction of DIRECTIONS.toReversed()) {
      for (const hooks of [this.#tc, this.#unusedTc]) hooks.remove(ifindex, direction);
    }
    const entry = state && encodeDevice(state.plan, { xdp: undefined, foreignPrograms: false });
    this.#options.entries.setDevice(ifindex, entry);
  }
}
