// Sets the trace filter that bpf/report/trace.h applies, and consumes the ring buffer of trace records.
import ipaddr from 'ipaddr.js';
import { randomInt } from 'node:crypto';
import { tryLock } from '../../control/lock.js';
import { mappedPrefixLength } from '../../compile/source-ranges.js';
import { openPinned, type Dataplane } from '../../dataplane/dataplane.js';
import { traceFilter, traceRecord, traceTally, type TraceRecord } from '../../layout/layout.generated.js';
import { mapSeconds } from '../../dataplane/flow-scan.js';
import { FIRST_SLOT, PinDirectory } from '../../dataplane/pins.js';
import { addon, type Handle } from '../../native/addon.js';
import { OperatorError } from '../../support/errors.js';
import type { EndSelection, ServiceSelection } from './selection.js';

const LEASE_SECONDS = 5;

export interface Filter extends ServiceSelection, EndSelection {
  /** TraceVerdict bits. */
  readonly verdicts: number;
  readonly recordsPerSecond: number;
}

export interface Losses {
  readonly overRate: number;
  readonly overflowed: number;
}

function encodeFilter(filter: Filter, listener: number, leaseUntil: number): Buffer {
  const { namespace, name, address, port, verdicts, recordsPerSecond } = filter;
  // The filter matches a prefix. A trailing NUL makes a Service's name match exactly; a namespace ends at its
  // slash.
  const wanted = Buffer.from(
    namespace === undefined ? '' : `${namespace}/${name === undefined ? '' : `${name}\0`}`,
  );
  return traceFilter.encode({
    ...{ leaseUntil, listener, recordsPerSecond, port, verdicts },
    network: address?.address,
    mask: address && ipaddr.IPv6.subnetMaskFromPrefixLength(mappedPrefixLength(address)).toString(),
    name: wanted,
    nameMask: Buffer.alloc(wanted.length, 0xff),
  });
}

/** A node has one listener at a time. Call `renew` every second, or the lease expires and tracing stops. */
export class Listener implements Handle {
  readonly dataplane: Dataplane;
  readonly #id = randomInt(1, 2 ** 32);
  readonly #pins: PinDirectory;
  readonly #handles: Handle[];
  #lost: Losses;
  #leaseUntil = 0;

  constructor(
    pinDir: string,
    private readonly filter: Filter,
    onRecord: (record: TraceRecord) => void,
  ) {
    this.dataplane = openPinned(pinDir);
    this.#pins = new PinDirectory(pinDir);
    const ring = this.dataplane.map('trace_records');
    // Lock the maps folder, because the agent holds the lock on the pin directory itself.
    const lock = tryLock(this.#pins.path('maps'));
    if (!lock) throw new OperatorError('another "veer trace" is running on this node', 'end that one first');
    const reader = addon().consumeRingBuffer(ring, (bytes) => {
      const record = traceRecord.read(bytes, 0);
      if (record.listener === this.#id) onRecord(record);
    });
    this.#handles = [reader, lock];
    // The lease comes last, so that no program sees half a filter.
    this.#write(0);
    this.#lost = this.#readTally();
    this.#write(mapSeconds() + LEASE_SECONDS);
  }

  /** False if the lease had run out, as it does while this process is stopped or its output is blocked. */
  renew(): boolean {
    const pinned = this.#pins.openMap('trace_records');
    const isCurrent = pinned?.info().id === this.dataplane.map('trace_records').info().id;
    pinned?.close();
    if (!isCurrent) throw new OperatorError('veer was removed from this node', 'trace again once it runs');
    const held = mapSeconds() < this.#leaseUntil;
    this.#write(mapSeconds() + LEASE_SECONDS);
    return held;
  }

  /** The records that were lost since the last call. */
  takeLosses(): Losses {
    const [before, now] = [this.#lost, this.#readTally()];
    this.#lost = now;
    return { overRate: now.overRate - before.overRate, overflowed: now.overflowed - before.overflowed };
  }

  /** Stops new records. Records that are already in the ring are still delivered. */
  switchOff(): void {
    this.#write(0);
  }

  close(): void {
    this.switchOff();
    for (const handle of [...this.#handles, this.dataplane]) handle.close();
  }

  #write(leaseUntil: number): void {
    this.#leaseUntil = leaseUntil;
    this.dataplane.map('trace_filter').update(FIRST_SLOT, encodeFilter(this.filter, this.#id, leaseUntil));
  }

  #readTally(): Losses {
    const { overRate, overflowed } = traceTally.read(
      this.dataplane.map('trace_tally').lookup(FIRST_SLOT)!,
      0,
    );
    return { overRate: Number(overRate), overflowed: Number(overflowed) };
  }
}
