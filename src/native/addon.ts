// The typed boundary of native/. Every call is synchronous, except those that return a promise.
import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';
import { messageOf, OperatorError } from '../support/errors.js';

/** A refusal by the kernel or libbpf. A bad argument throws a TypeError or a RangeError instead. */
export interface NativeError extends Error {
  /** The errno name, such as ENOENT. */
  readonly code: string;
  /** Positive, as in C. */
  readonly errno: number;
  /** The end of what libbpf printed, the verifier's log included. Empty where it printed nothing. */
  readonly log: string;
}

/** Lives until close(), whatever the garbage collector does. Closing twice is harmless; other use then throws EBADF. */
export interface Handle {
  close(): void;
}

export interface Pinnable extends Handle {
  /** For maps whose values are maps or programs. The handle still owns it. */
  readonly fd: number;
  /** Throws EEXIST if the path is taken. To unpin, unlink the path; to replace atomically, rename over it. */
  pin(path: string): void;
}

export interface MapDefinition {
  /** The kernel keeps the first 15 characters. */
  readonly name: string;
  /** As bpftool spells it: hash, lru_hash, percpu_array, lpm_trie, ringbuf. */
  readonly type: string;
  readonly keySize: number;
  readonly valueSize: number;
  readonly maxEntries: number;
  readonly flags: number;
}

export interface MapInfo extends MapDefinition {
  readonly id: number;
  /** The length of one value in a Buffer: valueSize, or in a per-CPU map that rounded up to 8, times possibleCpus(). */
  readonly valueBytes: number;
}

/** A batch stops at its first failure: the entries before `count` are done, and entry `count` failed with `error`. */
export interface BatchResult {
  readonly count: number;
  readonly error?: NativeError;
}

/** Every Buffer holds exactly one key or value, or in a batch a whole number of them, end to end. */
export interface BpfMap extends Pinnable {
  info(): MapInfo;
  /** The bytes of kernel memory that the map takes. Before Linux 6.4 this is an estimate for a full map. */
  memlock(): number;
  lookup(key: Buffer): Buffer | undefined;
  update(key: Buffer, value: Buffer): void;
  /**
   * Writes a slot of an array of maps. The kernel then waits until no program still uses the map that was there,
   * which takes milliseconds, so this runs on a worker thread.
   */
  setInnerMap(slot: number, inner: BpfMap): Promise<void>;
  /** Another handle of the same map. */
  duplicate(): BpfMap;
  /** False if the key was absent. */
  delete(key: Buffer): boolean;
  /** The first key, or the one after `key`. A hash map starts over when `key` is absent. */
  nextKey(key?: Buffer): Buffer | undefined;
  updateBatch(keys: Buffer, values: Buffer): BatchResult;
  /** An absent key stops the batch with ENOENT. */
  deleteBatch(keys: Buffer): BatchResult;
  /**
   * Fills the two Buffers with the next `count` entries. Pass the cursor back until there is none.
   * Leave room for 64 entries or more: a hash bucket that does not fit throws ENOSPC.
   */
  lookupBatch(keys: Buffer, values: Buffer, cursor?: Buffer): { count: number; cursor?: Buffer };
}

export interface ProgramInfo {
  readonly id: number;
  /** The first 15 characters. */
  readonly name: string;
  /** As bpftool spells it: sched_cls, xdp, cgroup_sock_addr, syscall. */
  readonly type: string;
  readonly verifiedInstructions: number;
  readonly mapIds: readonly number[];
}

export interface TestRun {
  /** The frame, for tc and XDP programs. */
  readonly data?: Buffer;
  /** A struct __sk_buff or xdp_md, or the argument of a syscall program. It is left unchanged. */
  readonly context?: Buffer;
  readonly repeat?: number;
  /** BPF_F_TEST_ bits. */
  readonly flags?: number;
}

export interface TestRunResult {
  /** Signed, so TCX_NEXT is -1. */
  readonly retval: number;
  /** The mean of the repeats. */
  readonly durationNs: number;
  readonly data: Buffer;
  /** The context after the run. Empty if none was given. */
  readonly context: Buffer;
}

export interface BpfProgram extends Pinnable {
  info(): ProgramInfo;
  testRun(run: TestRun): TestRunResult;
}

export interface LinkInfo {
  readonly id: number;
  readonly type: 'tcx' | 'xdp' | 'cgroup' | 'other';
  readonly programId: number;
  /** The device of a tcx or XDP link. 0 once the link is detached or its device is gone. */
  readonly ifindex: number;
  /** The inode number of a cgroup link's directory. 0 once the link is detached or its cgroup is gone. */
  readonly cgroupId: bigint;
}

