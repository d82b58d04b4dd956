// Keeps each device's tc hooks, XDP hook and entry in the `devices` map in line with its hook config.
import type { MapName } from '../../dataplane/dataplane.js';
import type { BpfMap, BpfProgram, Direction, XdpMode } from '../../native/addon.js';
import { codeOf, messageOf, OperatorError } from '../../support/errors.js';
import type { Logger } from '../../support/log.js';
import type { DeviceKind } from '../devices/classify.js';
import { encodeDevice, type Entries } from '../devices/entries.js';
import { bandwidthFilter, cniWaitMs } from './bandwidth.js';
import { ClsactHooks } from './clsact.js';
import { MoveToFront } from './move-to-front.js';
import {
  DIRECTIONS,
  identify,
  LAYOUT_1_ATTACH_POINT,
  type Conflict,
  type Program,
  type TcHooks,
} from './hook.js';
import { ForeignPrograms, type ForeignTc } from './foreign-programs.js';
import type { PinDirectory } from '../../dataplane/pins.js';
import { kernelHasTcx, TcxHooks, usesTcx } from './tcx.js';
import { XdpHooks, type XdpOutcome } from './xdp.js';
import type { Channel } from '../netlink/channel.js';
import { replaceIngressQdisc, type Filter } from '../netlink/traffic-control.js';
import { hookConfigOf, type HookConfig } from '../devices/hook-config.js';
import type { NetworkView } from '../devices/view.js';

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
  /** Why the device lacks its map entry or a tc hook. */
  readonly error?: string;
  /** Why an attached hook may not run. */
  readonly conflict?: Conflict;
  /** The device is a new pod's veth, which gets its hooks after a wait for the CNI. */
  readonly awaitsCni?: boolean;
  /** The source addresses for SNAT on the device. */
  readonly sources: readonly string[];
}

/** Counts of repairs, by cause. */
export interface Repairs {
  /** Hooks that someone removed. */
  hook: number;
  /** Uplinks that came back as a new device. */
  device: number;
  /** Overflows of a netlink socket. */
  netlink: number;
}

interface State {
  config: HookConfig;
  /** Both tc hooks were attached at the last update. */
  hooked: boolean;
  /** The time until which a pod's veth waits for the CNI. */
  cniDeadline: number;
  foreignTc: ForeignTc;
  conflict?: Conflict;
  error?: string;
  xdp?: XdpOutcome;
  /**
   * The conditions of the last XDP attempt.
   * A NIC may reset its link at each attempt, so a failed one is not repeated.
   */
  xdpAttempt?: string;
}

export interface DeviceHooksOptions {
  readonly view: NetworkView;
  readonly entries: Entries;
  readonly pins: PinDirectory;
  readonly channel: Channel;
  readonly repairs: Repairs;
  readonly log: Logger;
  readonly map: (name: MapName) => BpfMap;
  readonly program: (name: string) => BpfProgram;
  /** Another tool keeps a device from being served in full. */
  readonly onConflict: (message: string) => void;
}

/**
 * The first attach takes all devices through `egress`, then `ingress`, then puts the hooks in service, and
 * ends with `switched`. That last stage is like any later `update`, but also removes the hooks of layout 1.
 */
export type Stage = 'egress' | 'ingress' | 'switched' | 'update';

/** Updates one device at a time: first its map entry, then egress, ingress and XDP. */
export class DeviceHooks {
  readonly #options: DeviceHooksOptions;
  readonly #programs: Readonly<Record<Direction, Program>>;
  readonly #xdpProgram: Program | undefined;
  readonly #clsact: ClsactHooks;
  readonly #mover: MoveToFront;
  readonly #foreign: ForeignPrograms;
  readonly #tc: TcHooks;
  readonly #unusedTc: TcHooks;
  readonly #xdp: XdpHooks;
  readonly #states = new Map<number, State>();
  readonly #awaitingCni = new Set<number>();
  readonly #uplinksByName = new Map<string, number>();

