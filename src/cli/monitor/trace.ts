// `veer trace`: prints the trace records that a Listener receives.
import { setTimeout as sleep } from 'node:timers/promises';
import {
  DropReason,
  FlowPath,
  TraceFlag,
  TraceVerdict,
  type TraceRecord,
} from '../../layout/layout.generated.js';
import { nameIn, protocolName } from '../../dataplane/service-counters.js';
import { addon } from '../../native/addon.js';
import { nameOf } from '../state/enums.js';
import { table, toJson, type Format } from '../output/output.js';
import { serviceNamesIn } from '../state/pinned.js';
import { Listener, type Filter } from './listener.js';
import { unknownServiceError } from './selection.js';
import { describeLosses, FIRST_WIDTHS, HEADING, rowOf, TRACING, type TraceEvent } from './trace-view.js';

const RENEW_MS = 1000;
const QUIET_MS = 20;

export interface TraceOptions {
  readonly output: Format;
  /** The trace ends after `count` records or `durationMs`, whichever comes first. */
  readonly count?: number;
  readonly durationMs?: number;
}

function eventOf({ nanoseconds, verdict, reason, path, flags, packet, to, name }: TraceRecord): TraceEvent {
  const atConnect = (flags & TraceFlag.AT_CONNECT) !== 0;
  const common = {
    time: new Date(Date.now() - Number(addon().monotonicNs() - nanoseconds) / 1e6).toISOString(),
    verdict: nameOf(TraceVerdict, verdict),
    service: nameIn(name) || undefined,
    protocol: protocolName(packet.protocol),
    source: atConnect ? undefined : { address: packet.source, port: packet.sourcePort },
    destination: { address: packet.destination, port: packet.destinationPort },
  };
  if (verdict !== TraceVerdict.OPENED) return { ...common, reason: nameOf(DropReason, reason) };
  const forwarding = flags & TraceFlag.DIRECT_RETURN ? 'direct' : 'tunnel';
  return {
    ...common,
    backend: { address: to.destination, port: to.destinationPort },
    path: atConnect ? 'socket' : nameOf(FlowPath, path),
    snat: (flags & TraceFlag.SNAT_LATER) !== 0 || to.source !== packet.source,
    forwarding: flags & TraceFlag.TUNNELLED ? forwarding : undefined,
  };
}

/** Resolves when the trace is over. */
export async function trace(pinDir: string, filter: Filter, options: TraceOptions): Promise<void> {
  const { output, count = Infinity, durationMs } = options;
  const widths = [...FIRST_WIDTHS];
  const say = (line: string) => process.stdout.write(`${line}\n`);
  const note = (line: string) => process.stderr.write(`${line}\n`);
  const ended = new AbortController();
  const end = () => ended.abort();
  let shown = 0;
  let lost = 0;

  const listener = new Listener(pinDir, filter, (record) => {
    if (shown >= count) return;
    const event = eventOf(record);
    say(output === 'json' ? toJson(event, 0) : table([rowOf(event)], widths)[0]!);
    if (++shown >= count) end();
  });
  function reportLosses(paused = false): void {
    const { overRate, overflowed } = listener.takeLosses();
    lost += overRate + overflowed;
    if (output === 'json' && (paused || overRate + overflowed > 0))
      return void say(toJson({ time: new Date().toISOString(), lost: { overRate, overflowed, paused } }, 0));
    describeLosses({ overRate, overflowed, paused }).forEach(note);
  }

  const switchOff = () => listener.switchOff();
  // When a reader such as head closes the pipe, the process exits without reaching the `finally` below.
  process.once('exit', switchOff);
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(signal, end);
  if (durationMs !== undefined) setTimeout(end, durationMs).unref();
  try {
    const unknown = filter.name && unknownServiceError(filter, serviceNamesIn(listener.dataplane).values());
    if (unknown) note(`For now, ${unknown.message}`);
    note(TRACING);
    if (output === 'text') say(table([HEADING], widths)[0]!);
    while (await sleep(RENEW_MS, true, { signal: ended.signal }).catch(() => false))
      reportLosses(!listener.renew());
    switchOff();
    for (let before = -1; before !== shown; await sleep(QUIET_MS)) before = shown;
    reportLosses();
    note(`${shown} shown, ${lost} lost.`);
  } finally {
    process.off('exit', switchOff);
    listener.close();
  }
}