/** The program stays attached while the link is open or pinned. */
export interface BpfLink extends Pinnable {
  info(): LinkInfo;
  /** Swaps the program atomically. */
  update(program: BpfProgram): void;
  /** Detaches at once, even though pins or other handles remain. */
  detach(): void;
}

export interface ProgramDefinition {
  readonly name: string;
  readonly type: string;
}

/** An ELF file: adjust it, load it, take its maps and programs, close it. An unknown name throws ENOENT. */
export interface BpfObject extends Handle {
  /** Names are in full. Global data goes by its section's name, such as .rodata. */
  maps(): MapDefinition[];
  programs(): ProgramDefinition[];
  setMaxEntries(map: string, maxEntries: number): void;
  /** Uses `existing` in place of a new map. The caller checks that their layouts agree. */
  reuseMap(map: string, existing: BpfMap): void;
  /** Uses `model` as the template of a map-in-map's inner maps. It must stay open until the load has ended. */
  shapeInnerMaps(map: string, model: BpfMap): void;
  setInitialValue(map: string, value: Buffer): void;
  setAutoload(program: string, autoload: boolean): void;
  /** Runs the verifier on a worker thread. Until it settles, every other method throws EBUSY, and close() is deferred. */
  load(): Promise<void>;
  /** A new handle, which outlives the object. */
  map(name: string): BpfMap;
  /** A new handle, which outlives the object. */
  program(name: string): BpfProgram;
}

export type Direction = 'ingress' | 'egress';
export type XdpMode = 'native' | 'generic';

/** One cls_bpf filter on a device's clsact qdisc. */
export interface FilterSlot {
  readonly ifindex: number;
  readonly direction: Direction;
  readonly handle: number;
  readonly priority: number;
}

export interface NetlinkOptions {
  /** NETLINK_ROUTE is 0 and NETLINK_NETFILTER is 12. */
  readonly protocol: number;
  /** Multicast groups by number, not as a mask. */
  readonly groups?: readonly number[];
  readonly receiveBufferBytes?: number;
  /** Dumps come in datagrams of 32 KiB instead of a page. That matters where the kernel restarts its walk for each datagram. */
  readonly largeDumps?: boolean;
  /** One datagram from the kernel, which holds one message or more. */
  readonly onData: (datagram: Buffer) => void;
  /** The kernel dropped messages (ENOBUFS). The socket goes on working. */
  readonly onOverflow: () => void;
  /** Any other failure to read. Nothing more is delivered: close the socket. */
  readonly onError: (error: NativeError) => void;
}

/** Keeps the process alive until it is closed. */
export interface NetlinkSocket extends Handle {
  send(datagram: Buffer): void;
  /** Leaves what arrives in the kernel's buffer, until resume(). */
  pause(): void;
  resume(): void;
  /** Whether a datagram or an error waits in the kernel. */
  isReadable(): boolean;
}

export interface IptablesRequest {
  readonly family: 'IPv4' | 'IPv6';
  /** Asking for a table that does not exist creates it. */
  readonly table: string;
  /** Chains whose names start with one of these are left out. */
  readonly omit: readonly string[];
  /** A larger table rejects with EFBIG. */
  readonly maxBytes: number;
  /** The digest of an earlier read, or empty. */
  readonly digest: string;
}

export interface IptablesReading {
  /** A hash of the rules, without their counters. */
  readonly digest: string;
  /** The table's size, its number of entries, and where each built-in chain starts and ends. */
  readonly outline: string;
  /** The number of entries: one for each rule, and one or two for each chain. */
  readonly entries: number;
  /** As native/iptables.cc describes them. Absent if the digest is the one that was given. */
  readonly records?: Buffer;
}

/** The system calls that native/seccomp.cc can try. Its `socket` is one for netlink. */
export type TrialCall = 'bpf' | 'socket' | 'flock' | 'capget' | 'capset' | 'prctl' | 'rt_tgsigqueueinfo';

export interface Addon {
  openObject(path: string): BpfObject;

  createMap(definition: MapDefinition): BpfMap;
  /** The three openPinned functions throw EINVAL if the pin is of another kind. */
  openPinnedMap(path: string): BpfMap;
  openPinnedProgram(path: string): BpfProgram;
  openPinnedLink(path: string): BpfLink;
  /** Takes CAP_SYS_ADMIN. */
  openProgramById(id: number): BpfProgram;
  /** Delivers each record on the event loop, and keeps the process alive until it is closed. */
  consumeRingBuffer(map: BpfMap, onRecord: (record: Buffer) => void): Handle;

