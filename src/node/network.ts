// The agent's interface to the node's network. It turns netlink events and periodic checks into a queue of
// devices whose hooks and map entries need updating.
import type { Settings } from '../config/settings.js';
import type { MapName } from '../dataplane/dataplane.js';
import { DeviceFlag } from '../layout/layout.generated.js';
import type { NodeRecord } from '../kube/records.js';
import type { ServicePlan } from '../model/plan.js';
import type { BpfMap, BpfProgram } from '../native/addon.js';
import { FAMILIES, familyOf } from '../support/address.js';
import { messageOf, OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { pacer } from '../support/pacing.js';
import {
  awaitsNode,
  coversLoopback,
  isLoopback,
  isNodePortAddress,
  servesEveryAddress,
  servesLocalRange,
} from './devices/addresses.js';
import { DeviceHooks, type DeviceStatus, type Repairs } from './hooks/device-hooks.js';
import { Entries } from './devices/entries.js';
import { PinDirectory } from '../dataplane/pins.js';
import { removeSocketHooks, SocketHooks } from './hooks/sockets.js';
import { Channel } from './netlink/channel.js';
import { NETLINK_ROUTE } from './netlink/message.js';
import { bridgePortOf, solicit } from './netlink/neighbours.js';
import { routeTo } from './netlink/routes.js';
import { NetworkView } from './devices/view.js';

export type { DeviceStatus, Repairs };

/** No netlink event reports a detached BPF link, so the hooks are also checked on a timer. */
const CHECK_INTERVAL_MS = 2000;
/** Each check covers every uplink, but only this many pods, in rotation. */
const PODS_PER_CHECK = 128;
/** No event reports another tool's tcx program either, which may keep packets from a hook. A quick check finds it. */
const QUICK_CHECK_INTERVAL_MS = 100;
const PODS_PER_QUICK_CHECK = 32;
/** How long attaching may keep the event loop before it lets other work in. */
const TIME_SLICE_MS = 5;

export interface NodeNetworkOptions {
  readonly settings: Settings;
  readonly log: Logger;
  /** machineAddresses(), nodePortAddresses() or coversLoopback() may have changed. */
  onAddresses(): void;
  /** notReadyReason() has changed. */
  onHooks(): void;
  /** Another tool keeps a device from being served in full. */
  onConflict?(message: string): void;
}

export interface Attachment {
  readonly map: (name: MapName) => BpfMap;
  readonly program: (name: string) => BpfProgram;
  /** Activates the tc hooks of this mode. All other tc hooks then pass packets on unchanged. */
  readonly putInService: (mode: 'tcx' | 'clsact') => Promise<void>;
}

interface Attached {
  readonly entries: Entries;
  readonly hooks: DeviceHooks;
  readonly sockets: SocketHooks | undefined;
}

/** Follows the node's devices and addresses, and once attached keeps their hooks and map entries current. */
export class NodeNetwork {
  readonly repairs: Repairs = { hook: 0, device: 0, netlink: 0 };
  /** Rises whenever a device, its entry or an address may have changed. */
  changes = 0;
  readonly #options: NodeNetworkOptions;
  readonly #view: NetworkView;
  readonly #channel = new Channel(NETLINK_ROUTE);
  #attached: Attached | undefined;
  #timers: NodeJS.Timeout[] = [];
  #closed = true;
  #working = false;
  /** A new pod waits for its hooks, so this work has its own time slice however busy the agent is. */
  readonly #pauseIfDue = pacer(TIME_SLICE_MS);
  readonly #podCursors = { check: 0, quickCheck: 0 };
  /** Addresses of this node's backends, which may be behind veths that are waiting for the CNI. */
  readonly #newBackends = new Set<string>();

  /** New devices go first: a pod may be about to send. */
  readonly #newDevices = new Set<number>();
  readonly #changedDevices = new Set<number>();
  readonly #changedAddresses = new Set<string>();
  readonly #changedRanges = new Set<string>();
  #everythingChanged = false;
  #addressesUnannounced = false;
  #isNodeKnown = false;

  #addressFailure: string | undefined;
  #socketFailure: string | undefined;
  #notReadyReason: string | undefined;

  private constructor(options: NodeNetworkOptions) {
    this.#options = options;
    this.#view = new NetworkView(options.settings, options.log, {
      onPending: () => this.#wake(),
      onDevice: (ifindex) => this.#enqueue(ifindex),
      onAddress: (address) => {
        if (this.#attached) this.#changedAddresses.add(address);
        this.#addressesUnannounced = true;
        // Count the change now: a rule about the address may be analysed before its device has been updated.
        this.changes++;
      },
      onLocalRange: (range) => {
        this.changes++;
        if (this.#attached) this.#changedRanges.add(range);
        this.#wake();
      },
      onEverything: () => {
        this.#everythingChanged = this.#addressesUnannounced = true;
      },
      onOverflow: () => {
        this.repairs.netlink++;
        options.log.warn("netlink overflowed; reading the network's state again");
      },
    });
  }

  /** Attaches nothing, and calls no callback before it has returned. */
  static async start(options: NodeNetworkOptions): Promise<NodeNetwork> {
    const network = new NodeNetwork(options);
    try {
      await network.#view.start();
    } catch (error) {
      network.close();
      throw error;
    }
    network.#closed = false;
    network.setNode(undefined);
    network.#wake();
    return network;
  }

  /** Without loopback and link-local IPv6 addresses. */
  machineAddresses(): string[] {
    return [...this.#view.devices.addresses()].filter((address) => !isLoopback(address));
  }

  setNode(node: Pick<NodeRecord, 'addresses' | 'podCIDRs'> | undefined): void {
    this.#view.setNode(node);
    if (this.#isNodeKnown === (node !== undefined)) return;
    this.#isNodeKnown = node !== undefined;
    this.#everythingChanged = this.#addressesUnannounced = true;
    this.#wake();
  }

  /**
   * The local addresses that --nodeport-addresses selects, or undefined if it selects all.
   * 0.0.0.0 or :: stands for a whole family.
   */
  nodePortAddresses(): string[] | undefined {
    const choice = this.#options.settings.nodePortAddresses;
    const whole = FAMILIES.filter((family) => servesEveryAddress(family, choice, this.#nodeAddresses()));
    if (whole.length === FAMILIES.length) return undefined;
    const single = [...this.#view.devices.addresses()].filter(
      (address) => !whole.includes(familyOf(address)) && this.#isNodePortAddress(address),
    );
    return [...single, ...whole.map((family) => (family === 'IPv4' ? '0.0.0.0' : '::'))];
  }

  coversLoopback(): boolean {
    return coversLoopback(this.#options.settings.nodePortAddresses);
  }

  /** Adopts the pinned hooks, adds those that are missing and removes the rest. Call it once. */
  async attach({ map, program, putInService }: Attachment): Promise<void> {
    const { settings, log } = this.#options;
    const pins = new PinDirectory(settings.pinDir);
    const entries = new Entries(map('devices'), map('local_addresses'), map('local_routes'));
    const [view, channel, repairs] = [this.#view, this.#channel, this.repairs];
    const onConflict = (message: string): void => this.#options.onConflict?.(message);
    const hooks = new DeviceHooks({ view, entries, pins, channel, repairs, log, map, program, onConflict });
    const sockets = settings.cgroupRoot ? new SocketHooks(pins, settings.cgroupRoot, program) : undefined;

    pins.recoverLinks();
    view.flush();
    await view.locateGateways(channel);
    view.flush();
    this.#writeAddresses(entries, new Set([...view.devices.addresses(), ...entries.addresses()]));
    this.#writeRanges(entries, new Set([...view.localRoutes.ranges(), ...entries.localRanges()]));
    if (sockets) attachSockets(sockets);
    else removeSocketHooks(pins);

    const all = new Set([...view.devices.links.keys(), ...entries.devices(), ...pins.linkedDevices()]);
    for (const stage of ['egress', 'ingress', 'switched'] as const) {
      if (stage === 'switched') await putInService(hooks.mode);
      for (const ifindex of all) {
        if (!(await this.#pace())) return;
        await hooks.apply(ifindex, stage);
      }
    }
    if (this.#closed) return;
    hooks.releaseOldPrograms();
    this.#attached = { entries, hooks, sockets };
    this.#notReadyReason = hooks.notReadyReason() ?? this.#addressFailure;
    this.#options.onHooks();
    // Events were not queued during the attach, so check everything again.
    this.#everythingChanged = true;
    this.#wake();
    this.#timers = [
      setInterval(() => void this.#check(), CHECK_INTERVAL_MS),
      setInterval(() => this.#quickCheck(), QUICK_CHECK_INTERVAL_MS),
    ];
  }

  /** A pod becomes an endpoint only after its CNI plugins have finished, so its veth can be hooked now. */
  noteBackends(plan: ServicePlan | undefined): void {
    if (!this.#attached?.hooks.awaitingCni().size) return;
    for (const { listed } of plan?.ports ?? [])
      for (const { address, local } of listed) if (local) this.#newBackends.add(address);
    this.#wake();
  }

  get view(): NetworkView {
    return this.#view;
  }

  /** Whether any hooked device has another tool's tc program. */
  hasForeignPrograms(): boolean {
    return this.#attached?.entries.anyDeviceHas(DeviceFlag.FOREIGN_PROGRAMS) ?? false;
  }

  /** Why Services do not work on this node, if they do not. */
  notReadyReason(): string | undefined {
    return this.#notReadyReason;
  }

  status(): DeviceStatus[] {
    return this.#attached?.hooks.status() ?? [];
  }

  socketHooks(): boolean {
    return this.#attached?.sockets !== undefined && this.#socketFailure === undefined;
  }

  /** Detaches nothing. */
  close(): void {
    this.#closed = true;
    this.#timers.forEach(clearInterval);
    this.#view.close();
    this.#channel.close();
  }

  /** Empty until the Node is known, because --bind-address alone would leave the other family wide open. */
  #nodeAddresses(): readonly string[] {
    return this.#isNodeKnown ? this.#view.nodeAddresses : [];
  }

  #isNodePortAddress(address: string): boolean {
    return isNodePortAddress(address, this.#options.settings.nodePortAddresses, this.#nodeAddresses());
  }

  #enqueue(ifindex: number): void {
    if (!this.#attached) return;
    const isNew = this.#attached.hooks.kindOf(ifindex) === undefined;
    (isNew ? this.#newDevices : this.#changedDevices).add(ifindex);
  }

  #wake(): void {
    if (this.#working || this.#closed) return;
    this.#working = true;
    // Start in the next turn of the event loop, when the rest of a burst of messages has been read.
    setImmediate(() => void this.#work());
  }

  async #work(): Promise<void> {
    while (await this.#pace()) {
      if (this.#newBackends.size > 0) await this.#locateBackends();
      this.#collect();
      const [ifindex] = this.#newDevices.size > 0 ? this.#newDevices : this.#changedDevices;
      if (ifindex === undefined) break;
      this.#newDevices.delete(ifindex);
      this.#changedDevices.delete(ifindex);
      await this.#attached?.hooks.apply(ifindex);
    }
    this.#working = false;
    this.changes++;
    const notReadyReason = this.#attached?.hooks.notReadyReason() ?? this.#addressFailure;
    if (this.#closed || notReadyReason === this.#notReadyReason) return;
    this.#notReadyReason = notReadyReason;
    this.#options.onHooks();
  }

  /** Queues the devices that netlink has reported, and writes changed addresses at once. */
  #collect(): void {
    do {
      this.#view.flush();
      if (!this.#addressesUnannounced) break;
      this.#addressesUnannounced = false;
      // The callback may call setNode(), which can change the addresses again, hence the loop.
      this.#options.onAddresses();
    } while (!this.#closed);
    if (!this.#attached || this.#closed) return;
    const { entries, hooks } = this.#attached;
    const { devices, localRoutes } = this.#view;
    if (this.#everythingChanged) {
      this.#everythingChanged = false;
      this.#addressFailure = undefined;
      for (const ifindex of [...devices.links.keys(), ...hooks.known()]) this.#enqueue(ifindex);
      for (const address of [...devices.addresses(), ...entries.addresses()])
        this.#changedAddresses.add(address);
      for (const range of [...localRoutes.ranges(), ...entries.localRanges()]) this.#changedRanges.add(range);
    }
    this.#writeAddresses(entries, this.#changedAddresses);
    this.#changedAddresses.clear();
    this.#writeRanges(entries, this.#changedRanges);
    this.#changedRanges.clear();
  }

  #writeRanges(entries: Entries, ranges: Iterable<string>): void {
    for (const range of ranges) {
      const servesNodePorts = servesLocalRange(range, this.#options.settings, this.#nodeAddresses());
      try {
        entries.setLocalRange(range, this.#view.localRoutes.has(range) ? { servesNodePorts } : undefined);
      } catch (error) {
        this.#addressFailure = `cannot record the local route ${range}: ${messageOf(error)}`;
      }
    }
  }

  #writeAddresses(entries: Entries, addresses: Iterable<string>): void {
    // A restart attaches before the API server has answered, and must not close the node ports meanwhile.
    const otherwise = awaitsNode(this.#options.settings.nodePortAddresses, this.#nodeAddresses())
      ? undefined
      : false;
    for (const address of addresses) {
      const servesNodePorts = (!isLoopback(address) && this.#isNodePortAddress(address)) || otherwise;
      try {
        entries.setAddress(address, this.#view.devices.findAddress(address) && { servesNodePorts });
      } catch (error) {
        this.#addressFailure = `cannot record the local address ${address}: ${messageOf(error)}`;
      }
    }
  }

  /** Lets other work run when the time slice is used up. Returns false once closed. */
  async #pace(): Promise<boolean> {
    await this.#pauseIfDue();
    return !this.#closed;
  }

  async #locateBackends(): Promise<void> {
    const addresses = [...this.#newBackends];
    this.#newBackends.clear();
    for (const address of addresses) {
      // After a failure, the veth is hooked when its wait for the CNI times out.
      const ifindex = await this.#deviceOf(address).catch(() => undefined);
      if (ifindex === undefined || !this.#attached?.hooks.awaitingCni().has(ifindex)) continue;
      this.#attached.hooks.finishCni(ifindex);
      this.#newDevices.add(ifindex);
    }
  }

  async #deviceOf(address: string): Promise<number | undefined> {
    const route = await routeTo(address);
    if (!route || route.local || this.#attached?.hooks.kindOf(route.ifindex) !== 'bridge')
      return route?.ifindex;
    // Over a veth, the neighbour has answered by the time that the request returns.
    await solicit(this.#channel, route.ifindex, address);
    return bridgePortOf(this.#channel, route.ifindex, address);
  }

  /** The next `podCount` pods in the rotation, and every device that is not a pod's. */
  #nextDevices(hooks: DeviceHooks, round: 'check' | 'quickCheck', podCount: number): number[] {
    const pods: number[] = [];
    const others: number[] = [];
    for (const ifindex of hooks.known()) (hooks.kindOf(ifindex) === 'pod' ? pods : others).push(ifindex);
    const start = this.#podCursors[round] < pods.length ? this.#podCursors[round] : 0;
    this.#podCursors[round] = start + podCount;
    return [...others, ...pods.slice(start, start + podCount)];
  }

  #quickCheck(): void {
    if (!this.#attached) return;
    const { hooks } = this.#attached;
    for (const ifindex of [
      ...hooks.awaitingCni(),
      ...this.#nextDevices(hooks, 'quickCheck', PODS_PER_QUICK_CHECK),
    ])
      if (!hooks.isUnchanged(ifindex)) this.#enqueue(ifindex);
    if (this.#changedDevices.size > 0) this.#wake();
  }

  async #check(): Promise<void> {
    if (!this.#attached) return;
    const { hooks, sockets } = this.#attached;
    for (const ifindex of this.#nextDevices(hooks, 'check', PODS_PER_CHECK))
      if (!hooks.isIntact(ifindex)) this.#enqueue(ifindex);

    if (sockets) this.#checkSockets(sockets);
    if (this.#addressFailure) this.#everythingChanged = true;
    if (this.#changedDevices.size > 0 || this.#everythingChanged) this.#wake();
    await this.#view.locateGateways(this.#channel).catch((error: unknown) => {
      this.#options.log.debug(`cannot ask a bridge for its gateway: ${messageOf(error)}`);
    });
  }

  /** Losing the socket hooks does not make the node unready, since tc then serves the node's TCP. */
  #checkSockets(sockets: SocketHooks): void {
    const { log } = this.#options;
    try {
      const restored = sockets.ensure();
      this.repairs.hook += restored;
      this.#socketFailure = undefined;
      if (restored > 0) log.warn({ restored }, 'restored socket hooks that were removed');
    } catch (error) {
      if (this.#socketFailure !== messageOf(error))
        log.warn(`cannot restore the socket hooks: ${messageOf(error)}`);
      this.#socketFailure = messageOf(error);
    }
  }
}

function attachSockets(sockets: SocketHooks): void {
  try {
    sockets.ensure();
  } catch (cause) {
    throw new OperatorError(
      `cannot attach the socket hooks (${messageOf(cause)})`,
      'check that no parent of --cgroup-root has an exclusive program, or leave the flag out',
      { cause },
    );
  }
}
