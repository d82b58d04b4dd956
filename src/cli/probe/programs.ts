// Loads the programs of bpf/probe/, which watch for one probe's packets and send them. They end with this process.
import { release } from 'node:os';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { describeLoadError, openObject } from '../../dataplane/load.js';
import * as layout from '../../layout/layout.generated.js';
import { addon, isNativeError, type BpfObject, type Handle } from '../../native/addon.js';
import { familyOf } from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';
import type { Packet } from './packets.js';

/** Each program has its tracepoint's name. */
const TRACEPOINTS = ['netif_receive_skb', 'net_dev_start_xmit', 'kfree_skb'];
const FIRST_ENTRY = Buffer.alloc(4);
const ETHERTYPES = { IPv4: Buffer.of(0x08, 0x00), IPv6: Buffer.of(0x86, 0xdd) } as const;

/** Where a frame enters the node. */
export interface Entry {
  readonly ifindex: number;
  /** The destination's and the source's. */
  readonly macs: Buffer;
  readonly tag: layout.Tag;
}

export interface ProbePrograms extends Handle {
  inject(entry: Entry, source: string, packet: Packet): void;
}

function start(object: BpfObject, ticket: number, onRecord: (record: Buffer) => void): ProbePrograms {
  const handles: Handle[] = [];
  const keep = <T extends Handle>(handle: T): T => (handles.push(handle), handle);
  const close = (): void => handles.toReversed().forEach((handle) => handle.close());
  try {
    const watch = layout.probeWatch.encode({ ticket, netnsCookie: addon().netnsCookie() });
    keep(object.map('probe_watch')).update(FIRST_ENTRY, watch);
    keep(addon().consumeRingBuffer(keep(object.map('probe_records')), onRecord));
    for (const name of TRACEPOINTS) keep(addon().attachTracepoint(keep(object.program(name)), name));
    const [injection, program] = [keep(object.map('injection')), keep(object.program('inject_frame'))];
    const inject: ProbePrograms['inject'] = ({ ifindex, macs, tag }, source, { bytes, length }) => {
      const data = Buffer.concat([macs, ETHERTYPES[familyOf(source)], bytes]);
      injection.update(
        FIRST_ENTRY,
        layout.injection.encode({ ifindex, tag, length: data.length - bytes.length + length }),
      );
      // A frame that the device does not take shows as a drop, like any other.
      program.testRun({ data });
    };
    return { inject, close };
  } catch (error) {
    close();
    throw error;
  }
}

export async function loadProbePrograms(
  dataplane: Dataplane,
  ticket: number,
  onRecord: (record: layout.ProbeRecord) => void,
): Promise<ProbePrograms> {
  const object = openObject('probe.bpf.o');
  try {
    object.reuseMap('last_drop', dataplane.map('last_drop'));
    await object.load();
    return start(object, ticket, (record) => onRecord(layout.probeRecord.read(record, 0)));
  } catch (cause) {
    if (!isNativeError(cause)) throw cause;
    throw new OperatorError(
      `Linux ${release()} refuses the programs that watch a probe's packets (${cause.code}: ${describeLoadError(cause)})`,
      'they need CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, and a kernel with CONFIG_BPF_EVENTS that is not locked down for confidentiality',
      { cause },
    );
  } finally {
    object.close();
  }
}
