// A flow as `flows` prints it. The plugin uses this too, so nothing here may load the addon.
import type { AddressPort } from '../../support/address.js';
import { formatAge, formatBytes, formatEnd, NONE } from '../output/format.js';
import type { Cell } from '../output/output.js';

export const HEADING = [
  'SERVICE',
  'PROTO',
  'CLIENT',
  'FRONTEND',
  'BACKEND',
  'SNAT',
  'STATE',
  'PATH',
  'SHORTCUT',
  'SENT',
  'RECEIVED',
  'AGE',
  'IDLE',
];

export type State = 'unanswered' | 'answered' | 'established' | 'closing' | 'closed' | 'reset';

export interface Flow {
  /**
   * Undefined for a direct connection whose source port was remapped to avoid a conflict with a Service's
   * flow.
   */
  readonly service: string | undefined;
  readonly protocol: string;
  readonly client: AddressPort;
  readonly frontend: AddressPort;
  readonly backend: AddressPort;
  /** The source that veer gives the flow, where that is not the client's. */
  readonly snat: AddressPort | undefined;
  readonly state: State;
  readonly path: string;
  /** Undefined unless the flow crosses the tunnel. */
  readonly tunnel?: {
    /** Whether this node is the entry node or the backend's. */
    readonly end: 'entry' | 'backend';
    /** The node at the other end. */
    readonly peer: string;
    readonly directReturn: boolean;
  };
  /** Set if the flow is masqueraded because the backend's node declined it. */
  readonly declined?: true;
  readonly shortcut: boolean;
  readonly bytesToBackend: number;
  readonly bytesFromBackend: number;
  readonly ageSeconds: number;
  readonly idleSeconds: number;
}

/** The cell has no spaces, so that a row still splits into its columns. */
function describePath({ path, tunnel, declined }: Flow): string {
  if (!tunnel) return declined ? `${path},declined` : path;
  const way = tunnel.directReturn ? 'direct' : 'tunnel';
  return tunnel.end === 'entry' ? `${way}-to=${tunnel.peer}` : `${path},${way}-from=${tunnel.peer}`;
}

export function rowOf(flow: Flow): Cell[] {
  return [
    flow.service ?? NONE,
    flow.protocol,
    ...[flow.client, flow.frontend, flow.backend, flow.snat].map(formatEnd),
    flow.state === 'unanswered' ? { text: flow.state, style: 'yellow' } : flow.state,
    describePath(flow),
    flow.shortcut ? 'yes' : 'no',
    ...[flow.bytesToBackend, flow.bytesFromBackend].map(formatBytes),
    ...[flow.ageSeconds, flow.idleSeconds].map(formatAge),
  ];
}
