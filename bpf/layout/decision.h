// The query that describes a new flow, and the decision about it. `veer explain` sends its queries to the
// same code that decides for packets.
#pragma once

#include "firewall.h"
#include "services.h"

// The indices of the drops map. The map outlives an upgrade, so only ever append.
enum drop_reason {
    DROP_NONE,
    DROP_NO_BACKEND,          // Refused: the Service has no usable endpoint.
    DROP_NO_LOCAL_BACKEND,    // A Local policy, and every endpoint is on another node.
    DROP_SOURCE_RANGE,        // The client is outside loadBalancerSourceRanges or veer.io/source-ranges.
    DROP_UNDEFINED_PORT,      // Refused: the address is a cluster IP, but the port is not one of its ports.
    DROP_UNALLOCATED_ADDRESS, // The address is in a ServiceCIDR, but no Service has it.
    DROP_UNKNOWN_FLOW,        // Reset: a packet in mid-connection has no flow.
    DROP_TABLE_FULL,
    DROP_HALF_OPEN_LIMIT, // Counted only by layout 1.
    DROP_NO_SOURCE_PORT,
    DROP_NO_SOURCE_ADDRESS,
    DROP_NO_MEMORY,
    DROP_NO_ROUTE,
    DROP_FORGED_SOURCE,
    DROP_STRAY_FRAGMENT, // Another fragment of the datagram was rejected, came late, or could not be held.
    DROP_SCTP_FRAGMENT,  // The CRC of a fragmented SCTP packet cannot be updated for a new port.
    DROP_TOO_BIG,        // Answered with an ICMP error that gives the path's MTU.
    DROP_TTL_EXPIRED,    // Answered with ICMP time exceeded.
    DROP_REWRITE_FAILED,
    DROP_UPDATE_RACE,    // The maps changed during every attempt to read them.
    DROP_DRAIN_DEADLINE, // Reset: the flow's endpoint was removed too long ago.
    DROP_NO_LISTENER,    // Refused: the backend is on this node's host network, and its port is closed.
    DROP_SOURCE_LIMIT,   // The source has used up its share of the flow table.
    // The firewall might stop the flow under kube-proxy, but the rules would not see the same flow here.
    DROP_FIREWALL,
    DROP_HANDOVER,    // The connection is waiting for a conntrack entry.
    DROP_NO_HOOK,     // The pod has no hook yet, and cannot be served exactly without one.
    DROP_PROBE_REPLY, // A reply to `veer probe`, kept from the outside address that it sent from.
    // A probe's request has the ports of a real flow, or its backend has left the Service.
    DROP_PROBE_REQUEST,
    DROP_TUNNEL_SOURCE, // A packet for the tunnel's port did not come from a node's programs.
    DROP_TUNNEL_PIECE,  // A packet was sent through the tunnel in two pieces, and the first is missing.
};

// The indices of the events map. The map outlives an upgrade, so only ever append.
enum event {
    EVENT_FLOW_OPENED,
    EVENT_FLOW_EXPIRED,
    EVENT_FLOW_MOVED, // A UDP flow's backend went away.
    EVENT_PORT_CLASH,
    EVENT_SOCKET_CONNECTED,
    EVENT_XDP_FORWARDED,
    EVENT_BYPASSED,
    EVENT_DATAGRAM_SPLIT,
    EVENT_SHORTCUT_GRANTED,
    EVENT_SHORTCUT_TAKEN,
    EVENT_SYN_REDIRECTED,
    EVENT_BACKEND_SIDELINED,
    EVENT_FLOW_CUT,
    EVENT_PORT_RETRIED, // A flow's preferred source port was taken.
    EVENT_PORTS_SCARCE, // The next 15 ports that the flow tried were taken too.
    EVENT_EVICTED_CLOSED,
    EVENT_EVICTED_HALF_OPEN,
    EVENT_EVICTED_UDP,
    EVENT_SOURCE_CHANGED, // A flow got another masquerade address.
    EVENT_FRAGMENT_HELD,
    EVENT_CONNTRACK_FLOW_OPENED,
    EVENT_HANDED_OVER, // An open connection moved into conntrack.
    EVENT_LEFT_TO_NETFILTER,
    EVENT_SERVED_WITHOUT_HOOK,
    EVENT_VERDICT_CACHED,
    EVENT_UNTRACKED_FLOW_OPENED,
    EVENT_FLOW_TRACKED, // An untracked flow got its conntrack entry.
    EVENT_YIELDED,      // The programs left the node to another proxy.
    EVENT_TUNNEL_OPENED,
    EVENT_TUNNEL_RESUMED,  // A connection from another entry node was taken up in mid-stream.
    EVENT_TUNNEL_FALLBACK, // A flow that should have been tunnelled was masqueraded.
    EVENT_TUNNEL_ACCEPTED,
    EVENT_TUNNEL_DECLINED,
    EVENT_TUNNEL_SPLIT, // A packet was too long for the tunnel, and went in pieces.
};