  /** Goes last in the device's chain, unless `first`. Throws EINVAL on a kernel without tcx. */
  attachTcx(
    program: BpfProgram,
    ifindex: number,
    direction: Direction,
    options?: { first?: boolean },
  ): BpfLink;
  /** The ids of the device's tcx programs, in the order they run. Throws EINVAL on a kernel without tcx. */
  queryTcx(ifindex: number, direction: Direction): number[];
  attachXdp(program: BpfProgram, ifindex: number, mode: XdpMode): BpfLink;
  /** `attachType` is spelt as bpftool spells it, such as cgroup_inet4_connect. */
  attachCgroup(program: BpfProgram, directory: string, attachType: string): BpfLink;
  /** For a raw tracepoint program, which then sees that event in every namespace of the machine. */
  attachTracepoint(program: BpfProgram, tracepoint: string): BpfLink;

  /** Adds a clsact qdisc. False if the device already had one, or an ingress qdisc in its place. */
  ensureClsact(ifindex: number): boolean;
  /** Adds a direct-action filter. A taken slot throws EEXIST, unless `replace`. */
  attachFilter(program: BpfProgram, slot: FilterSlot, options?: { replace?: boolean }): void;
  /** The id of the slot's program, if it has one. */
  queryFilter(slot: FilterSlot): number | undefined;
  /** False if the slot was empty. */
  detachFilter(slot: FilterSlot): boolean;

  openNetlink(options: NetlinkOptions): NetlinkSocket;

  /**
   * A listening abstract Unix socket, for server.listen({ fd }). The name has no leading NUL.
   * Node.js can bind one itself, but its releases disagree on whether the name is padded.
   */
  listenAbstract(name: string): number;
  /** For new net.Socket({ fd }). Throws ECONNREFUSED when nothing listens. */
  connectAbstract(name: string): number;
  /**
   * Starts a TCP connection whose SYN has this sequence number, from a socket that is bound to a free port. Closing
   * the fd resets the connection. Takes CAP_NET_ADMIN.
   */
  connectWithSequence(address: string, port: number, sequence: number): number;
  /**
   * A UDP socket at a free port of this address, for dgram's bind({ fd }). Its datagrams are never fragmented, and
   * may be as long as the device allows, whatever the kernel believes of the path.
   */
  openUnfragmented(address: string): number;
  /** A bound UDP socket, for dgram's bind({ fd }). The kernel discards datagrams that do not start with these 16 bits. */
  openFiltered(address: string, port: number, prefix: number): number;
  /** The MTU of the route between two addresses, or less if ICMP has said so. */
  routeMtu(source: string, destination: string): number;
  peerCredentials(fd: number): { uid: number };
  /** Reads a table of legacy iptables on a worker thread. */
  readIptables(request: IptablesRequest): Promise<IptablesReading>;
  /** Compares a table with an earlier read, on this thread. With an empty digest, it compares only the outline. */
  isIptablesUnchanged(
    request: Pick<IptablesRequest, 'family' | 'table' | 'digest'> & { outline: string },
  ): boolean;
  /** Takes an exclusive flock without waiting; false if another holds it. Closing the fd releases it. */
  tryLock(fd: number): boolean;
  /** What bpf_get_netns_cookie returns in this network namespace. */
  netnsCookie(): bigint;
  /** CLOCK_MONOTONIC, the clock of bpf_ktime_get_ns. */
  monotonicNs(): bigint;
  possibleCpus(): number;
  mountBpffs(directory: string): void;
  /** Has a thread of this process set no_new_privs and give up CAP_SYS_ADMIN. It does so when it next runs. */
  askToDropSysAdmin(thread: number): void;
  /** Whether a seccomp filter fails the call or kills its caller. The trial has no effect. */
  isCallFiltered(name: TrialCall): boolean;
  /** Hands the C heap's free pages back to the kernel. */
  trimHeap(): void;
}

/** What scripts/build makes comes before what binding.gyp makes when the package is installed. */
const BUILDS = ['../../out/release/veer.node', '../../build/Release/veer.node'];

let loaded: Addon | undefined;

/** Loads the addon on first use, so that commands which touch no node run without it. VEER_ADDON names another build. */
export function addon(): Addon {
  return (loaded ??= load());
}

function load(): Addon {
  const path =
    process.env.VEER_ADDON ??
    BUILDS.map((build) => fileURLToPath(new URL(build, import.meta.url))).find((file) => existsSync(file));
  if (path === undefined) {
    throw new OperatorError(
      'the native addon is not built',
      'on Linux, install a C++ compiler and libbpf 1.1 or later (build-essential and libbpf-dev), and run "npm rebuild kube-veer"; in a checkout, run "npm run build"',
    );
  }
  try {
    return createRequire(import.meta.url)(path) as Addon;
  } catch (cause) {
    throw new OperatorError(
      `the native addon does not load (${messageOf(cause).split('\n')[0]})`,
      'install libbpf 1.1 or later and rebuild veer',
      { cause },
    );
  }
}

export function isNativeError(error: unknown): error is NativeError {
  return error instanceof Error && 'errno' in error && 'log' in error;
}
