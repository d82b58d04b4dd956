// What `trace` prints. The plugin uses this too, so nothing here may load the addon.
import type { AddressPort } from '../../support/address.js';
import { formatEnd, NONE } from '../output/format.js';
import type { Cell, Style } from '../output/output.js';

/** Goes to standard error once the filter is in force. */
export const TRACING = 'Tracing. Press Ctrl-C to end.';
export const HEADING = ['TIME', 'VERDICT', 'SERVICE', 'PROTO', 'SOURCE', 'DESTINATION', 'DETAIL'];
/** Wide enough for IPv4 addresses, so that the columns seldom move. */
export const FIRST_WIDTHS = [12, 7, 20, 5, 21, 21];
const STYLES: Readonly<Record<string, Style>> = { opened: 'green', refused: 'yellow', dropped: 'red' };

export interface TraceEvent {
  readonly time: string;
  readonly verdict: string;
  readonly service?: string;
  readonly protocol: string;
  /** Undefined for a socket hook's record, because a socket has no source yet when it connects. */
  readonly source?: AddressPort;
  readonly destination: AddressPort;
  readonly reason?: string;
  readonly backend?: AddressPort;
  readonly path?: string;
  readonly snat?: boolean;
  /** Set at both ends of a tunnelled flow. At the entry node, `path` is tunnel. */
  readonly forwarding?: 'tunnel' | 'direct';
}

export interface Lost {
  readonly overRate: number;
  readonly overflowed: number;
  readonly paused: boolean;
}

function describeOpening({ backend, path, snat, forwarding }: TraceEvent): string {
  return [
    `to ${formatEnd(backend)} by ${path}`,
    snat && 'SNAT',
    forwarding && path !== 'tunnel' && 'from the tunnel',
    forwarding === 'direct' && 'direct return',
  ]
    .filter(Boolean)
    .join(', ');
}

export function rowOf(event: TraceEvent): Cell[] {
  return [
    event.time.slice(11, 23),
    { text: event.verdict, style: STYLES[event.verdict] ?? 'bold' },
    event.service ?? NONE,
    event.protocol,
    event.source ? formatEnd(event.source) : 'node',
    formatEnd(event.destination),
    event.reason ?? describeOpening(event),
  ];
}

export function describeLosses({ overRate, overflowed, paused }: Lost): string[] {
  return [
    overRate > 0 && `Lost ${overRate} over the rate limit; narrow the filter or raise --rate.`,
    overflowed > 0 && `Lost ${overflowed} that came faster than they were read.`,
    paused && 'Tracing paused while this command was stopped or blocked. What it missed is not counted.',
  ].filter((line) => line !== false);
}