  constructor(options: DeviceHooksOptions) {
    const { view, pins, channel, map, program } = options;
    this.#options = options;
    this.#programs = { ingress: identify(program('ingress')), egress: identify(program('egress')) };
    this.#xdpProgram = view.settings.xdp === 'off' ? undefined : identify(program('xdp_ingress'));
    this.#clsact = new ClsactHooks(pins, channel, (ifindex) => view.devices.qdiscsOf(ifindex).ingress);
    const tcx = new TcxHooks(pins);
    [this.#tc, this.#unusedTc] = usesTcx(view.settings.tcAttach) ? [tcx, this.#clsact] : [this.#clsact, tcx];
    this.#mover = new MoveToFront(map, program);
    this.#foreign = new ForeignPrograms({
      view,
      mode: this.#tc.mode,
      tcx: kernelHasTcx() ? tcx : undefined,
      clsact: this.#clsact,
      mover: this.#mover,
      programs: this.#programs,
    });
    this.#xdp = new XdpHooks(pins);
  }

  get mode(): TcHooks['mode'] {
    return this.#tc.mode;
  }

  known(): Iterable<number> {
    return this.#states.keys();
  }

  kindOf(ifindex: number): DeviceKind | undefined {
    return this.#states.get(ifindex)?.config.kind;
  }

  status(): DeviceStatus[] {
    return [...this.#states.values()].map(({ config, hooked, error, conflict, xdp }) => ({
      name: config.link.name,
      ifindex: config.link.ifindex,
      kind: config.kind,
      why: config.why,
      tc: hooked ? this.#tc.mode : 'none',
      xdp: xdp?.mode ?? 'off',
      xdpReason: xdp?.failure ?? config.xdp.reason,
      error,
      conflict,
      awaitsCni: this.#awaitingCni.has(config.link.ifindex) || undefined,
      sources: Object.values(config.sources).filter((source) => source !== undefined),
    }));
  }

  notReadyReason(): string | undefined {
    for (const { config, error } of this.#states.values()) {
      if (error && config.essential) return `cannot hook ${config.link.name}: ${error}`;
    }
    return undefined;
  }

  /** The veths of new pods that have no hooks yet. */
  awaitingCni(): ReadonlySet<number> {
    return this.#awaitingCni;
  }

  /** Ends a veth's wait, so that the next apply() hooks it. */
  finishCni(ifindex: number): void {
    const state = this.#states.get(ifindex);
    if (state) state.cniDeadline = 0;
  }

  /** Call it once every device has been through the first attach. */
  releaseOldPrograms(): void {
    this.#mover.releaseOldHook();
  }

  /**
   * A cheap check, to run more often than isIntact().
   * False if the tcx chain changed or the wait for the CNI is over.
   */
  isUnchanged(ifindex: number): boolean {
    const state = this.#states.get(ifindex);
    if (!state || state.config.kind === 'ignored') return true;
    if (this.#awaitingCni.has(ifindex)) return performance.now() < state.cniDeadline;
    return !this.#foreign.haveChanged(ifindex);
  }

  /** False when apply() has something to do that no netlink event reports. */
  isIntact(ifindex: number): boolean {
    const state = this.#states.get(ifindex);
    if (state?.error || state?.conflict || state?.xdp?.occupied) return false;
    if (!state?.hooked) return true;
    try {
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
    const filters = await this.#clsact.filtersOf(ifindex).catch(() => undefined);
    const link = view.devices.links.get(ifindex);
    const before = this.#states.get(ifindex)?.config;
    const state = link && this.#updateState(hookConfigOf(link, view), stage);
    if (!state) this.#states.delete(ifindex);
    this.#awaitingCni.delete(ifindex);
    try {
      if (stage === 'switched') this.#removeLayout1(ifindex);
      if (!state?.config.hooked) {
        this.#unhook(ifindex, state, filters);
        // After a move to tcx the empty qdisc stays, because removing one drops packets for a moment.
        await this.#clsact.releaseQdisc(ifindex);
      } else if (this.#mustAwaitCni(state, filters ?? [])) {
        this.#awaitingCni.add(ifindex);
        this.#setForeignTc(state, 'programs');
      } else {
        this.#hook(state, await this.#replaceBandwidthQdisc(state.config, filters), stage);
      }
      if (state) state.error = undefined;
      // The device has changed its bridge, or is gone.
      if (before && before.routed.ifindex !== state?.config.routed.ifindex) {
        for (const config of state ? [before, state.config] : [before]) this.#writeRelatives(config);
      }
    } catch (cause) {
      const error = messageOf(cause);
      // ENODEV: the device has just gone, and netlink is about to say so.
      if (error !== state?.error && codeOf(cause) !== 'ENODEV') {
        log.warn({ device: link?.name ?? ifindex }, `cannot update a device's hooks: ${error}`);
        if (link && cause instanceof OperatorError)
          this.#options.onConflict(`cannot hook ${link.name}: ${error}`);
      }
      if (state) state.error = error;
    }
  }

  #mustAwaitCni({ config, cniDeadline }: State, filters: readonly Filter[]): boolean {
    const { devices } = this.#options.view;
    return (
      this.#tc.mode === 'clsact' &&
      config.kind === 'pod' &&
      performance.now() < cniDeadline &&
      devices.qdiscsOf(config.link.ifindex).ingress !== 'clsact' &&
      !bandwidthFilter(filters, devices)
    );
  }

  /**
   * Moves the bandwidth plugin's filter to a clsact qdisc, at a priority after the hook's.
   * Returns the new filters.
   */
  async #replaceBandwidthQdisc(
    { kind, link }: HookConfig,
    filters: Filter[] | undefined,
  ): Promise<Filter[] | undefined> {
    const { devices } = this.#options.view;
    const blocksClsact = this.#tc.mode === 'clsact' && devices.qdiscsOf(link.ifindex).ingress === 'ingress';
    const found = blocksClsact && kind === 'pod' ? bandwidthFilter(filters ?? [], devices) : undefined;
    if (!found) return filters;
    const moved = { ...found, priority: 2 };
    await replaceIngressQdisc(link.ifindex, moved);
    // Update the view now; netlink is about to report the same.
    devices.setQdisc(link.ifindex, 'ingress', 'clsact', true);
    return [moved];
  }

  /**
   * The devices that share this one's packets.
   * A route names a bridge or an ipvlan, while the hooks are on its ports or parent.
   */
  #relativesOf({ kind, link, routed }: HookConfig): number[] {
    const { devices } = this.#options.view;
    if (kind === 'bridge') return [...devices.portsOf(link.ifindex)];
    if (kind === 'stacked') return [link.peer];
    const stacked = devices
      .dependentsOf(link.ifindex)
      .filter(({ ifindex }) => this.kindOf(ifindex) === 'stacked');
    return [...stacked, ...(routed === link ? [] : [routed])].map(({ ifindex }) => ifindex);
  }

  #writeEntry({ config, foreignTc }: State, xdp = this.#xdp.modeOf(config.link.ifindex)): void {
    const foreignPrograms =
      foreignTc === 'programs' ||
      this.#relativesOf(config).some((relative) => this.#states.get(relative)?.foreignTc === 'programs');
    const entry = encodeDevice(config, { xdp, foreignPrograms, shaped: foreignTc === 'shaping' });
    this.#options.entries.setDevice(config.link.ifindex, entry);
  }

  #writeRelatives(config: HookConfig): void {
    for (const relative of this.#relativesOf(config)) {
      const state = this.#states.get(relative);
      if (state) this.#writeEntry(state);
    }
  }

  #setForeignTc(state: State, foreignTc: ForeignTc): void {
    const hasChanged = state.foreignTc !== foreignTc;
    state.foreignTc = foreignTc;
    this.#writeEntry(state);
    if (hasChanged) this.#writeRelatives(state.config);
  }

  #removeLayout1(ifindex: number): void {
    for (const direction of DIRECTIONS.toReversed()) {
      for (const hooks of [this.#tc, this.#unusedTc]) hooks.remove(ifindex, direction, LAYOUT_1_ATTACH_POINT);
    }
  }

  #updateState(config: HookConfig, stage: Stage): State {
    const { ifindex, name } = config.link;
    // The CNI is assumed to have finished with every device that exists when the agent starts.
    const cniDeadline = stage === 'update' ? performance.now() + cniWaitMs(this.#options.view.devices) : 0;
    const state = this.#states.get(ifindex) ?? { config, hooked: false, cniDeadline, foreignTc: 'none' };
    if (!this.#states.has(ifindex) || state.config.kind !== config.kind) {
      const level = config.kind === 'uplink' ? 'info' : 'debug';
      this.#options.log[level]({ device: name, kind: config.kind, why: config.why }, 'found a device');
    }
    state.config = config;
    this.#states.set(ifindex, state);
    if (config.kind === 'uplink') this.#rememberUplink(name, ifindex);
    return state;
  }

  #rememberUplink(name: string, ifindex: number): void {
    if ((this.#uplinksByName.get(name) ?? ifindex) !== ifindex) this.#options.repairs.device++;
    this.#uplinksByName.delete(name);
    this.#uplinksByName.set(name, ifindex);
    const [oldest = ''] = this.#uplinksByName.keys();
    if (this.#uplinksByName.size > REMEMBERED_UPLINKS) this.#uplinksByName.delete(oldest);
  }

  #hook(state: State, filters: readonly Filter[] | undefined, stage: Stage): void {
    const { config } = state;
    const { ifindex } = config.link;
    const foreignTc = this.#foreign.foreignTcOf(ifindex, filters);
    const wasHooked = state.hooked;
    // A hook needs its map entry first. But flows may rely on the hooks only once they are attached, so the
    // flag for foreign programs may be set now, and is cleared only afterwards.
    if (foreignTc === 'programs') this.#setForeignTc(state, foreignTc);
    else this.#writeEntry(state);

    state.hooked = false;
    try {
      for (const direction of stage === 'egress' ? (['egress'] as const) : DIRECTIONS) {
        this.#clsact.recover(ifindex, direction, filters ?? []);
        if (!this.#tc.ensure(ifindex, direction, this.#programs[direction])) continue;
        if (wasHooked) this.#countRepair(config, direction);
        // The filters were read before this hook was added.
        // Netlink reports the new filter, which causes another update.
        if (this.#tc.mode === 'clsact') filters = undefined;
      }
    } catch (error) {
      this.#setForeignTc(state, 'programs');
      throw error;
    }
    state.hooked = stage !== 'egress';
    if (stage === 'egress' || stage === 'ingress') return this.#setForeignTc(state, foreignTc);
    for (const direction of DIRECTIONS) this.#unusedTc.remove(ifindex, direction);
    this.#setConflict(state, this.#foreign.getInFront(config.link, filters ?? []));
    this.#hookXdp(state, (mode) => this.#writeEntry(state, mode));
    this.#setForeignTc(state, state.conflict ? 'programs' : foreignTc);
  }

  #setConflict(state: State, conflict: Conflict | undefined): void {
    if (conflict && conflict.problem !== state.conflict?.problem) {
      const message = `${conflict.problem}; ${conflict.fix}`;
      this.#options.log.warn({ device: state.config.link.name }, message);
      this.#options.onConflict(message);
    }
    state.conflict = conflict;
  }

  #hookXdp(state: State, announce: (mode: XdpMode) => void): void {
    const { config, xdp: before } = state;
    const { ifindex, name, mtu, up } = config.link;
    if (!this.#xdpProgram) {
      this.#xdp.remove(ifindex);
      return;
    }
    const lost = before?.mode !== undefined && this.#xdp.modeOf(ifindex) !== before.mode;
    const attempt = `${config.xdp.modes.join()} ${mtu} ${up}`;
    if (attempt === state.xdpAttempt && !lost && !before?.occupied) return;
    if (lost) this.#countRepair(config, 'xdp');
    state.xdpAttempt = attempt;
    state.xdp = this.#xdp.ensure(ifindex, config.xdp.modes, this.#xdpProgram, announce);
    const { mode = 'off', failure } = state.xdp;
    if (failure && failure !== before?.failure)
      this.#options.log.warn({ device: name, xdp: mode }, `XDP falls back: ${failure}`);
  }

  #countRepair(config: HookConfig, hook: string): void {
    this.#options.repairs.hook++;
    this.#options.log.warn({ device: config.link.name, hook }, 'restored a hook that was removed');
  }

  #unhook(ifindex: number, state: State | undefined, filters: readonly Filter[] | undefined): void {
    if (state)
      Object.assign(state, { hooked: false, conflict: undefined, xdp: undefined, xdpAttempt: undefined });
    this.#xdp.remove(ifindex);
    for (const direction of DIRECTIONS.toReversed()) {
      for (const hooks of [this.#tc, this.#unusedTc]) hooks.remove(ifindex, direction);
    }
    if (state && state.config.kind !== 'ignored')
      return this.#setForeignTc(state, this.#foreign.foreignTcOf(ifindex, filters));
    this.#foreign.forget(ifindex);
    this.#options.entries.setDevice(ifindex, undefined);
  }
}
