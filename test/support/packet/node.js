// The real programs and maps of one BPF object. The maps are filled by the agent's own code.
import assert from 'node:assert/strict';
import { fileURLToPath } from 'node:url';
import { compileService, compileServiceCidrs } from '../../../dist/compile/compile.js';
import { compileConfig } from '../../../dist/compile/node-config.js';
import { loadSettings } from '../../../dist/config/load.js';
import { announcePortRanges, raiseEpoch, updateConfig } from '../../../dist/dataplane/config-map.js';
import { readDrops, readEvents, slotKey } from '../../../dist/dataplane/counters.js';
import { renewLease, writeAnalysis } from '../../../dist/dataplane/firewall-map.js';
import {
  configureFlows,
  FLOW_TABLE_MAPS,
  pagesFor,
  prepareObject,
} from '../../../dist/dataplane/flow-tables.js';
import { finishWalk } from '../../../dist/dataplane/flow-walk.js';
import * as layout from '../../../dist/layout/layout.generated.js';
import { CONNTRACK_OBJECT, openObject } from '../../../dist/dataplane/load.js';
import { definitionOf, RESIZABLE, RESIZABLE_NAMES } from '../../../dist/dataplane/resizable-maps.js';
import { NOTHING, ServiceTables } from '../../../dist/dataplane/service-tables.js';
import { limitOf } from '../../../dist/dataplane/sizes.js';
import { serviceFromJson, sliceFromJson } from '../../../dist/kube/json.js';
import { planService } from '../../../dist/model/service.js';
import { addon } from '../../../dist/native/addon.js';
import { scanMap } from '../../../dist/native/scan.js';
import { Entries } from '../../../dist/node/devices/entries.js';
import { parseCidr } from '../../../dist/support/address.js';
import { CLUSTER_CIDR, SERVICE_CIDR } from '../../lab/addresses.js';
import * as objects from '../../lab/objects.js';
import { audit, clearTable, flowOf, flowsOf } from './flow-table.js';
import { MARK, runTc, runXdp, TC_HOOKS, WITH_NIC_SUM } from './hooks.js';
import { ADDRESSES, DEVICES } from './network.js';
import { datagramOf, ethernetHeader, familyOf, portsIn } from '../../lab/packets.js';

export const NODE_PORT = 30080;
export const BACKEND_PORT = 8080;
/** In the changes of a step of `traverse`, this accepts whichever source port the hook chooses. */
export const ANY_PORT = -1;

const RUNNER = fileURLToPath(new URL('../../../out/test-bpf/hook.bpf.o', import.meta.url));
const LIMITS = { maxFlows: 4096, maxFrontends: 256, maxBackends: 4096, maxAffinity: 256 };
const PORTS = ['TCP', 'UDP', 'SCTP'].map((protocol) => ({ port: 80, targetPort: BACKEND_PORT, protocol }));
const ON_THIS_NODE = /^(client|local|otherPod|node|bridged.*)$/;
const CONTEXT = { nodeName: 'n1', zone: '', nodeAddresses: [], apiServers: [], serviceCidrs: [] };

const { settings: SETTINGS } = await loadSettings(
  new Map([['cluster-cidr', Object.values(CLUSTER_CIDR).join()]]),
);

const inBothFamilies = (name) => [ADDRESSES[4][name], ADDRESSES[6][name]];

/** A packet with the link header that it has at this hook of this device. */
export function frameOf(hook, deviceName, packet) {
  const { mac, peerMac, headerLength } = DEVICES[deviceName];
  const macs = hook === 'egress' ? [peerMac, mac] : [packet.toMac ?? mac, packet.fromMac ?? peerMac];
  const header = ethernetHeader(...macs, familyOf(packet)).subarray(0, headerLength);
  return Buffer.concat([header, datagramOf(packet)]);
}

function clear(map) {
  for (const keys of Array.from(scanMap(map), (chunk) => Buffer.from(chunk.keys))) map.deleteBatch(keys);
}

