// What a probe gathers and what it reports. `veer probe -o json` prints the Probe as it is. The plugin uses these types
// too, so nothing here may load the addon.
import type { Forwarding } from '../../model/forwarding.js';
import type { AddressPort } from '../../support/address.js';
import type { FallbackName } from '../explain/data-source.js';
import type { Explanation } from '../explain/explain.js';
import type { Target } from '../explain/query.js';

/** How many backends a probe tries unless it is told otherwise, and at most. */
export const DEFAULT_SAMPLE = 10;
export const MAX_SAMPLE = 32;

/** In the error for a --backend that names none. The plugin knows by it that a node is behind. */
export const NO_ELIGIBLE_BACKEND = 'has no eligible backend';

export interface Tunnel {
  /** `veer` is the tunnel of --forwarding, which has no device. */
  readonly kind: 'vxlan' | 'geneve' | 'ipip' | 'wireguard' | 'veer';
  /** The tunnel's device, on the node that sent the packet. */
  readonly device?: string;
  /** The outer header, which WireGuard does not show. IPIP has no port. */
  readonly source?: string;
  readonly destination?: string;
  readonly port?: number;
}

export interface Drop {
  /** `pod` is the kernel inside a pod's network namespace. */
  readonly by: 'kernel' | 'veer' | 'pod';
  /** The kernel's drop reason, such as NETFILTER_DROP, or one of veer's, such as table_full. */
  readonly reason: string;
  /** The kernel function that dropped the packet. */
  readonly function: string;
  /** For netfilter: the hook. */
  readonly hook?: string;
  /** For netfilter: the rules of that hook that can drop such a packet, from a reading of the node's rules. */
  readonly rules?: readonly string[];
}

/** One event in the life of a probe's packet, on one node. */
export interface Observation {
  /** The number of the attempt that the packet belongs to. */
  readonly attempt: number;
  /** Since the observer started. */
  readonly milliseconds: number;
  readonly event: 'received' | 'sent' | 'dropped';
  readonly packet: 'request' | 'reply' | 'reset' | 'error';
  readonly source: AddressPort;
  readonly destination: AddressPort;
  /** Undefined inside a pod. */
  readonly device:
    { readonly name: string; readonly kind: 'pod' | 'bridge' | 'loopback' | 'uplink' } | undefined;
  /** Set if the packet was inside a tunnel's header, or was sent by a tunnel's device. */
  readonly tunnel?: Tunnel;
  /** The request is on its way back from a node that does not take it by veer's tunnel. */
  readonly isDeclined?: boolean;
  readonly drop?: Drop;
  /** For an ICMP error. */
  readonly error?: {
    readonly kind: 'port' | 'host' | 'network' | 'prohibited' | 'too_big' | 'ttl' | 'other';
    readonly mtu?: number;
  };
  /** For a SYN-ACK. */
  readonly mss?: number;
  /** For a datagram that looks like a DNS response. */
  readonly rcode?: number;
}

/** What `veer probe-listen` prints last. */
export interface Heard {
  readonly observations: readonly Observation[];
}

type Result = 'answered' | 'refused' | 'dropped' | 'unreachable' | 'unanswered' | 'failed';

export type Cause =
  | 'none'
  | 'not_listening'
  | 'target_port'
  | 'rejected'
  | 'dropped'
  | 'no_route'
  | 'no_neighbour'
  | 'unreachable'
  | 'overlay_address'
  | 'left_unanswered'
  | 'never_arrived'
  | 'backend_silent'
  | 'reply_lost'
  | 'large_packets'
  | 'dns_error';

export interface Diagnosis {
  readonly result: Result;
  readonly cause: Cause;
  /** The node on which the cause lies, if it lies on one. */
  readonly on?: string;
  /** A sentence that gives the cause. Empty for `none`, like `fix`. */
  readonly message: string;
  readonly fix: string;
  readonly drop?: Drop;
  readonly tunnel?: Tunnel;
}

/** The sizes are of whole IP packets. */
export interface SizeCheck {
  /** The largest packet that the two ends would exchange. */
  readonly expected: number;
  readonly largest: number;
  /** Which direction loses packets above `largest`, if that is below `expected`. */
  readonly loses?: 'requests' | 'replies' | 'either';
  /** The backend answers no echo request, or is reached by veer's tunnel, so only the way there was tested. */
  readonly isOneWay?: boolean;
  /** Where the probing node dropped such a packet, or the ICMP error about it. */
  readonly dropped?: Observation;
}

/** How a request went to a backend of a frontend that asks for veer's tunnel. */
export interface Forwarded {
  /** `local` is for a backend on the probing node. */
  readonly by: Forwarding | 'local';
  /** The tunnel's far end. */
  readonly peer?: string;
  /** Why the request was masqueraded. */
  readonly fallback?: FallbackName;
  /** The source that the backend saw. Undefined if the request is not known to have reached it. */
  readonly sees?: string;
}

/** What a probe found out about one backend. */
export interface Trial {
  readonly address: string;
  readonly port: number;
  readonly node: string | undefined;
  /** From the request to the answer or refusal. */
  readonly milliseconds: number | undefined;
  /** Undefined if the backend did not answer, or answers no packet whose size can be chosen. */
  readonly size: SizeCheck | undefined;
  /** Tried only if the request left the node and was never answered. */
  readonly answersEcho?: boolean;
  /** Set for a pod that did not answer, and that only the default route leads to. It names the node's overlay, if any. */
  readonly byDefaultRoute?: { readonly overlay: string | undefined };
  /** Where the node's routes send the backend's packets. */
  readonly exit: Explanation['backends'][number]['exit'];
  /** Undefined unless the frontend asks for veer's tunnel. */
  readonly forwarding?: Forwarded;
  /** How many requests were sent, at a second's distance. */
  readonly tries: number;
  /** The attempt that the diagnosis rests on, and what the probing node saw of it. */
  readonly attempt: number;
  readonly observations: readonly Observation[];
}

export type BackendProbe = Trial & Diagnosis;

export interface Probe {
  /** Whether every backend that was tried answered. */
  readonly ok: boolean;
  readonly node: string | undefined;
  /** The probing node's own addresses. */
  readonly addresses: readonly string[];
  readonly source: Pick<Explanation['source'], 'address' | 'arrival'>;
  readonly destination: Target;
  /** namespace/name */
  readonly service: string | undefined;
  /** The port range that has the destination's port, as in 10000-19999. */
  readonly portRange?: string;
  /** The eligible backends, of which `backends` may be a sample. */
  readonly backendCount: number;
  readonly backends: readonly BackendProbe[];
  /** One sentence for the whole probe, and the fix if all that failed did so for one cause. */
  readonly summary: string;
  readonly fix: string;
  /** Set if veer itself turns the connection away, or does not handle it. Nothing is sent then. */
  readonly explanation?: Explanation;
  /** What the maps say about a ping to the address. The probe sends none. */
  readonly ping?: Explanation['ping'];
  readonly notes: readonly string[];
}
