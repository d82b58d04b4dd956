// Collects what happens to one probe's packets on this node and in its pods.
import { EventEmitter, once } from 'node:events';
import { setImmediate as afterPoll, setTimeout as sleep } from 'node:timers/promises';
import type { Dataplane } from '../../dataplane/dataplane.js';
import {
  ProbeEvent,
  ProbePacket,
  ProbeTunnel,
  TunnelKind,
  type ProbeRecord,
} from '../../layout/layout.generated.js';
import { addon, type Handle } from '../../native/addon.js';
import { readRuleset } from '../../node/firewall/read/watcher.js';
import type { Ruleset } from '../../node/firewall/rules.js';
import { familyOf } from '../../support/address.js';
import { nameOf } from '../state/enums.js';
import { readDevices, type Devices } from './devices.js';
import { dropOf, withRules } from './drops.js';
import { loadProbePrograms, type ProbePrograms } from './programs.js';
import type { Drop, Observation, Tunnel } from './report.js';

/** A routing loop or a bridge's flooding could make any number. */
const MAX_PER_ATTEMPT = 200;
const [TCP, UDP] = [6, 17];
const MSS_OPTION = 2;

type ErrorKind = NonNullable<Observation['error']>['kind'];

/** By "type.code", or by type alone. */
const ICMP_ERRORS: Readonly<Record<string, Readonly<Record<string, ErrorKind>>>> = {
  IPv4: {
    ...{ '3.0': 'network', '3.1': 'host', '3.3': 'port', '3.4': 'too_big', 11: 'ttl' },
    ...{ '3.9': 'prohibited', '3.10': 'prohibited', '3.13': 'prohibited' },
  },
  IPv6: {
    ...{ '1.0': 'network', '1.3': 'host', '1.4': 'port', 2: 'too_big', 3: 'ttl' },
    ...{ '1.1': 'prohibited', '1.5': 'prohibited', '1.6': 'prohibited' },
  },
};

function mssIn(header: Buffer): number | undefined {
  const end = (header[12]! >> 4) * 4;
  for (let at = 20; at + 4 <= end; at += header[at] === 1 ? 1 : Math.max(header[at + 1]!, 2))
    if (header[at] === MSS_OPTION) return header.readUInt16BE(at + 2);
  return undefined;
}

function detailsOf({ packet, key, transport }: ProbeRecord): Pick<Observation, 'error' | 'mss' | 'rcode'> {
  if (packet === ProbePacket.ERROR) {
    const kinds = ICMP_ERRORS[familyOf(key.source)]!;
    const kind = kinds[`${transport[0]}.${transport[1]}`] ?? kinds[transport[0]!] ?? 'other';
    return { error: { kind, ...(kind === 'too_big' && { mtu: transport.readUInt16BE(6) }) } };
  }
  if (packet !== ProbePacket.REPLY) return {};
  if (key.protocol === TCP) return { mss: mssIn(transport) };
  const isDnsResponse = key.protocol === UDP && transport[10]! & 0x80;
  return isDnsResponse ? { rcode: transport[11]! & 0x0f } : {};
}

function outerHeaderOf({ tunnel, outer }: ProbeRecord): Tunnel | undefined {
  const kind = nameOf(ProbeTunnel, tunnel);
  if (kind === 'none') return undefined;
  const { source, destination, destinationPort: port } = outer;
  return { kind, source, destination, ...(kind !== 'ipip' && { port }) };
}

/** A node's hook stores the front of a packet that comes in two pieces, and then frees its datagram. */
const isStoredFront = ({ tunnelKind }: ProbeRecord, drop: Drop | undefined): boolean =>
  tunnelKind === TunnelKind.FRONT && drop?.by !== 'veer' && drop?.reason === 'TC_INGRESS';

export class Observer implements Handle {
  readonly #startedAt = addon().monotonicNs();
  readonly #byAttempt = new Map<number, Observation[]>();
  readonly #netfilterDrops = new Map<Observation, ProbeRecord>();
  readonly #events = new EventEmitter().setMaxListeners(0);
  /** Read at the first drop by netfilter. */
  #ruleset: Promise<Ruleset> | undefined;
  #programs: ProbePrograms | undefined;

  private constructor(readonly devices: Devices) {}

  static async start(dataplane: Dataplane, ticket: number): Promise<Observer> {
    const observer = new Observer(await readDevices(dataplane));
    observer.#programs = await loadProbePrograms(dataplane, ticket, (record) => observer.#add(record));
    return observer;
  }

  readonly inject: ProbePrograms['inject'] = (...args) => this.#programs!.inject(...args);

  of(attempt: number): Observation[] {
    return [...(this.#byAttempt.get(attempt) ?? [])];
  }

  all(): Observation[] {
    return [...this.#byAttempt.values()].flat();
  }

  /** Resolves to whether the condition held within that time. */
  async until(holds: () => boolean, ms: number): Promise<boolean> {
    const signal = AbortSignal.timeout(Math.ceil(ms));
    while (!holds() && !signal.aborted) await once(this.#events, 'record', { signal }).catch(() => {});
    // On a busy node the timer can fire before the records that came in time are read.
    await afterPoll();
    return holds();
  }

  /**
   * Resolves to a function that gives an observation of a netfilter drop the rules that can have caused it. Rules that
   * take longer than this to read are left unnamed.
   */
  async ruleNamer(timeoutMs: number): Promise<(observation: Observation) => Observation> {
    const ruleset = await Promise.race([this.#ruleset, sleep(timeoutMs)]);
    return (observation) => {
      const record = this.#netfilterDrops.get(observation);
      if (!ruleset || !record) return observation;
      return { ...observation, drop: withRules(observation.drop!, record, ruleset, this.devices) };
    };
  }

  close(): void {
    this.#programs?.close();
  }

  #add(record: ProbeRecord): void {
    const { attempt, key, isForeign } = record;
    const earlier = this.#byAttempt.get(attempt) ?? [];
    // Nodes that share a kernel, as in kind, see each other's drops. Only a pod can have a packet that has
    // reached this node and has not left it.
    const last = earlier.at(-1);
    const isElsewhere = isForeign && (!last || (last.event === 'sent' && last.device?.kind === 'uplink'));
    if (isElsewhere || earlier.length >= MAX_PER_ATTEMPT) return;

    const event = nameOf(ProbeEvent, record.event);
    const device = isForeign ? undefined : this.devices.byIndex.get(record.ifindex);
    const observation: Observation = {
      attempt,
      milliseconds: Number(record.nanoseconds - this.#startedAt) / 1e6,
      event,
      packet: nameOf(ProbePacket, record.packet) as Observation['packet'],
      source: { address: key.source, port: key.sourcePort },
      destination: { address: key.destination, port: key.destinationPort },
      device: device && { name: device.name, kind: device.role },
      tunnel: outerHeaderOf(record) ?? (event === 'sent' ? device?.tunnel : undefined),
      drop: event === 'dropped' ? dropOf(record) : undefined,
      ...(record.tunnelKind === TunnelKind.DECLINED && { isDeclined: true }),
      ...detailsOf(record),
    };
    if (isStoredFront(record, observation.drop)) return;
    if (observation.drop?.hook && !isForeign) {
      this.#netfilterDrops.set(observation, record);
      this.#ruleset ??= readRuleset();
    }
    this.#byAttempt.set(attempt, [...earlier, observation]);
    this.#events.emit('record');
  }
}