function zero(map) {
  const { maxEntries, valueBytes } = map.info();
  for (let slot = 0; slot < maxEntries; slot++) map.update(slotKey(slot), Buffer.alloc(valueBytes));
}

export class PacketNode {
  #owned = new Map();
  #sumFlag = WITH_NIC_SUM;
  #maps = new Map();
  #programs = new Map();
  #serial = 0;
  #previous;
  #drops;
  #events;

  /** `limits` are table sizes, as in src/dataplane/sizes.ts. */
  static async load(file, limits) {
    const node = new PacketNode();
    node.file = file;
    node.limits = { ...LIMITS, ...limits };
    node.harness = addon().openObject(RUNNER);
    await node.harness.load();
    node.runner = node.harness.program('run_hook');
    await node.#loadPrograms(node.limits.maxFlows);
    await Promise.all(
      RESIZABLE_NAMES.map((name) => {
        node.#maps.set(name, addon().createMap(definitionOf(name, limitOf(name, node.limits))));
        return node.map(RESIZABLE[name].outer).setInnerMap(0, node.map(name));
      }),
    );
    node.tables = new ServiceTables(node.map, undefined, (exist) =>
      announcePortRanges(node.map('config'), exist),
    );
    node.entries = new Entries(node.map('devices'), node.map('local_addresses'));
    await node.#write('ServiceCIDRs', compileServiceCidrs(Object.values(SERVICE_CIDR).map(parseCidr)));
    await node.reset();
    try {
      node.run('ingress', 'eth0', Buffer.alloc(64), { flags: WITH_NIC_SUM });
    } catch (error) {
      if (error.code !== 'EINVAL') throw error;
      node.#sumFlag = 0;
    }
    return node;
  }

  map = (name) => this.#maps.get(name);
  program = (name) => this.#programs.get(name);

  get table() {
    return this.map('flow_table');
  }

