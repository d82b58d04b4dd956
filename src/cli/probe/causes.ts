// The sentence and the fix for each cause of a failure.
import { formatHostPort } from '../../support/address.js';
import { isTunnelled } from './forwarding.js';
import { DNS_NAME } from './packets.js';
import type { BackendProbe, Diagnosis, Drop, Observation, SizeCheck, Tunnel } from './report.js';

/** One backend, and the names of the node that probes and of the backend's. */
export interface Case {
  readonly backend: Pick<BackendProbe, 'address' | 'port' | 'exit' | 'byDefaultRoute' | 'forwarding'>;
  readonly isUdp: boolean;
  /** Other packets have passed between the two nodes. */
  readonly pathWorks: boolean;
  readonly here: string;
  readonly there: string;
}

const TUNNEL_NAMES = { vxlan: 'VXLAN', geneve: 'Geneve', ipip: 'IPIP', wireguard: 'WireGuard' } as const;
const DNS_ERRORS: Readonly<Record<number, string>> = {
  1: 'FORMERR',
  2: 'SERVFAIL',
  4: 'NOTIMP',
  5: 'REFUSED',
};
const IPV6_MINIMUM_MTU = 1280;
const CHECK_CNI = 'check that the CNI runs on both nodes';

const KERNEL_FIXES: Readonly<Record<string, string>> = {
  NETFILTER_DROP: 'allow this traffic there, or in the NetworkPolicy or firewall that makes the rule',
  IP_RPFILTER: 'give that node a route back to the source by the same device, or set rp_filter to 2',
  IP_INADDRERRORS: 'turn IP forwarding on there, and check that no route prohibits the address',
  TC_INGRESS:
    'look for another tool\'s tc program on that device, such as a policy agent\'s; "veer doctor" lists them',
  TC_EGRESS:
    'look for another tool\'s tc program on that device, such as a policy agent\'s; "veer doctor" lists them',
  QDISC_DROP: 'see that device\'s queue with "tc -s qdisc"',
  OTHERHOST: `the sender has a stale MAC address for the next hop, so ${CHECK_CNI}`,
  TCP_LISTEN_OVERFLOW: 'the application is not accepting connections fast enough',
  SOCKET_RCVBUFF: 'the application is not reading its socket fast enough',
};

const transportOf = ({ kind, port }: Tunnel): string =>
  kind === 'ipip' ? 'IP protocol 4' : port ? `UDP port ${port}` : 'the UDP port that "wg show" gives';

export const overlayOf = (tunnel: Tunnel): string =>
  `${tunnel.kind === 'veer' ? "veer's tunnel" : `the ${TUNNEL_NAMES[tunnel.kind]} overlay`} (${transportOf(tunnel)})`;

const openOverlay = (tunnel: Tunnel): string =>
  `allow ${transportOf(tunnel)} between the nodes, in their firewalls and in any security group`;

function byWhom({ by, reason, function: name, hook, rules = [] }: Drop, device: string | undefined): string {
  if (by === 'veer') return `by veer (${reason})`;
  if (!hook) return `by the kernel (${reason} in ${name}${device ? `, at ${device}` : ''})`;
  const [first, ...others] = rules;
  const otherwise = others.length > 0 ? `, or else by ${others.join(' or ')}` : '';
  return `${first ? `by ${first}${otherwise}, ` : ''}in netfilter's ${hook} hook (${reason})`;
}

function whereDropped({ drop, device }: Observation, node: string): string {
  return `${drop!.by === 'pod' ? 'inside the pod, ' : ''}on ${node} ${byWhom(drop!, device?.name)}`;
}

