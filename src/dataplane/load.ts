// Loads the programs, reusing the pinned maps. Nothing is pinned or attached here, so a failed load leaves the
// node as it was.

import { release } from 'node:os';
import { fileURLToPath } from 'node:url';
import { addon, isNativeError, type BpfMap, type BpfObject, type MapDefinition } from '../native/addon.js';
import { codeOf, messageOf, OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { readConfig } from './config-map.js';
import type { Dataplane } from './dataplane.js';
import { findFlowTables, FLOW_TABLE_MAPS, prepareObject, type FlowTables } from './flow-tables.js';
import { LAYOUT_1_SLOTS } from './layout-1.js';
import { requireKnownVersion } from '../layout/version.js';
import { Hooks } from '../layout/layout.generated.js';
import { PinDirectory } from './pins.js';
import { definitionOf, isResizable, RESIZABLE_NAMES } from './resizable-maps.js';
import { MapResizer } from './resizer.js';
import { capacityFor, limitOf, type Limits } from './sizes.js';

export const CONNTRACK_OBJECT = 'veer-conntrack.bpf.o';
export const PLAIN_OBJECT = 'veer.bpf.o';

export const WITHOUT_CONNTRACK = {
  problem:
    "veer's programs cannot consult conntrack, so they drop the flows that the node's firewall needs to go " +
    'through it, and cannot keep clear of flows that the CNI or kube-proxy translated',
  fix:
    'use a kernel that has nf_conntrack and nf_nat with BTF, and where those are modules grant the agent ' +
    "CAP_SYS_ADMIN (the chart's grantSysAdmin)",
} as const;

export interface LoadOptions {
  readonly pinDir: string;
  readonly limits: Limits;
  readonly xdp: boolean;
  readonly socketHooks: boolean;
  /** The tc programs will be attached to clsact, not tcx. */
  readonly clsact?: boolean;
  /** Called if the programs that use conntrack fail to load, before the second attempt. */
  readonly loadConntrackModules: (log: Logger) => Promise<void>;
  readonly log: Logger;
}

export interface Loaded {
  readonly dataplane: Dataplane;
  readonly pins: PinDirectory;
  readonly storedVersion: number | undefined;
  readonly limits: Limits;
  readonly usesConntrack: boolean;
  /** The maps that have no pin yet, by name. */
  readonly unpinned: ReadonlyMap<string, BpfMap>;
  readonly flowTables: FlowTables;
  readonly resizable: MapResizer;
}

export function openObject(file: string): BpfObject {
  const path = fileURLToPath(new URL(`../bpf/${file}`, import.meta.url));
  try {
    return addon().openObject(path);
  } catch (cause) {
    if (!isNativeError(cause)) throw cause;
    const fix = 'reinstall veer, or run "npm run build" in a checkout';
    throw new OperatorError(`cannot read ${path} (${cause.code})`, fix, { cause });
  }
}

/** The maps that every load shares: all but the flow tables, the per-CPU scratch space and global data. */
function sharedMapsOf(object: BpfObject): MapDefinition[] {
  return object
    .maps()
    .filter(({ name }) => !['workspace', ...FLOW_TABLE_MAPS].includes(name) && !name.includes('.'));
}

function isWanted({ type }: { type: string }, options: LoadOptions): boolean {
  if (type === 'xdp') return options.xdp;
  return type.startsWith('cgroup') ? options.socketHooks : true;
}

function requireSameShape(path: string, pinned: MapDefinition, wanted: MapDefinition): void {
  const shapeOf = ({ type, keySize, valueSize }: MapDefinition) => `${type} of ${keySize}+${valueSize} bytes`;
  if (shapeOf(pinned) === shapeOf(wanted)) return;
  throw new OperatorError(
    `${path} is a ${shapeOf(pinned)}, not veer's ${shapeOf(wanted)}`,
    'use another --pin-dir, or run "veer cleanup"',
  );
}

export function requireOwnNamespace(pinDir: string, config: BpfMap): void {
  if (readConfig(config).netnsCookie === addon().netnsCookie()) return;
  throw new OperatorError(
    `${pinDir} holds the state of another network namespace`,
    'run veer with hostNetwork and give each node its own --pin-dir, or run "veer cleanup"',
  );
}

async function loadObject(file: string, options: LoadOptions): Promise<Loaded> {
  const { pinDir, limits } = options;
  const pins = new PinDirectory(pinDir);
  const storedVersion = pins.storedVersion();
  if (storedVersion !== undefined) requireKnownVersion(pinDir, storedVersion, 1);
  pins.requireNothingForeign();

  const object = openObject(file);
  let flowTables: FlowTables | undefined;
  const reused = new Map<string, BpfMap>();
  try {
    const definitions = [
      ...sharedMapsOf(object),
      ...RESIZABLE_NAMES.map((name) => definitionOf(name, capacityFor(0, limitOf(name, limits)))),
    ];
    for (const definition of definitions) {
      const { name } = definition;
      const map = storedVersion === undefined ? undefined : pins.openCurrentMap(name);
      if (!map) continue;
      reused.set(name, map);
      requireSameShape(pins.path('maps', name), map.info(), definition);
    }
    if (reused.has('config')) requireOwnNamespace(pinDir, reused.get('config')!);
    for (const [name, map] of reused) if (!isResizable(name)) object.reuseMap(name, map);
    flowTables = await findFlowTables(pins, limits.maxFlows, options.log);
    prepareObject(object, flowTables, reused.has(LAYOUT_1_SLOTS));
    object.setInitialValue('.rodata.attach', Buffer.of(options.clsact ? Hooks.CLSACT : Hooks.TCX));
    object.setInitialValue('.rodata.order', Buffer.of(Number(process.arch === 'x64')));
    const programNames = [];
    for (const program of object.programs()) {
      object.setAutoload(program.name, isWanted(program, options));
      if (isWanted(program, options)) programNames.push(program.name);
    }

    await object.load();
    const take = (definition: MapDefinition) =>
      isResizable(definition.name)
        ? (reused.get(definition.name)?.duplicate() ?? addon().createMap(definition))
        : object.map(definition.name);
    const maps = new Map(definitions.map((definition) => [definition.name, take(definition)]));
    const unpinned = new Map([...maps].filter(([name]) => !reused.has(name) && name !== LAYOUT_1_SLOTS));
    for (const name of FLOW_TABLE_MAPS) maps.set(name, object.map(name));
    const programs = new Map(programNames.map((name) => [name, object.program(name)]));
    return {
      dataplane: {
        map: (name) => maps.get(name)!,
        program: (name) => programs.get(name)!,
        close: () => [...maps.values(), ...programs.values()].forEach((handle) => handle.close()),
      },
      pins,
      storedVersion,
      limits,
      usesConntrack: file === CONNTRACK_OBJECT,
      unpinned,
      flowTables,
      resizable: new MapResizer(maps, pins, limits),
    };
  } catch (error) {
    flowTables?.previous?.close();
    throw error;
  } finally {
    for (const map of reused.values()) map.close();
    flowTables?.own?.close();
    object.close();
  }
}

/** Returns the verifier's last message, or else libbpf's first error. */
function causeIn(log: string): string | undefined {
  const lines = log.split('\n').filter((line) => line.trim() !== '');
  const summary = lines.findLastIndex((line) => /^processed \d+ insns/.test(line));
  return summary > 0 ? lines[summary - 1] : lines.find((line) => /fail|error|not found/i.test(line));
}

export function describeLoadError(error: unknown): string {
  return (isNativeError(error) && causeIn(error.log)) || messageOf(error);
}

function fixFor(code: string | undefined): string {
  if (code === 'ENOMEM' || code === 'E2BIG') {
    return "raise the agent's memory limit, or lower --max-flows and the other table sizes";
  }
  if (code === 'EPERM') return 'allow the bpf system call in the seccomp, SELinux or AppArmor profile';
  return 'veer needs Linux 6.1 or later with BPF and BTF; --log-level=debug shows the whole log';
}

/** A missing kernel function fails the load before the verifier starts, so a failed first attempt costs little. */
async function loadWithConntrack(options: LoadOptions): Promise<Loaded> {
  try {
    return await loadObject(CONNTRACK_OBJECT, options);
  } catch (error) {
    if (!isNativeError(error)) throw error;
    await options.loadConntrackModules(options.log);
    return loadObject(CONNTRACK_OBJECT, options);
  }
}

export async function loadDataplane(options: LoadOptions): Promise<Loaded> {
  const { log } = options;
  let withConntrack;
  try {
    return await loadWithConntrack(options);
  } catch (error) {
    if (!isNativeError(error)) throw error;
    withConntrack = error;
    log.debug({ log: error.log }, `${CONNTRACK_OBJECT} does not load`);
  }
  try {
    const loaded = await loadObject(PLAIN_OBJECT, options);
    log.warn(
      { reason: describeLoadError(withConntrack) },
      `${WITHOUT_CONNTRACK.problem}; ${WITHOUT_CONNTRACK.fix}`,
    );
    return loaded;
  } catch (cause) {
    if (!isNativeError(cause)) throw cause;
    log.debug({ log: cause.log }, `${PLAIN_OBJECT} does not load`);
    const problem = `Linux ${release()} refuses veer's programs (${cause.code}: ${describeLoadError(cause)})`;
    throw new OperatorError(problem, fixFor(codeOf(cause)), { cause });
  }
}