  /**
   * Loads the programs over the existing maps, with a new flow table. The object without conntrack always uses
   * the memory barriers that arm64 needs, so that x86 tests them too.
   */
  async #loadPrograms(maxFlows, previous) {
    const object = openObject(this.file);
    const names = object.maps().flatMap(({ name }) => (name.includes('.') ? [] : name));
    for (const name of names)
      if (this.#maps.has(name) && !FLOW_TABLE_MAPS.includes(name)) object.reuseMap(name, this.map(name));
    prepareObject(object, { serial: this.#serial, pages: pagesFor(maxFlows), previous }, false);
    object.setInitialValue(
      '.rodata.order',
      Buffer.of(Number(this.file === CONNTRACK_OBJECT && process.arch === 'x64')),
    );
    const programs = object
      .programs()
      .filter(({ type }) => !type.startsWith('cgroup'))
      .map(({ name }) => name);
    for (const { name } of object.programs()) object.setAutoload(name, programs.includes(name));
    await object.load();
    for (const name of names)
      if (!this.#maps.has(name) || FLOW_TABLE_MAPS.includes(name)) this.#maps.set(name, object.map(name));
    if (previous) await this.map('previous_flow_table').setInnerMap(0, previous);
    for (const name of programs) this.#programs.set(name, object.program(name));
    object.close();
    const hooks = this.harness.map('hooks');
    TC_HOOKS.forEach((hook, slot) => hooks.update(slotKey(slot), slotKey(this.program(hook).fd)));
  }

  /** Removes all Services and flows, restores the default settings, and restarts newDrops and newEvents. */
  async reset() {
    for (const name of this.#owned.keys()) if (name.includes('/')) await this.#write(name, NOTHING.entries);
    for (const name of ['affinities', 'fragments']) clear(this.map(name));
    for (const name of ['sightings', 'held_fragments', 'datagram_notes']) zero(this.map(name));
    clearTable(this.table);
    for (const [name, { own }] of Object.entries(DEVICES)) {
      this.setDevice(name);
      for (const address of own ? inBothFamilies(own) : [])
        this.entries.setAddress(address, { servesNodePorts: true });
    }
    this.configure();
    writeAnalysis(this, { flags: 0, regions: [] });
    renewLease(this, 3_600_000);
    this.#drops = readDrops(this);
    this.#events = readEvents(this);
  }

  /** `settings` overrides the default Settings, and `config` then overrides fields of the config map. */
  configure(settings, config) {
    const facts = { draining: settings?.drain, coversLoopback: true };
    const compiled = compileConfig({ ...SETTINGS, ...settings }, facts);
    updateConfig(this.map('config'), { ...compiled, hooksInService: layout.Hooks.TCX, ...config });
    configureFlows(this.map('flow_config'), compiled);
  }

  /**
   * Writes a device's entry. `changes` overrides fields of its link. There, `sourceless` leaves the device without
   * an address for masquerading, and `borrows` flags that address as another device's.
   */
  setDevice(name, changes) {
    const link = { ...DEVICES[name], ...changes };
    const borrows = Number(link.borrows ?? 0);
    const [sourceV4, sourceV6] = link.own && !link.sourceless ? inBothFamilies(link.own) : [];
    this.entries.setDevice(
      link.ifindex,
      layout.device.encode({ link, sourceV4, sourceV6, borrowsV4: borrows, borrowsV6: borrows }),
    );
    // The programs cache a device's entry in the workspace until the next jiffy.
    zero(this.map('workspace'));
  }

  /** The agent resizes the flow table in three steps: this method and the next two. */
  async beginResize(maxFlows) {
    this.#serial++;
    this.#previous = this.table;
    await this.#loadPrograms(maxFlows, this.#previous);
  }

  openFlowsInOwnTable() {
    const stored = this.map('flow_config').lookup(slotKey(0));
    stored.writeUInt32LE(this.#serial, layout.flowConfig.offsets.table);
    this.map('flow_config').update(slotKey(0), stored);
  }

  async finishResize() {
    // Setting an inner map waits until the programs that are running have finished.
    await this.map('previous_flow_table').setInnerMap(0, this.#previous);
    while ((await finishWalk(this.program('move_flows'))).open > 0);
    this.map('previous_flow_table').delete(slotKey(0));
  }

  sweep() {
    return finishWalk(this.program('sweep_flows'), layout.SweepTask.CHECK_PODS);
  }

  /**
   * Writes a dual-stack Service with port 80 over TCP, UDP and SCTP, to BACKEND_PORT of the `backends`, which are
   * names in ADDRESSES. That is the Service at `clusterIP`, NODE_PORT and `loadBalancer`, unless `at` names
   * another cluster IP. `context` overrides fields of the plan's context. Other options are fields of the spec.
   */
  serve(backends, options) {
    return this.apply(this.compile(backends, options));
  }

  compile(backends, { at = 'clusterIP', ports = PORTS, context, ...spec } = {}) {
    const clusterIPs = inBothFamilies(at);
    const isMain = at === 'clusterIP';
    const service = objects.service(at, {
      ...{ type: isMain ? 'LoadBalancer' : 'ClusterIP', clusterIP: clusterIPs[0], clusterIPs, ...spec },
      ports: ports.map((port) => ({ nodePort: isMain ? NODE_PORT : undefined, ...port })),
    });
    service.status = { loadBalancer: { ingress: inBothFamilies('loadBalancer').map((ip) => ({ ip })) } };
    const slices = [4, 6].map((family) => {
      const endpoints = backends.map((name) => ({
        address: ADDRESSES[family][name],
        nodeName: ON_THIS_NODE.test(name) ? 'n1' : 'n2',
      }));
      return sliceFromJson(
        objects.endpointSlice(at, { family, endpoints, ports: objects.slicePorts(ports) }),
      );
    });
    const name = `default/${at}`;
    return {
      name,
      entries: compileService(
        name,
        planService(serviceFromJson(service), slices, { ...CONTEXT, ...context }),
      ),
    };
  }

  async apply({ name, entries }) {
    await this.#write(name, entries);
    if (this.tables.takeRecheck()) raiseEpoch(this.map('config'));
  }

  /** Runs 'ingress', 'egress' or 'xdp' on a frame, or on a packet's description. The options are runTc's. */
  run(hook, deviceName, packet, options) {
    const frame = Buffer.isBuffer(packet) ? packet : frameOf(hook, deviceName, packet);
    const device = DEVICES[deviceName];
    if (hook === 'xdp') return runXdp(this.program('xdp_ingress'), device, frame);
    return runTc(this.runner, hook, device, frame, options);
  }

  /**
   * Takes a packet through hooks, and returns the final packet. A step is
   * [hook, device, verdict, changes, { mark, cameBy }]. The verdict of a rejected packet is followed by the drop
   * reason, as in 'drop no_route'. Each hook's output must equal, byte for byte, a packet built anew with the
   * changes. `{ becomes }` in place of the changes gives a whole new packet.
   */
  traverse(first, ...steps) {
    let [packet, tag, cameBy] = [first, 0, 0];
    for (const [hook, deviceName, outcome, changes, { mark = MARK, ...options } = {}] of steps) {
      const where = `${hook} of ${deviceName}`;
      // The receiver of a packet without a checksum ignores the NIC's checksum, so that need not stay right.
      const isSummed =
        hook === 'ingress' &&
        outcome === 'next' &&
        DEVICES[deviceName].headerLength &&
        packet.checksum !== 'none';
      const result = this.run(hook, deviceName, packet, {
        tag,
        mark,
        cameBy: options.cameBy ?? cameBy,
        flags: isSummed ? this.#sumFlag : 0,
      });
      const verdict = [result.verdict, ...Object.keys(this.newDrops())].join(' ');
      assert.equal(`${where}: ${verdict}`, `${where}: ${outcome}`);
      if (hook !== 'xdp') assert.equal(result.mark, mark, `${where} changed the mark`);
      if (result.verdict === 'drop') return undefined;

      const hasLinkHeader = DEVICES[deviceName].headerLength > 0 || result.verdict === 'redirect';
      const datagram = result.frame.subarray(hasLinkHeader ? 14 : 0);
      const { macs, becomes, ...fields } = changes ?? {};
      packet = becomes ?? { ...packet, ...fields };
      if (packet.sourcePort === ANY_PORT)
        packet.sourcePort = portsIn(datagram, { ...packet, sourcePort: 0 }).sourcePort;
      assert.deepEqual(
        { [where]: datagram.toString('hex') },
        { [where]: datagramOf(packet).toString('hex') },
      );
      if (macs)
        assert.deepEqual(result.frame.subarray(0, macs.length * 6), Buffer.concat(macs), `${where}: MACs`);
      tag = result.tag;
      if (hook === 'ingress') cameBy = DEVICES[deviceName].routedIfindex;
    }
    return packet;
  }

  /** The drop counters that rose since the last call, and by how much. */
  newDrops() {
    const before = this.#drops;
    return growth(before, (this.#drops = readDrops(this)));
  }

  newEvents() {
    const before = this.#events;
    return growth(before, (this.#events = readEvents(this)));
  }

  flows() {
    return flowsOf(this.table);
  }

  flowOf(packet) {
    return flowOf(this.flows(), packet);
  }

  audit() {
    audit(this.table);
  }

  async #write(name, entries) {
    const service = { namespace: 'default', name, createdAt: 0 };
    const owned = { owner: { service, entries: () => entries }, entries };
    assert.deepEqual(await this.tables.replace(this.#owned.get(name) ?? NOTHING, owned), {
      kind: 'applied',
    });
    this.#owned.set(name, owned);
  }
}

function growth(before, after) {
  const risen = [...after].filter(([name, total]) => total !== before.get(name));
  return Object.fromEntries(risen.map(([name, total]) => [name, Number(total - before.get(name))]));
}