function fixFor({ drop, tunnel }: Observation): string {
  const { by, reason, hook, rules } = drop!;
  if (reason === 'tunnel_source' && tunnel?.kind === 'veer')
    return `that node does not take ${tunnel.source} for one of the cluster's nodes, so check that nothing translates addresses between the nodes, and run "veer doctor" on both`;
  if (by === 'veer') return `run "veer doctor" there, and see ${reason} among the manual's drop reasons`;
  if (rules?.length === 0)
    return "no rule that veer reads drops it, so look for a full conntrack table, or for kube-proxy's rules";
  if (tunnel && hook) return openOverlay(tunnel);
  if (tunnel && reason === 'NO_SOCKET')
    return `nothing there listens on ${transportOf(tunnel)}, so ${CHECK_CNI}`;
  if (/^(vxlan|geneve|ip6?_tnl|ip_tunnel)_/.test(drop!.function))
    return "the overlay's device lacks an entry or a route for the other node, so restart the CNI's agent there";
  if (hook && by === 'pod') return "check the pod's own netfilter rules, such as a sidecar's";
  return KERNEL_FIXES[hook ? 'NETFILTER_DROP' : reason] ?? 'run "veer doctor" there';
}

export function dropped(at: Observation, node: string, isRefused: boolean): Diagnosis {
  const { drop, tunnel, packet } = at;
  const what = packet === 'request' ? 'The request' : 'The reply';
  const inside = tunnel ? `, inside ${overlayOf(tunnel)},` : '';
  return {
    result: isRefused ? 'refused' : 'dropped',
    cause: packet !== 'request' ? 'reply_lost' : isRefused ? 'rejected' : 'dropped',
    on: node,
    message: `${what}${inside} was ${isRefused ? 'rejected' : 'dropped'} ${whereDropped(at, node)}.`,
    fix: fixFor(at),
    drop,
    tunnel,
  };
}

export const LISTEN_FIX =
  'have the application listen on all addresses, not only on localhost, and give the pod a readiness probe for that port';

export const notListening = ({ backend, isUdp, there }: Case): Diagnosis => ({
  result: 'refused',
  cause: 'not_listening',
  on: there,
  message: `Nothing listens on ${formatHostPort(backend.address, backend.port)}${isUdp ? '/udp' : ''}.`,
  fix: LISTEN_FIX,
});

export const wrongTargetPort = (
  port: number,
  isSample: boolean,
): Pick<Diagnosis, 'cause' | 'message' | 'fix'> => ({
  cause: 'target_port',
  message: `No backend ${isSample ? 'that was tried ' : ''}listens on port ${port}.`,
  fix: "set the Service's targetPort to the application's port, and have that listen on all addresses, not only on localhost",
});

export const rejected = ({ there }: Case, { source, error }: Observation): Diagnosis => ({
  result: 'refused',
  cause: 'rejected',
  message: `A firewall rejected the request: ${source.address} answered with ICMP ${error?.kind === 'port' ? 'port unreachable' : 'prohibited'}.`,
  fix: `allow this traffic in the NetworkPolicy or firewall of ${there}, or of the machine with that address`,
});

export const noRoute = ({ backend }: Case, node: string, sentOnBy?: string): Diagnosis => ({
  result: 'unreachable',
  cause: 'no_route',
  on: node,
  message: `${node} has no route to ${backend.address}${sentOnBy ? ` as its own pod, and sent the request on by ${sentOnBy}` : ''}.`,
  fix: `${CHECK_CNI}, and that the pod still exists; "ip route get ${backend.address}" there shows the way`,
});

export const noRouteToPeer = ({ here, there }: Case, peer: string): Diagnosis => ({
  result: 'unreachable',
  cause: 'no_route',
  on: here,
  message: `${here} has no route to ${there} at ${peer}, where veer's tunnel ends.`,
  fix: `check that Node's address; "ip route get ${peer}" on ${here} shows the way`,
});