// Why a flow is masqueraded although its frontend asks for a tunnel.
enum fallback {
    FALLBACK_NONE,
    FALLBACK_INSIDE_CLIENT, // Not a fault: the tunnel is only for clients outside the cluster.
    FALLBACK_UNKNOWN_NODE,  // The endpoint names no Node that has an address of this family.
    FALLBACK_SILENT_NODE,   // The backend's node does not answer on the tunnel's port.
    FALLBACK_DECLINED,      // The backend's node sent the flow's first packet back.
    FALLBACK_FIREWALL,      // This node's rules could not judge the flow, for lack of a conntrack entry.
};

enum outcome {
    OUTCOME_PASS, // The packet is not for a Service.
    OUTCOME_TRANSLATE,
    OUTCOME_REFUSE,
    OUTCOME_DROP,
};

enum source_class {
    SOURCE_OUTSIDE,
    SOURCE_POD,
    SOURCE_NODE,
};

enum arrival {
    ARRIVAL_UPLINK,
    ARRIVAL_POD,
    ARRIVAL_NODE, // The packet comes from one of the node's own sockets.
};

// What the tunnel has done with a query's packet so far.
enum passage {
    PASSAGE_NONE,
    PASSAGE_TUNNELLED,    // Another node has chosen this node's backend for it.
    PASSAGE_TO_NODE_PORT, // The same, and the destination is a node port of that node.
    PASSAGE_DECLINED,
    PASSAGE_RESUMED, // Nothing, but its connection may have begun at another entry node.
};

struct flow_query {
    struct address client;
    struct address destination;
    __be16 client_port;
    __be16 port;
    __u8 protocol;
    __u8 arrival;         // enum arrival
    __u16 device_flags;   // enum device_flag, of the device that the packet came in by.
    struct address avoid; // A backend that did not answer. Valid if avoid_port is not 0.
    __be16 avoid_port;
    __u8 by_root; // The flow is the node's, from a socket of user 0.
    __u8 passage; // enum passage
    __u32 device; // enum region_device, or an ifindex
};

struct decision {
    struct flow_query query;
    __u8 outcome;      // enum outcome
    __u8 reason;       // enum drop_reason
    __u8 source_class; // enum source_class
    __u8 uses_local_set;
    __u8 masquerades;   // Whether the flow is masqueraded, given `backend`.
    __u8 sticky;        // Session affinity chose `backend`.
    __u8 way;           // enum way
    __u8 is_unsure;     // The firewall analysis may be out of date.
    __u16 requirements; // A bit for each enum requirement that was searched for and applies.
    __u8 regions[6];    // For the first six requirements, the index of the region that matched.
    __u64 connections;  // The open connections of `backend`, for least connections.
    __u8 forwarding;    // enum forwarding: what the flow gets, given `backend`.
    __u8 fallback;      // enum fallback
    __u8 barred_by;     // enum range_scope, for DROP_SOURCE_RANGE.
    __u8 spare;
    __u32 node; // The id of the backend's node, if the frontend asks for a tunnel.
    struct frontend frontend;
    struct backend backend;
};