export function noNeighbour({ backend }: Case, at: Observation, node: string, gateway?: string): Diagnosis {
  const address = at.tunnel?.destination ?? gateway ?? backend.address;
  return {
    result: 'unreachable',
    cause: 'no_neighbour',
    on: node,
    message: `${address} does not answer ${node}'s neighbour requests${at.device ? ` on ${at.device.name}` : ''}.`,
    fix:
      address === backend.address
        ? 'check that the pod still exists; if it does, delete it, so that the CNI sets it up anew'
        : `check that the machine with that address is up; if that device is an overlay's, restart the CNI's agent on ${node}`,
    drop: at.drop,
  };
}

export function unreachable({ there }: Case, { source, error }: Observation): Diagnosis {
  const kind = error!.kind;
  const problem =
    kind === 'ttl'
      ? 'the request goes round in a loop'
      : `the backend${kind === 'network' ? "'s network" : ''} is unreachable`;
  return {
    result: 'unreachable',
    cause: 'unreachable',
    message: `${source.address} answered that ${problem}.`,
    fix: `check the routes to the pods of ${there} on the machine with that address, and that the pod still exists`,
  };
}

/** The kernel turns an ICMP error about a tunnel's outer packet into one of its own, for the client. */
export const tunnelUnreachable = ({ here, there }: Case, tunnel: Tunnel): Diagnosis => ({
  result: 'unreachable',
  cause: 'unreachable',
  message: `${here} has learnt that ${overlayOf(tunnel)} does not reach ${there}${tunnel.destination ? ` at ${tunnel.destination}` : ''}.`,
  fix: `${CHECK_CNI}, and ${openOverlay(tunnel)}`,
  tunnel,
});

export const overlayToItself = ({ here, there }: Case, tunnel: Tunnel): Diagnosis => ({
  result: 'unreachable',
  cause: 'overlay_address',
  on: here,
  message:
    `${tunnel.device ?? 'The overlay'} sends the traffic for ${there} to ${tunnel.destination}, which is ${here}'s own address too.` +
    ' The overlay runs on a NAT adapter that has the same address on every node.',
  fix: "point the CNI at the adapter that the nodes share: flannel's --iface, Calico's IP_AUTODETECTION_METHOD",
  tunnel,
});

function wayOut({ backend, here, there }: Case, { device }: Observation, tunnel: Tunnel | undefined): string {
  const start = `The request left ${here} by ${device?.name} towards ${there}`;
  if (!tunnel) return backend.exit.gateway ? `${start} via ${backend.exit.gateway}` : start;
  const to = tunnel.destination ? ` to ${tunnel.destination}` : '';
  return `${start}, in ${overlayOf(tunnel)}${tunnel.device ? ` of ${tunnel.device}` : ''}${to}`;
}

function openPath({ backend, here }: Case, tunnel: Tunnel | undefined): string {
  if (tunnel) return openOverlay(tunnel);
  const network =
    'check that the network between the nodes routes pod addresses, and that no security group or source check stops them';
  return backend.byDefaultRoute
    ? `only the default route leads there, so if the CNI should add a route on ${here}, restart its agent; otherwise ${network}`
    : network;
}

export const besideOverlay = ({ backend, here, there }: Case, overlay: string): Diagnosis => ({
  result: 'unreachable',
  cause: 'no_route',
  on: here,
  message: `${here} has no route to the pods of ${there}, so the request left by the default route on ${backend.exit.device}, and not by an overlay such as ${overlay}.`,
  fix: `restart the CNI's agent on ${here}, which adds that route; "ip route get ${backend.address}" there shows the way`,
});

const SILENT_UDP = ' Many UDP services do not answer a datagram that they do not understand.';

const checkBackend = ({ there }: Case): string =>
  `check the application, and the NetworkPolicies and firewall of ${there}`;

export const leftUnanswered = (
  it: Case,
  sent: Observation,
  tunnel: Tunnel | undefined,
  mayBeSilent: boolean,
): Diagnosis => ({
  result: 'unanswered',
  cause: 'left_unanswered',
  message:
    `${wayOut(it, sent, tunnel)}, and was never answered.` +
    `${it.pathWorks ? ` Other packets do get to ${it.there} and back.` : ''}${mayBeSilent ? SILENT_UDP : ''}`,
  fix: it.pathWorks
    ? checkBackend(it)
    : tunnel?.kind === 'veer'
      ? `if "veer doctor" on ${it.here} finds ${it.there} silent, ${openOverlay(tunnel)}; otherwise ${checkBackend(it)}`
      : openPath(it, tunnel),
  tunnel,
});

export const neverArrived = (it: Case, sent: Observation, tunnel: Tunnel | undefined): Diagnosis => ({
  result: 'unanswered',
  cause: 'never_arrived',
  message: `${wayOut(it, sent, tunnel)}, and never arrived on ${it.there}.`,
  fix: openPath(it, tunnel),
  tunnel,
});

export const replyLost = (it: Case, { device, tunnel }: Observation): Diagnosis => ({
  result: 'unanswered',
  cause: 'reply_lost',
  message: `The backend answered, and the reply was lost: it left ${it.there} by ${device?.name}${tunnel ? ` in ${overlayOf(tunnel)}` : ''}, and never arrived on ${it.here}.`,
  fix: `${openPath(it, tunnel)}, in that direction too, and check ${it.there}'s route back`,
  tunnel,
});

export const replyAstray = (node: string, { device, source, destination }: Observation): Diagnosis => ({
  result: 'unanswered',
  cause: 'reply_lost',
  on: node,
  message: `The backend answered, but the reply got no further than ${device?.name} on ${node}, from ${source.address} to ${destination.address}.`,
  fix: 'run "veer doctor" there, and check its route to the client',
});

export const silent = (node: string, sent: Observation | undefined, mayBeSilent: boolean): Diagnosis => ({
  result: 'unanswered',
  cause: 'backend_silent',
  on: node,
  message: `The request reached the backend${sent?.device ? `'s ${sent.device.name}` : "'s node,"} on ${node}, and nothing answered.${mayBeSilent ? SILENT_UDP : ''}`,
  fix: "see the application's log, and whether it is stuck or overloaded",
});

export const held = ({ here }: Case): Diagnosis => ({
  result: 'unanswered',
  cause: 'dropped',
  on: here,
  message: `The request never left ${here}, and the kernel reported no drop.`,
  fix: 'look for a program that netfilter queues packets for, an IPsec policy, or a tc program that redirects it',
});

export const dnsError = ({ there }: Case, rcode: number): Diagnosis | undefined =>
  DNS_ERRORS[rcode]
    ? {
        result: 'failed',
        cause: 'dns_error',
        on: there,
        message: `The server answered ${DNS_ERRORS[rcode]} to a query for ${DNS_NAME}.`,
        fix: "see the server's log, and whether it can reach the API server; with another cluster domain, its upstream servers",
      }
    : undefined;

export function mtuFix(largest: number): string {
  const lower = `lower the CNI's MTU to ${largest}${largest < IPV6_MINIMUM_MTU ? ', which is too little for IPv6' : ''}`;
  return `raise the network's MTU, or ${lower}; and let ICMP's "fragmentation needed" and "packet too big" pass`;
}

export function largePackets(
  { backend, here, there }: Case,
  { expected, largest, loses, dropped: at }: SizeCheck,
): Diagnosis {
  const way = {
    requests: `from ${here} to ${there}${isTunnelled(backend) ? ", through veer's tunnel," : ''}`,
    replies: `from ${there} to ${here}`,
    either: `between ${here} and ${there}`,
  };
  const what = at?.packet === 'error' ? 'The ICMP error about them was' : 'They were';
  return {
    result: 'failed',
    cause: 'large_packets',
    message:
      `Small packets pass, but large ones ${way[loses!]} are lost: the largest that passes has ${largest} bytes, and the two ends use ${expected}.` +
      (at ? ` ${what} dropped ${whereDropped(at, here)}.` : ''),
    fix: mtuFix(largest),
    drop: at?.drop,
  };
}
